//! An ordinary user to whom no cgroup is delegated.

use crate::support::{cgroups::*, user::User, *};

#[test]
fn a_trusted_container_runs_in_a_user_namespace_without_a_cgroup() {
    let user = User::without_manager();
    let bundle = user.bundle(Bundle::sh("id -u; cat /proc/self/uid_map"));
    let output = user.run("trusted", &bundle).ok();
    let words: Vec<_> = output.split_whitespace().collect();
    assert_eq!(words, ["0", "0", &user.id.to_string(), "1"]);
    user.assert_nothing_left();
}

#[test]
fn a_rootless_container_can_be_entered_listed_and_deleted() {
    let user = User::without_manager();
    let container = user.start("trusted", &user.bundle(Bundle::idle()));
    assert_eq!(
        user.cmd(["exec", &container, "cat", "/proc/1/comm"])
            .run()
            .ok(),
        "sleep"
    );
    assert_eq!(user.cmd(["list", "--quiet"]).run().ok(), container);
    user.cmd(["pause", &container]).run().fails("cgroup");
    user.cmd(["delete", "--force", &container]).run().ok();
    user.assert_nothing_left();
}

#[test]
fn a_limit_that_the_user_cannot_set_is_an_error() {
    let user = User::without_manager();
    let bundle = limited(
        user.bundle(Bundle::sh("echo ran")),
        json!({"pids": {"limit": 9}}),
    );
    let output = user.run("trusted", &bundle);
    assert_eq!(output.fails("cannot set pids limit").stdout, "");
    user.assert_nothing_left();
}

#[test]
fn the_confined_tiers_are_refused_without_a_delegated_cgroup() {
    let user = User::without_manager();
    let bundle = user.bundle(Bundle::sh("echo ran"));
    user.run("standard", &bundle)
        .refused("standard", "delegated");
    let command = user.cmd(["do", "--", "echo", "ran"]).run();
    command.exits(125).refused("standard", "delegated");
    user.assert_nothing_left();
}

#[test]
fn the_bundle_that_spec_writes_for_a_user_runs() {
    let user = User::without_manager();
    let image = user.bundle(Bundle::idle());
    let bundle = user.home.to_str().unwrap();
    user.cmd(["spec", "--rootless", "--bundle", bundle])
        .run()
        .ok();
    let path = user.home.join("config.json");
    let mut config: Value = host::read(&path).parse().unwrap();
    config["root"]["path"] = json!(image.rootfs());
    config["process"]["terminal"] = json!(false);
    host::write(&path, config.to_string(), 0o644);
    let run = user.cmd([
        "--tier",
        "trusted",
        "run",
        "--bundle",
        bundle,
        &user.container(),
    ]);
    assert_eq!(run.input("id -u").run().ok(), "0");
    user.assert_nothing_left();
}
