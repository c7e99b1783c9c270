//! The root, new filesystems, and masked and read-only paths.

use std::{fs, os::unix::fs::MetadataExt};

use crate::support::*;

#[on(trusted, standard, runsc, runc)]
fn writes_reach_the_image_unless_the_root_is_read_only(runtime: &Runtime) {
    let bundle = Bundle::sh("echo text >/tmp/new");
    runtime.run(&bundle).ok();
    assert_eq!(host::read(bundle.in_image("tmp/new")), "text");

    let bundle = Bundle::probe("try write:/tmp/new write:/scratch/new write:/dev/shm/new");
    let bundle = bundle
        .set("/root/readonly", true)
        .mount("tmpfs", "/scratch", &["mode=1777"]);
    let report = runtime.run(&bundle).report();
    report.has(&[
        ("write:/tmp/new", "EROFS"),
        ("write:/scratch/new", "ok"),
        ("write:/dev/shm/new", "ok"),
    ]);
}

#[on(trusted, standard, runsc, runc)]
fn a_masked_path_is_empty_and_a_read_only_path_is_readable(runtime: &Runtime) {
    let script = "cat /secret; ls /vault; cat /tmp/fixed/file; probe try write:/vault/new write:/tmp/fixed/file";
    let bundle = Bundle::sh(script)
        .file("/secret", "secret", 0o666)
        .file("/vault/file", "secret", 0o666)
        .file("/tmp/fixed/file", "text\n", 0o666)
        .set(
            "/linux/maskedPaths",
            json!(["/secret", "/vault", "/absent"]),
        )
        .set("/linux/readonlyPaths", json!(["/tmp/fixed", "/absent"]));
    let expected = "text\nwrite:/vault/new=EROFS\nwrite:/tmp/fixed/file=EROFS";
    assert_eq!(runtime.run(&bundle).ok(), expected);
}

#[on(trusted, standard, runsc, runc)]
fn a_later_mount_covers_an_earlier_one(runtime: &Runtime) {
    let bundle = Bundle::sh("ls /a /b; touch /b/new")
        .volume("a", &[])
        .volume("b", &["ro"]);
    host::write(bundle.path("a/hidden"), "", 0o644);
    let bundle = bundle
        .mount("tmpfs", "/a", &[])
        .mount("tmpfs", "/b", &["mode=1777"]);
    assert_eq!(runtime.run(&bundle).ok(), "/a:\n\n/b:");
}

#[on(trusted, standard, runc)]
fn a_tmpfs_takes_the_mode_of_the_folder_that_it_covers_unless_it_has_one(runtime: &Runtime) {
    let bundle = Bundle::new(["stat", "-c", "%a", "/etc", "/root", "/a/b"]).user(1, 1);
    host::set_mode(bundle.in_image("etc"), 0o7715);
    let bundle = bundle
        .mount("tmpfs", "/etc", &[])
        .mount("tmpfs", "/root", &["mode=0410"]);
    let bundle = bundle.mount("tmpfs", "/a/b", &[]);
    assert_eq!(runtime.run(&bundle).ok(), "7715\n410\n1777");
    assert_eq!(
        fs::metadata(bundle.in_image("a/b")).unwrap().mode() & 0o7777,
        0o755
    );
}

#[on(trusted, standard, runc)]
fn tmpcopyup_starts_from_what_the_image_has(runtime: &Runtime) {
    let script = "cd /data; cat link; stat -c '%a %u' folder folder/file; touch folder/new";
    let bundle = Bundle::sh(script)
        .file("/data/folder/file", "text\n", 0o604)
        .link("/data/link", "folder/file")
        .mount("tmpfs", "/data", &["tmpcopyup"]);
    host::set_mode(bundle.in_image("data/folder"), 0o777);
    std::os::unix::fs::chown(bundle.in_image("data/folder/file"), Some(7), None).unwrap();
    assert_eq!(runtime.run(&bundle).ok(), "text\n777 0\n604 7");
    assert!(!bundle.in_image("data/folder/new").exists());
}

#[on(trusted, standard, runc)]
fn a_read_only_tmpfs_still_gets_its_devices_and_mounts(runtime: &Runtime) {
    let bundle = Bundle::sh("echo >/dev/null; probe report mounts")
        .push("/mounts/1/options", "ro")
        .mount("tmpfs", "/a", &["ro", "nodev", "noexec", "size=1m"])
        .mount("tmpfs", "/a/b", &[]);
    let report = runtime.run(&bundle).report();
    assert!(report["mount./dev"].starts_with("tmpfs ro,"), "{report:#?}");
    assert!(
        report["mount./a"].starts_with("tmpfs ro,nodev,noexec"),
        "{report:#?}"
    );
    assert!(report["mount./a/b"].starts_with("tmpfs rw,"), "{report:#?}");
}

#[on(trusted, standard, runc)]
fn a_cgroup_mount_shows_the_containers_own_and_is_read_only_throughout(runtime: &Runtime) {
    let script = "cd /sys/fs/cgroup; echo max=$(cat pids.max pids/pids.max); probe report mounts";
    let bundle = || {
        Bundle::sh(script)
            .set("/linux/resources/pids/limit", 77)
            .mount("cgroup", "/sys/fs/cgroup", &["ro"])
    };
    for bundle in [
        bundle(),
        bundle().new_namespace("cgroup"),
        bundle().user_namespace(100_000),
    ] {
        let report = runtime.run(&bundle).report();
        report.has(&[("max", "77")]);
        for place in report.keys("mount./sys/fs/cgroup") {
            let mount = &report[&format!("mount./sys/fs/cgroup{place}")];
            assert!(
                mount.starts_with("tmpfs") || mount.contains(" ro,"),
                "{place}: {mount}"
            );
        }
    }
}

#[on(trusted, standard, runc)]
fn a_mount_that_fails_is_named(runtime: &Runtime) {
    runtime
        .run(&Bundle::idle().mount("tmpfs", "/data", &["size=huge"]))
        .fails("/data");
    runtime
        .run(&Bundle::idle().bind("/absent", "/data", &[]))
        .fails("no such file or directory");
}

// Not runc, whose root is private here.
#[on(trusted)]
fn a_slave_root_receives_the_hosts_mounts_and_any_other_does_not(runtime: &Runtime) {
    for (propagation, expected) in [("rslave", "file"), ("", "")] {
        let bundle = Bundle::idle().set("/linux/rootfsPropagation", propagation);
        let container = runtime.start(&bundle);
        let late = host::Mount::tmpfs(bundle.in_image("late"));
        host::write(late.0.join("file"), "", 0o644);
        assert_eq!(container.exec(["ls", "/late"]).ok(), expected);
    }
}

#[on(trusted, runc)]
fn the_roots_propagation_is_the_bundles(runtime: &Runtime) {
    for (asked, expected) in [
        ("shared", "shared"),
        ("private", "private"),
        ("unbindable", "unbindable"),
    ] {
        let bundle = Bundle::probe("report mounts").set("/linux/rootfsPropagation", asked);
        let report = runtime.run(&bundle).report();
        let found = report["mount./"].split(' ').nth(2).unwrap();
        assert!(found.starts_with(expected), "{asked} gave {found}");
        assert_eq!(
            host::mounts_named(bundle.folder().to_str().unwrap()),
            [""; 0]
        );
    }
    runtime
        .run(&Bundle::idle().set("/linux/rootfsPropagation", "novel"))
        .fails("novel");
}

#[on(trusted, runc)]
fn any_filesystem_can_be_mounted_with_its_own_options(runtime: &Runtime) {
    let bundle = Bundle::new(["cat", "/merged/a", "/merged/b"]);
    host::write(bundle.path("upper/a"), "1", 0o644);
    host::write(bundle.path("lower/b"), "2", 0o644);
    let layers = format!("lowerdir={0}/upper:{0}/lower", bundle.folder().display());
    assert_eq!(
        runtime
            .run(&bundle.mount("overlay", "/merged", &[&layers]))
            .ok(),
        "12"
    );
}

#[on(trusted, runc)]
fn a_relative_destination_starts_from_the_root(runtime: &Runtime) {
    let bundle = Bundle::probe("report mounts").mount("tmpfs", "tmp/../data", &[]);
    assert!(runtime.run(&bundle).report()["mount./data"].starts_with("tmpfs"));
}
