//! A layer that can't be applied stops the workload before it runs, and nothing is left.

use super::{assert_refused, control, witness};
use crate::support::*;

/// Runs the bundle where the kernel answers ENOSYS to these calls.
fn run_without(runtime: &Runtime, calls: &[libc::c_long]) -> Output {
    let numbers: Vec<_> = calls.iter().map(ToString::to_string).collect();
    let filter = Cmd::new(programs::probe()).args(["without", &numbers.join(",")]);
    runtime.run_cmd(&witness(), &[]).under(filter).run()
}

const LANDLOCK: [libc::c_long; 3] = [
    libc::SYS_landlock_create_ruleset,
    libc::SYS_landlock_add_rule,
    libc::SYS_landlock_restrict_self,
];

#[on(standard, runsc, microvm)]
fn a_kernel_without_landlock_is_refused_unless_the_policy_accepts_it(runtime: &Runtime) {
    assert_eq!(
        run_without(&Runtime::new(Target::Trusted), &LANDLOCK).ok(),
        "ran"
    );
    let output = run_without(runtime, &LANDLOCK);
    if runtime.target == Target::Runsc {
        // gVisor uses none, in the guest or around it.
        assert_eq!(output.ok(), "ran");
    } else {
        output
            .refused(runtime.target.tier(), "Landlock")
            .fails("if-available");
    }
    runtime.assert_nothing_left();
    runtime.tier_policy("landlock = 'if-available'");
    assert_eq!(run_without(runtime, &LANDLOCK).ok(), "ran");
}

#[on(standard, runsc, microvm)]
fn a_layer_that_fails_at_the_last_moment_stops_the_workload(runtime: &Runtime) {
    for call in [
        libc::SYS_landlock_restrict_self,
        libc::SYS_seccomp,
        libc::SYS_capset,
    ] {
        let output = run_without(runtime, &[call]);
        match (runtime.target, call) {
            (Target::Runsc, libc::SYS_landlock_restrict_self) => assert_eq!(output.ok(), "ran"),
            // runsc meets it first, and does not say what it was.
            (Target::Runsc, libc::SYS_seccomp) => {
                assert_eq!(output.refused("untrusted", "runsc").stdout, "")
            }
            _ => assert_eq!(output.fails("unction not implemented").stdout, ""),
        }
        runtime.assert_nothing_left();
    }
}

#[on(runsc)]
fn a_missing_runsc_is_refused_with_the_fix(runtime: &Runtime) {
    runtime.policy("[runsc]\npath = '/absent/runsc'");
    assert_refused(runtime, &witness(), "/absent/runsc");
    runtime.run(&witness()).fails("[runsc] path");
}

#[on(runsc, microvm)]
fn a_backends_programs_are_never_taken_from_the_callers_path(runtime: &Runtime) {
    for program in ["runsc", "qemu-system-x86_64", "virtiofsd"] {
        host::write(
            runtime.path("bin").join(program),
            "#!/bin/sh\nexit 1",
            0o755,
        );
    }
    let run = runtime
        .run_cmd(&witness(), &[])
        .env("PATH", runtime.path("bin"));
    assert_eq!(run.run().ok(), "ran");
}

#[on(standard, runsc, microvm)]
fn a_limit_that_the_kernel_rejects_is_refused(runtime: &Runtime) {
    // The kernel takes no quota below a millisecond.
    assert_refused(
        runtime,
        &witness().set("/linux/resources/cpu/quota", 10),
        "cpu",
    );
}

#[on(standard, runsc, microvm)]
fn a_host_whose_cgroups_cannot_be_written_is_refused(runtime: &Runtime) {
    let read_only = "for tree in $(findmnt -nt cgroup,cgroup2 -o TARGET --list); \
                         do mount -o remount,bind,ro $tree; done";
    // systemd would set the limits on the runtime's behalf.
    let run = runtime.cmd(["--systemd-cgroup=false", "run"]);
    let run = runtime.with_bundle(run, &witness().set("/linux/cgroupsPath", Value::Null));
    let output = run
        .after(read_only)
        .under(Cmd::new("unshare").arg("--mount"))
        .run();
    output.refused(runtime.target.tier(), "cgroup");
    assert_eq!(control(&witness()).ok(), "ran");
}

#[on(standard, runsc, microvm)]
fn a_refusal_reaches_the_log_that_engines_read(runtime: &Runtime) {
    let log = runtime.path("log.json");
    let create = runtime
        .cmd(["--log-format", "json", "--log"])
        .arg(&log)
        .arg("create");
    runtime
        .with_bundle(create, &witness().without_namespace("network"))
        .run()
        .exits(1);
    let entry: Value = host::read(log).parse().unwrap();
    let expected = format!("refused: tier {}", runtime.target.tier());
    assert_contains(entry["msg"].as_str().unwrap(), &expected);
}
