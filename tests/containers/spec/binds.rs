//! Bind mounts: their sources, flags and propagation.

use std::fs;

use crate::support::{host::Mount, *};

/// The per-mount flags of `place`, from a report.
fn flags<'a>(report: &'a Report, place: &str) -> &'a str {
    report[&format!("mount.{place}")].split(' ').nth(1).unwrap()
}

#[on(trusted, standard, runsc, runc)]
fn a_destination_may_be_given_by_its_path_on_the_host(runtime: &Runtime) {
    let bundle = Bundle::sh("cat /inside/name");
    host::write(bundle.path("name"), "found", 0o644);
    let destination = bundle.rootfs().join("inside/name");
    assert_eq!(
        runtime
            .run(&bundle.bind("name", destination.to_str().unwrap(), &[]))
            .ok(),
        "found"
    );
}

#[on(trusted, standard, runsc, runc)]
fn volumes_and_single_files_are_shared_with_the_host(runtime: &Runtime) {
    let script = "cat /etc/new/name /fixed/file >/out/copy; probe try write:/fixed/file";
    let bundle = Bundle::sh(script)
        .volume("out", &[])
        .volume("fixed", &["ro"]);
    host::write(bundle.path("fixed/file"), "two", 0o666);
    host::write(bundle.path("name"), "one ", 0o644);
    let bundle = bundle.bind("name", "/etc/new/name", &[]);
    assert_eq!(runtime.run(&bundle).ok(), "write:/fixed/file=EROFS");
    assert_eq!(host::read(bundle.path("out/copy")), "one two");
}

#[on(trusted, standard, runsc, runc)]
fn a_destination_may_lie_beyond_dangling_symlinks(runtime: &Runtime) {
    let bundle = Bundle::new(["cat", "/tmp/a/b/c/hosts"])
        .link("/jump", "/tmp/a/b")
        .link("/etc/hosts", "../jump/c/hosts");
    host::write(bundle.path("hosts"), "text", 0o644);
    assert_eq!(
        runtime.run(&bundle.bind("hosts", "/etc/hosts", &[])).ok(),
        "text"
    );
}

#[on(trusted, runc)]
fn only_rbind_brings_the_mounts_beneath(runtime: &Runtime) {
    let bundle = Bundle::sh("ls /flat/inner /data/inner").volume("data", &[]);
    let inner = Mount::tmpfs(bundle.path("data/inner"));
    host::write(inner.0.join("file"), "", 0o644);
    let flat = json!({"source": "data", "destination": "/flat", "options": ["bind"]});
    let listing = runtime.run(&bundle.push("/mounts", flat)).ok();
    assert_eq!(listing, "/data/inner:\nfile\n\n/flat/inner:");
}

#[on(trusted, runc)]
fn only_recursive_options_reach_the_mounts_beneath(runtime: &Runtime) {
    for (options, top, beneath) in [
        (&["ro", "nosuid"][..], "ro,nosuid,relatime", "rw,relatime"),
        (
            &["rro", "rnosuid"],
            "ro,nosuid,relatime",
            "ro,nosuid,relatime",
        ),
        (
            &["rnodev", "rnoexec"],
            "rw,nodev,noexec,relatime",
            "rw,nodev,noexec,relatime",
        ),
        (
            &["rnoatime", "rnosymfollow"],
            "rw,noatime,nosymfollow",
            "rw,noatime,nosymfollow",
        ),
        (
            &["rstrictatime", "rnodiratime"],
            "rw,nodiratime",
            "rw,nodiratime",
        ),
    ] {
        let bundle = Bundle::probe("report mounts").volume("data", options);
        let _inner = Mount::tmpfs(bundle.path("data/inner"));
        let report = runtime.run(&bundle).report();
        assert_eq!(
            (flags(&report, "/data"), flags(&report, "/data/inner")),
            (top, beneath)
        );
    }
}

/// A user namespace may not clear the flags that the host set, so there they stay.
#[on(trusted, runc)]
fn a_bind_keeps_the_sources_flags_unless_it_names_some(runtime: &Runtime) {
    for (on_host, options, plain, mapped) in [
        (
            "ro,noexec,nosymfollow",
            &[][..],
            "ro,noexec,relatime,nosymfollow",
            Some("ro,noexec,relatime,nosymfollow"),
        ),
        (
            "ro,noexec,nosymfollow",
            &["dev"],
            "rw,relatime",
            Some("ro,noexec,relatime"),
        ),
        (
            "nosuid,nodev,noatime",
            &["ro"],
            "ro,noatime",
            Some("ro,nosuid,nodev,noatime"),
        ),
        ("ro", &["rw", "nodev"], "rw,nodev,relatime", None),
        ("noatime", &["relatime"], "rw,relatime", None),
        ("noatime", &["nodiratime"], "rw,nodiratime,relatime", None),
    ] {
        let bundle = Bundle::probe("report mounts").volume("data", options);
        let source = Mount::tmpfs(bundle.path("data"));
        Cmd::new("mount")
            .args(["-o", &format!("remount,bind,{on_host}")])
            .arg(&source.0)
            .run()
            .ok();
        assert_eq!(
            flags(&runtime.run(&bundle).report(), "/data"),
            plain,
            "{on_host} {options:?}"
        );
        let output = runtime.run(&bundle.user_namespace(100_000));
        match mapped {
            Some(expected) => assert_eq!(flags(&output.report(), "/data"), expected),
            None => assert_ne!(output.code, 0, "{output}"),
        }
    }
}

#[on(trusted, runc)]
fn a_source_may_be_a_mount_made_earlier_in_the_same_root(runtime: &Runtime) {
    let plain = || Bundle::new(["cat", "/copy/inner/file"]);
    let mapped = || plain().user_namespace(100_000);
    for (bundle, options) in [(plain(), &[][..]), (mapped(), &[]), (mapped(), &["idmap"])] {
        host::write(bundle.path("data/file"), "text", 0o644);
        fs::create_dir_all(bundle.path("outer/inner")).unwrap();
        fs::create_dir(bundle.in_image("first")).unwrap();
        let earlier = bundle.in_image("first");
        let bundle = bundle
            .bind("outer", "/first", &[])
            .bind("data", "/first/inner", &[]);
        assert_eq!(
            runtime.run(&bundle.bind(earlier, "/copy", options)).ok(),
            "text"
        );
    }
}

#[on(trusted, runc)]
fn mounts_propagate_in_and_out_as_the_options_say(runtime: &Runtime) {
    for (option, inward, outward) in [
        ("rprivate", false, false),
        ("rslave", true, false),
        ("rshared", true, true),
    ] {
        let bundle = Bundle::idle()
            .grant(&["CAP_SYS_ADMIN"])
            .volume("data", &[option]);
        let bundle = bundle.set(
            "/linux/rootfsPropagation",
            if outward { "rshared" } else { "rslave" },
        );
        let shared = Mount::new(
            &["--make-shared", "-t", "tmpfs", "tmpfs"],
            bundle.path("data"),
        );
        let container = runtime.start(&bundle);
        let _outer = Mount::tmpfs(shared.0.join("outer"));
        let report = container
            .sh("mkdir /data/inner; mount -t tmpfs tmpfs /data/inner; probe report")
            .report();
        assert_eq!(
            report.keys("mount./data/").contains(&"outer"),
            inward,
            "{option}"
        );
        let on_host = host::mounts_named(shared.0.join("inner").to_str().unwrap());
        assert_eq!(!on_host.is_empty(), outward, "{option}");
    }
}
