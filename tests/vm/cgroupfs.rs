//! Cgroups that were made by hand, on a machine without systemd.

use std::{fs, path::PathBuf};

use crate::support::{cgroups::*, user::User, *};

/// A new cgroup with controllers, and its `cgroupsPath`.
fn make_cgroup() -> (PathBuf, String) {
    let path = format!("/{}", host::unique_name());
    fs::write(
        "/sys/fs/cgroup/cgroup.subtree_control",
        "+cpu +memory +pids",
    )
    .unwrap();
    let folder = PathBuf::from(format!("/sys/fs/cgroup{path}"));
    fs::create_dir(&folder).unwrap();
    (folder, path)
}

#[on(trusted)]
fn a_frozen_cgroup_is_refused_and_left_as_it_was(runtime: &Runtime) {
    let (folder, path) = make_cgroup();
    let bundle = Bundle::sh("echo ran").set("/linux/cgroupsPath", path);
    fs::write(folder.join("cgroup.freeze"), "1").unwrap();
    runtime.run(&bundle).fails("unexpectedly frozen");
    assert_eq!(host::read(folder.join("cgroup.freeze")), "1");
    fs::write(folder.join("cgroup.freeze"), "0").unwrap();
    assert_eq!(runtime.run(&bundle).ok(), "ran");
}

#[on(trusted)]
fn missing_parents_are_made_with_their_controllers(runtime: &Runtime) {
    let path = format!("/{}/pod/{}", host::unique_name(), runtime.new_id());
    let bundle = limited(Bundle::probe("fork 9"), json!({"pids": {"limit": 4}}));
    let report = runtime
        .run(&bundle.set("/linux/cgroupsPath", path))
        .report();
    report.has(&[("forked", "3")]);
}

#[test]
fn a_user_who_was_handed_a_cgroup_needs_no_systemd() {
    let (user, (folder, _)) = (User::without_manager(), make_cgroup());
    fs::create_dir(folder.join("shell")).unwrap();
    Cmd::new("chown")
        .args(["-R", &user.id.to_string()])
        .arg(&folder)
        .run()
        .ok();
    let bomb = user.cmd(["do", "--pids", "6", "-v"]);
    let bomb = bomb.arg(format!("{}:/probe:ro", programs::probe().display()));
    let enter = format!("echo 0 >{}/shell/cgroup.procs", folder.display());
    let report = bomb
        .args(["--", "/probe", "fork", "20"])
        .after(&enter)
        .run()
        .report();
    report.has(&[("error", "EAGAIN")]);
    assert!(report.number("forked") < 6);
    user.assert_nothing_left();
    fs::remove_dir(folder.join("shell")).unwrap();
    fs::remove_dir(folder).unwrap();
}
