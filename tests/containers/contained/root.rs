//! It is root inside, and nobody outside.

use std::fs;

use super::*;

/// What an entrypoint does.
const ENTRYPOINT: &str = "mkdir /data && chown user:user /data && echo a >/etc/own && httpd -p 80 -h / \
    && su user -c 'echo b >/data/made' && echo $(id -u) $(id -G) $(stat -c %u /bin/busybox /dev /data/made)";

#[on(standard, runsc, microvm)]
fn an_entrypoint_runs_as_it_is_and_the_image_keeps_its_owners(runtime: &Runtime) {
    let bundle = as_docker(Bundle::sh(ENTRYPOINT)).push("/process/user/additionalGids", 10);
    runtime.run(&bundle).fails("Permission denied");
    assert_eq!(
        runtime.tier_policy(CONTAIN).run(&bundle).ok(),
        "0 0 10 0 0 1000"
    );
    assert_eq!(
        ["/etc/own", "/data/made", "/bin"].map(|it| owner(bundle.in_image(it))),
        [(0, 0), (1000, 1000), (0, 0)]
    );
}

#[on(standard, runsc, microvm)]
fn it_keeps_eight_capabilities_and_every_other_layer(runtime: &Runtime) {
    let container = runtime
        .tier_policy(CONTAIN)
        .start(&as_docker(Bundle::idle()).grant(&["CAP_SYS_ADMIN"]));
    let report = container
        .cmd("exec", &["--cap", "CAP_NET_ADMIN"])
        .args(["probe", "report", "capabilities", "process"])
        .run()
        .report();
    report.has(&[
        ("cap.bounding", "4fb"),
        ("cap.effective", "4fb"),
        ("no_new_privs", "1"),
        ("seccomp", "2"),
    ]);
    assert_eq!(
        container
            .cmd("exec", &["--user", "70:70"])
            .args(["id", "-u"])
            .run()
            .ok(),
        "70"
    );
    container
        .cmd("exec", &["--user", "65536"])
        .arg("id")
        .run()
        .refused(runtime.target.tier(), "ids below 65536");
    container.call("verify", &[]).ok();
}

#[on(standard, runsc, microvm)]
fn private_ids_leave_a_remapped_root_as_it_was_inside(runtime: &Runtime) {
    let bundle = Bundle::sh("touch $HOME/a /volume/a && echo $(id -un) $(id -gn) $(stat -c %u /bin /volume/a); touch /etc/a").volume("volume", &[]);
    let output = runtime.tier_policy("private_ids = true").run(&bundle);
    assert_eq!(
        output.fails("Permission denied").stdout,
        "stockade stockade 0 65532\n"
    );
    assert_eq!(owner(bundle.path("volume/a")), (65532, 65532));
    assert_eq!(runtime.audit()[0]["layers"]["host_ids"]["count"], 65536);
}

/// On a kernel before 6.15, that takes a second overlay.
#[on(standard, runsc, microvm)]
fn its_root_may_be_an_overlay(runtime: &Runtime) {
    let bundle = as_docker(Bundle::sh(&format!("rm /bin/probe && {ENTRYPOINT}")));
    let [upper, work, merged] = ["upper", "work", "merged"].map(|it| bundle.path(it));
    [&upper, &work, &merged]
        .iter()
        .for_each(|it| fs::create_dir(it).unwrap());
    let options = format!(
        "lowerdir={},upperdir={},workdir={},index=off",
        bundle.rootfs().display(),
        upper.display(),
        work.display()
    );
    let _overlay = host::Mount::new(&["-t", "overlay", "-o", &options, "overlay"], merged);
    assert_eq!(
        runtime
            .tier_policy(CONTAIN)
            .run(&bundle.clone().set("/root/path", "merged"))
            .ok(),
        "0 0 0 0 1000"
    );
    assert_eq!(
        [owner(upper.join("etc/own")), owner(upper.join("data/made"))],
        [(0, 0), (1000, 1000)]
    );
    assert!(bundle.in_image("/bin/probe").exists() && !bundle.in_image("/data").exists());
}

#[on(standard, runsc, microvm)]
fn a_filesystem_that_cannot_be_mapped_is_refused_by_name(runtime: &Runtime) {
    let (ramfs, bundle) = (
        host::Mount::new(&["-t", "ramfs", "ramfs"], folder(0, 0o755)),
        Bundle::new(["ls", "/data"]),
    );
    let (tier, root) = (
        runtime.target.tier(),
        bundle.clone().set("/root/path", ramfs.0.to_str().unwrap()),
    );
    runtime
        .tier_policy(CONTAIN)
        .run(&root)
        .refused(tier, "can't id-map its filesystem, ramfs");
    runtime
        .run(&bundle.clone().bind(&ramfs.0, "/data", &[]))
        .refused(tier, "can't id-map its filesystem, ramfs");
    runtime.run(&bundle.bind(&ramfs.0, "/data", &["ro"])).ok();
}

#[on(standard, runsc, microvm)]
fn do_is_root_with_a_terminal_of_its_own(runtime: &Runtime) {
    let terminal = Terminal::open();
    let command = runtime.tier_policy(CONTAIN).cmd([
        "do",
        "--",
        "sh",
        "-c",
        "touch a && chown 5 a && echo >/dev/stdout $(whoami) $(stat -c %u a)",
    ]);
    command.spawn_on(&terminal).wait().ok();
    terminal.screen.wait_for("root 5");
}

#[on(standard)]
fn a_bundles_own_user_namespace_stays_unless_it_maps_the_hosts_root(runtime: &Runtime) {
    let first = |bundle| {
        let container = runtime.tier_policy(CONTAIN).start(&bundle);
        assert_eq!(container.exec(["id", "-u"]).ok(), "0");
        host::status_field(container.pid, "Uid")
            .unwrap()
            .split('\t')
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    assert_eq!(first(Bundle::idle().user_namespace(100_000)), 100_000);
    assert!(first(Bundle::idle().user_namespace(0)) >= 0x7000_0000);
}

#[on(standard)]
fn a_profiles_contain_yields_only_to_what_the_operator_set(runtime: &Runtime) {
    let bundle = Bundle::idle().annotate("dev.stockade.tier", "untrusted");
    let raised = |profile: &str, tier: &str| {
        runtime.policy(&format!(
            "[profiles.a]\ntier = 'standard'\n{profile}\n[tiers.untrusted]\n{tier}"
        ));
        let found = runtime
            .cmd(["explain", "-f", "json", "--profile", "a", "--bundle"])
            .arg(bundle.write("a"))
            .run()
            .json();
        (
            found["layers"]["uid"].as_u64().unwrap(),
            found["layers"]["host_ids"].is_object(),
        )
    };
    assert_eq!(raised(CONTAIN, ""), (0, true));
    assert_eq!(raised(CONTAIN, "root_user = 'keep'"), (0, true));
    assert_eq!(raised(CONTAIN, "root_user = 'remap'"), (65532, true));
    assert_eq!(raised("", CONTAIN), (65532, true));
}

#[test]
fn an_ordinary_user_is_the_root_inside() {
    require!(!host::has_cgroup_v2(), "the user's cgroups are made on v1");
    let user = user::User::with_cgroups();
    host::write(
        user.home.join("policy.toml"),
        format!("[tiers.standard]\n{CONTAIN}"),
        0o644,
    );
    let run = |script| {
        user.cmd(["--policy", "policy.toml", "do", "--", "sh", "-c", script])
            .in_folder(&user.home)
            .run()
    };
    assert_eq!(
        run("echo $(id -u) $(cat /proc/self/uid_map)").ok(),
        format!("0 0 {} 1", user.id)
    );
    assert_contains(
        &host::read(user.home.join("state/stockade/audit.jsonl")),
        "none leased: it is the caller",
    );
}
