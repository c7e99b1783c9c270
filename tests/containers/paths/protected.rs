//! No workload is given to write what Stockade trusts, or a place from which the host runs things.
//!
//! The machine's own `/root` and `/usr` are visible here, so these commands write nothing.

use std::os::unix::fs::{chown, symlink};

use super::*;

const CAUSE: &str = "through which it could replace";

fn with_workspace(stockade: Cmd, folder: impl AsRef<Path>) -> Cmd {
    stockade.args(["do", "--workspace", text(folder.as_ref()), "true"])
}

fn with_volume(stockade: Cmd, folder: impl AsRef<Path>, suffix: &str) -> Cmd {
    let volume = format!("{}:/data{suffix}", text(folder.as_ref()));
    stockade.args(["do", "-v", &volume, "true"])
}

/// Runs `command` after `script`, in a mount namespace of their own.
fn after_mounting(command: Cmd, script: &str) -> Output {
    command
        .after(script)
        .under(Cmd::new("unshare").arg("--mount"))
        .run()
}

#[on(standard, runsc)]
fn what_the_policy_names_is_in_no_writable_bind_and_nor_is_a_link_on_its_way(runtime: &Runtime) {
    let (tier, tools, links) = (
        runtime.target.tier(),
        folder(runtime, "tools"),
        folder(runtime, "links"),
    );
    symlink(programs::runsc().unwrap(), tools.join("runsc")).unwrap();
    symlink("../tools", links.join("current")).unwrap();
    let (guest, other) = (
        folder(runtime, "tools/guest/inner"),
        folder(runtime, "tools/other"),
    );
    for (table, key, name) in [
        ("runsc", "path", "runsc"),
        ("gateway", "ca_file", "missing/ca.pem"),
        ("microvm", "image", "guest"),
    ] {
        let path = links.join("current").join(name);
        runtime.policy(&format!("[{table}]\n{key} = {path:?}"));
        for source in [&tools, &links] {
            with_workspace(runtime.stockade(), source)
                .run()
                .refused(tier, CAUSE)
                .fails(text(&path));
            with_volume(runtime.stockade(), source, "")
                .run()
                .refused(tier, CAUSE);
        }
    }
    with_volume(runtime.stockade(), &guest, "")
        .run()
        .refused(tier, "the microVM's image");
    let alias = folder(runtime, "alias");
    let bind = format!("mount --bind {} {}", text(&guest), text(&alias));
    after_mounting(with_volume(runtime.stockade(), &alias, ""), &bind)
        .refused(tier, "the microVM's image");
    with_volume(runtime.stockade(), &tools, ":ro").run().ok();
    with_workspace(runtime.stockade(), other).run().ok();
    with_workspace(runtime.called("stockade-trusted"), &tools)
        .run()
        .ok();
}

#[on(standard)]
fn a_place_from_which_the_host_runs_things_is_no_workspace(runtime: &Runtime) {
    let script = "mount -t tmpfs -o mode=700 tmpfs /root; mount -t tmpfs -o mode=755 tmpfs /var/spool; mount -t tmpfs -o mode=755 tmpfs /usr/src
            mkdir -p /root/.ssh /root/.config/systemd/user /root/.novel /root/project /usr/src/app /var/spool/cron/crontabs /etc/cron.d /etc/systemd/system /run/systemd/transient";
    let with =
        |stockade: Cmd, folder: &str| after_mounting(with_workspace(stockade, folder), script);
    let places = "/etc/cron.d /etc/systemd/system /run/systemd/transient /usr /usr/bin /usr/lib /lib /home /var/spool /var/spool/cron/crontabs \
            /root /root/.ssh /root/.config/systemd/user /root/.novel";
    for place in places.split_whitespace() {
        with(runtime.stockade(), place).refused("standard", CAUSE);
        with(runtime.stockade(), &format!("{place}:ro")).ok();
    }
    for project in ["/root/project", "/usr/src/app"] {
        with(runtime.stockade(), project).ok();
    }
    with(
        runtime
            .tier_policy("allowed_host_paths = ['/etc/cron.d']")
            .stockade(),
        "/etc/cron.d",
    )
    .ok();
}

#[on(standard)]
fn such_a_place_is_a_volume_only_for_a_workload_that_cannot_write_there(runtime: &Runtime) {
    let place = Path::new("/etc").join(host::unique_name());
    fs::create_dir(&place).unwrap();
    let attempt = |keys: &str| {
        runtime
            .tier_policy(keys)
            .run(&Bundle::sh("touch /data/job").bind(&place, "/data", &[]))
    };
    attempt("").fails("Permission denied");
    for keys in [
        "root_user = 'keep'",
        "keep_capabilities = ['dac_override']",
        &format!("root_user = 'contain'\nowned_host_paths = [{place:?}]"),
    ] {
        attempt(keys).refused("standard", "what the host runs from /etc");
    }
    assert_eq!(host::entries(&place), Vec::<PathBuf>::new());
}

#[on(standard)]
fn the_nodes_programs_roots_and_resolvers_are_followed_to_where_they_are(runtime: &Runtime) {
    let open = folder(runtime, "open");
    host::set_mode(&open, 0o777);
    host::write(open.join("file"), "", 0o644);
    for (over, link) in [
        ("/usr/local/sbin", "mke2fs"),
        ("/usr/local/bin", "runsc"),
        ("/usr/local/bin", "qemu-system-x86_64"),
        ("/etc/ssl", "cert.pem"),
    ] {
        let script = format!(
            "mount -t tmpfs -o mode=755 tmpfs {over}; ln -s {}/file {over}/{link}",
            text(&open)
        );
        after_mounting(with_volume(runtime.stockade(), &open, ""), &script)
            .refused("standard", &format!("{over}/{link}"));
    }
    with_volume(runtime.stockade(), &open, "").run().ok();
}

#[on(standard)]
fn the_home_of_a_workspaces_owner_is_no_workspace(runtime: &Runtime) {
    let (home, project) = (folder(runtime, "home"), folder(runtime, "home/project"));
    [&home, &project]
        .iter()
        .for_each(|it| chown(it, Some(1234), Some(1234)).unwrap());
    host::write(
        runtime.path("passwd"),
        format!("ada:x:1234:1234::{}:/bin/sh\n", text(&home)),
        0o644,
    );
    let script = format!("mount --bind {} /etc/passwd", text(&runtime.path("passwd")));
    after_mounting(with_workspace(runtime.stockade(), &home), &script).refused("standard", CAUSE);
    after_mounting(with_workspace(runtime.stockade(), &project), &script).ok();
}

#[test]
fn an_ordinary_users_image_cache_is_in_no_writable_bind_even_before_it_exists() {
    require!(!host::has_cgroup_v2(), "the user's cgroups are made on v1");
    let user = user::User::with_cgroups();
    let at = |name: &str| user.home.join(name);
    let make = |name| {
        user.does(Cmd::new("mkdir").arg("-p").arg(at(name)))
            .run()
            .ok()
    };
    let stockade = || user.cmd([""; 0]).env("XDG_CACHE_HOME", at("caches"));
    make("caches/pip");
    with_workspace(stockade(), at("caches"))
        .run()
        .refused("standard", "image cache");
    make("caches/stockade/images/one/rootfs");
    for source in ["caches", "caches/stockade/images/one/rootfs"] {
        with_volume(stockade(), at(source), "")
            .run()
            .refused("standard", "image cache");
    }
    with_volume(stockade(), at("caches"), ":ro").run().ok();
    with_volume(stockade(), at("caches/pip"), "").run().ok();
}
