//! `linux.seccomp`, as the kernel applies it.

use crate::support::*;

/// Allows everything but making a folder, which gets `rule`.
fn on_mkdir(bundle: Bundle, mut rule: Value) -> Bundle {
    rule["names"] = json!(["mkdir", "mkdirat", "no_such_call"]);
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    bundle.set("/linux/seccomp", profile)
}

fn mkdir() -> Bundle {
    Bundle::probe("try mkdir:/dev/shm/new")
}

#[on(trusted, standard, runsc, runc)]
fn each_action_does_what_the_bundle_says(runtime: &Runtime) {
    for (rule, expected) in [
        (json!({"action": "SCMP_ACT_ERRNO"}), "EPERM"),
        (
            json!({"action": "SCMP_ACT_ERRNO", "errnoRet": 100}),
            "ENETDOWN",
        ),
        (json!({"action": "SCMP_ACT_TRACE"}), "ENOSYS"),
        (json!({"action": "SCMP_ACT_TRAP"}), "SIGSYS"),
        (json!({"action": "SCMP_ACT_KILL"}), "SIGSYS"),
        (json!({"action": "SCMP_ACT_KILL_PROCESS"}), "SIGSYS"),
        (json!({"action": "SCMP_ACT_ALLOW"}), "ok"),
    ] {
        let output = runtime.run(&on_mkdir(mkdir(), rule.clone()));
        assert_eq!(
            output.ok(),
            format!("mkdir:/dev/shm/new={expected}"),
            "{rule}"
        );
    }
}

#[on(trusted, standard, runsc, runc)]
fn the_profile_binds_exec_and_the_start_hook_too(runtime: &Runtime) {
    let bundle = Bundle::idle().hook("startContainer", "probe try mkdir:/tmp/a >/tmp/hook");
    let container = runtime.start(&on_mkdir(
        bundle,
        json!({"action": "SCMP_ACT_ERRNO", "errnoRet": 100}),
    ));
    wait_until("the hook has run", || {
        container.sh("test -s /tmp/hook").code == 0
    });
    let report = container
        .sh("cat /tmp/hook; probe try mkdir:/tmp/b")
        .report();
    report.has(&[("mkdir:/tmp/a", "ENETDOWN"), ("mkdir:/tmp/b", "ENETDOWN")]);
}

#[on(trusted, standard, runsc, runc)]
fn a_call_newer_than_the_profile_gives_enosys_and_an_older_one_its_errno(runtime: &Runtime) {
    let script = format!(
        "probe syscall 999; probe syscall {} 999",
        libc::SYS_personality
    );
    assert_eq!(
        runtime.run(&Bundle::sh(&script).engine_seccomp()).ok(),
        "ENOSYS\nEPERM"
    );
}

#[on(trusted, standard, runsc, runc)]
fn threads_work_under_an_engines_profile(runtime: &Runtime) {
    assert_eq!(
        runtime
            .run(&Bundle::probe("threads 16").engine_seccomp())
            .ok(),
        "threads=16"
    );
}

#[on(trusted, standard, runc)]
fn arguments_are_compared_in_all_64_bits(runtime: &Runtime) {
    let call = |argument: u64| format!("probe syscall {} {argument};", libc::SYS_getsid);
    let script = [0, 1 << 32, 2 << 32].map(call).concat();
    for (comparison, expected) in [
        ("EQ", "ok EDOM ok"),
        ("GT", "ok ok EDOM"),
        ("LE", "EDOM EDOM ok"),
    ] {
        let args =
            json!([{"index": 0, "value": 1u64 << 32, "op": format!("SCMP_CMP_{comparison}")}]);
        let rule =
            json!({"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 33, "args": args});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        let output = runtime.run(&Bundle::sh(&script).set("/linux/seccomp", profile));
        assert_eq!(output.ok().replace('\n', " "), expected);
    }
}

#[on(trusted, standard, runc)]
fn the_runtimes_own_calls_need_no_place_in_the_profile(runtime: &Runtime) {
    let names = [
        "close_range",
        "openat2",
        "open_tree",
        "move_mount",
        "mount_setattr",
        "fsopen",
        "pidfd_open",
    ];
    let rule = json!({"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": 38});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    runtime
        .start(
            &Bundle::idle()
                .user(1000, 1000)
                .set("/linux/seccomp", profile),
        )
        .exec(["true"])
        .ok();
}

#[on(trusted, standard, runc)]
fn an_agent_receives_the_listener_and_answers_for_the_kernel(runtime: &Runtime) {
    for no_new_privileges in [false, true] {
        let socket = runtime.path(&host::unique_name());
        let agent = Cmd::new(programs::probe())
            .arg("agent")
            .arg(&socket)
            .arg("123")
            .spawn();
        agent.stdout.wait_for("listening");
        let script = "probe try mkdir:/tmp/a; probe report descriptors";
        let bundle = on_mkdir(Bundle::sh(script), json!({"action": "SCMP_ACT_NOTIFY"}))
            .set("/process/noNewPrivileges", no_new_privileges)
            .set("/linux/seccomp/listenerPath", json!(socket))
            .set("/linux/seccomp/listenerMetadata", "note");
        let container = runtime.start(&bundle);
        let report = container.wait().report();
        report.has(&[("mkdir:/tmp/a", "ENOMEDIUM")]);
        assert_eq!(report.keys("fd."), ["0", "1", "2"]);
        let message: Value = agent.stdout.text().lines().nth(1).unwrap().parse().unwrap();
        assert_eq!(
            (&message["fds"], &message["metadata"]),
            (&json!(["seccompFd"]), &json!("note"))
        );
        assert_eq!(
            (&message["pid"], &message["state"]["id"]),
            (&json!(container.pid), &json!(container.id))
        );
    }
}

#[on(trusted, runc)]
fn filter_flags_reach_the_kernel(runtime: &Runtime) {
    for (flags, value) in [
        (Value::Null, 4),
        (json!([]), 0),
        (
            json!(["SECCOMP_FILTER_FLAG_TSYNC", "SECCOMP_FILTER_FLAG_LOG"]),
            2,
        ),
        (
            json!(["SECCOMP_FILTER_FLAG_LOG", "SECCOMP_FILTER_FLAG_SPEC_ALLOW"]),
            6,
        ),
    ] {
        let bundle = on_mkdir(mkdir(), json!({"action": "SCMP_ACT_ERRNO"}))
            .set("/linux/seccomp/flags", flags);
        let output = runtime
            .with_bundle(runtime.cmd(["--debug", "run"]), &bundle)
            .run();
        assert_contains(&output.ok(), "EPERM");
        assert_contains(
            &output.stderr,
            &format!("\"seccomp filter flags: {value}\""),
        );
    }
}

#[on(trusted, runc)]
fn a_profile_that_cannot_be_applied_stops_the_container(runtime: &Runtime) {
    let with = |action| on_mkdir(mkdir(), json!({"action": action}));
    let notify = || {
        with("SCMP_ACT_NOTIFY").set("/linux/seccomp/listenerPath", json!(runtime.path("absent")))
    };
    for (bundle, words) in [
        (with("SCMP_ACT_NOVEL"), "SCMP_ACT_NOVEL"),
        (
            with("SCMP_ACT_LOG").set("/linux/seccomp/flags", json!(["NOVEL"])),
            "NOVEL",
        ),
        (
            with("SCMP_ACT_LOG").set("/linux/seccomp/architectures", json!(["NOVEL"])),
            "NOVEL",
        ),
        (with("SCMP_ACT_NOTIFY"), "listenerPath"),
        (notify(), "failed to connect with seccomp agent"),
        (
            notify().set("/linux/seccomp/syscalls/0/names", json!(["write"])),
            "SCMP_ACT_NOTIFY cannot be used for the write syscall",
        ),
    ] {
        assert_eq!(runtime.run(&bundle).fails(words).stdout, "");
    }
}
