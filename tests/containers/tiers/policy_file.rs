//! Where the policy comes from, and what makes it invalid. Each key is tested with what it governs.

use std::fs;

use super::witness;
use crate::support::*;

#[on(trusted, standard, runsc, microvm)]
fn a_policy_that_is_not_understood_stops_every_tier(runtime: &Runtime) {
    for (policy, words) in [
        ("defualt_tier = 'trusted'", "defualt_tier"),
        ("minimum_tier = 'strict'", "strict"),
        ("[tiers.standard]\npids_max = 0", "pids_max"),
        ("[tiers.standard]\nbackend = 'runsc'", "backend"),
        ("[tiers.untrusted]\nbackend = 'native'", "native"),
        (
            "[tiers.untrusted]\nmemory_default = 'lots'",
            "memory_default",
        ),
        (
            "[tiers.standard]\nkeep_capabilities = ['CAP_NOVEL']",
            "CAP_NOVEL",
        ),
        ("[tiers.trusted]", "tiers.trusted"),
        ("not toml", "line 2"),
    ] {
        let output = runtime.policy(policy).run(&witness());
        assert_eq!(output.fails("policy.toml").fails(words).stdout, "");
    }
}

#[on(trusted, standard, runsc, microvm)]
fn a_policy_that_is_missing_or_that_others_can_write_is_an_error(runtime: &Runtime) {
    let path = runtime.path("policy.toml");
    for mode in [0o664, 0o646] {
        host::set_mode(&path, mode);
        runtime.run(&witness()).fails("policy.toml").fails("writ");
    }
    host::set_mode(&path, 0o644);
    std::os::unix::fs::chown(&path, Some(1000), None).unwrap();
    runtime.run(&witness()).fails("policy.toml");
    fs::remove_file(path).unwrap();
    runtime.run(&witness()).fails("no such file or directory");
}

#[on(standard)]
fn the_default_file_is_read_if_it_exists_and_the_environment_never_is(runtime: &Runtime) {
    host::write(
        runtime.path("etc/stockade/policy.toml"),
        "default_tier = 'trusted'",
        0o644,
    );
    let uid = |mount: &str| {
        let command = Cmd::new(programs::stockade())
            .arg("--root")
            .arg(runtime.root());
        let command = command
            .args(host::uses_systemd().then_some("--systemd-cgroup"))
            .arg("run");
        let run = runtime.with_bundle(command, &Bundle::new(["id", "-u"]));
        let run = run
            .env("STOCKADE_TIER", "trusted")
            .env("XDG_CONFIG_HOME", runtime.path("etc"));
        let run = run.env("STOCKADE_POLICY", runtime.path("etc/stockade/policy.toml"));
        run.after(mount)
            .under(Cmd::new("unshare").arg("--mount"))
            .run()
            .ok()
    };
    assert_eq!(uid("mount -t tmpfs -o mode=755 tmpfs /etc"), "65532");
    assert_eq!(
        uid(&format!("mount --bind {:?} /etc", runtime.path("etc"))),
        "0"
    );
}

#[on(standard, runsc, microvm)]
fn a_container_keeps_the_rules_that_it_was_created_with(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    runtime.tier_policy("root_user = 'keep'");
    assert_eq!(
        container
            .cmd("exec", &["-u", "0"])
            .args(["id", "-u"])
            .run()
            .ok(),
        "65532"
    );
    runtime.policy("no longer toml");
    container.call("delete", &["--force"]).ok();
}
