//! How much of the kernel a workload can reach: the tiers' filters and Landlock.

use super::control;
use crate::support::*;

#[on(standard, runsc, microvm)]
fn the_kernels_riskiest_interfaces_are_denied(runtime: &Runtime) {
    let actions =
        "io_uring userns clone_userns clone3_userns bpf perf userfaultfd keyring mount:/tmp";
    let bundle = Bundle::probe(&format!("try {actions}")).grant(&["CAP_SYS_ADMIN"]);
    let (trusted, confined) = (control(&bundle).report(), runtime.run(&bundle).report());
    for action in actions.split(' ') {
        assert_eq!(&trusted[action], "ok", "{action}");
        assert!(
            matches!(&confined[action], "EPERM" | "ENOSYS"),
            "{confined:?}"
        );
    }
}

#[on(standard, runsc, microvm)]
fn a_fifo_can_be_made_but_no_device(runtime: &Runtime) {
    let bundle = Bundle::sh("mkfifo /dev/shm/fifo && probe try mknod:/dev/shm/node");
    let bundle = bundle.grant(&["CAP_MKNOD"]);
    assert_eq!(control(&bundle).ok(), "mknod:/dev/shm/node=ok");
    assert_ne!(runtime.run(&bundle).ok(), "mknod:/dev/shm/node=ok");
}

#[on(standard, runsc, microvm)]
fn a_bundle_that_allows_everything_loosens_nothing(runtime: &Runtime) {
    let rule = json!({"names": ["unshare"], "action": "SCMP_ACT_ALLOW"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    let bundle = Bundle::probe("try userns").set("/linux/seccomp", profile);
    assert_eq!(control(&bundle).ok(), "userns=ok");
    assert_eq!(runtime.run(&bundle).ok(), "userns=EPERM");
}

#[on(standard, runsc, microvm)]
fn between_two_errnos_enosys_wins(runtime: &Runtime) {
    let deny =
        |name, errno| json!({"names": [name], "action": "SCMP_ACT_ERRNO", "errnoRet": errno});
    let rules = [deny("clone3", libc::EPERM), deny("unshare", libc::ENOSYS)];
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules});
    let bundle = Bundle::sh("probe try clone3_userns userns; probe threads 2")
        .set("/linux/seccomp", profile);
    assert_eq!(
        runtime.run(&bundle).ok(),
        "clone3_userns=ENOSYS\nuserns=ENOSYS\nthreads=2"
    );
}

#[on(standard, runsc, microvm)]
fn the_policy_can_name_a_profile_of_its_own(runtime: &Runtime) {
    let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 100});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    host::write(runtime.path("mine.json"), profile.to_string(), 0o644);
    runtime.tier_policy(&format!(
        "seccomp_profile = {:?}",
        runtime.path("mine.json")
    ));
    assert_eq!(
        runtime.run(&Bundle::probe("try mkdir:/tmp/a")).ok(),
        "mkdir:/tmp/a=ENETDOWN"
    );
}

#[on(standard, runsc, microvm)]
fn only_the_usual_socket_families_are_open(runtime: &Runtime) {
    // AF_UNIX, AF_INET and AF_NETLINK; then AF_PACKET, with the capability that it needs.
    runtime.tier_policy("keep_capabilities = ['CAP_NET_RAW']");
    let bundle = Bundle::probe("try socket:1 socket:2 socket:16 socket:17").grant(&["CAP_NET_RAW"]);
    control(&bundle).report().has(&[("socket:17", "ok")]);
    let report = runtime.run(&bundle).report();
    report.has(&[("socket:1", "ok"), ("socket:2", "ok"), ("socket:16", "ok")]);
    assert_ne!(&report["socket:17"], "ok");
}

#[on(standard, runsc, microvm)]
fn a_foreign_abi_is_denied_even_if_the_bundle_lists_it(runtime: &Runtime) {
    let bundle = Bundle::probe("try i386 ptrace").engine_seccomp();
    require!(
        &control(&bundle).report()["i386"] == "ok",
        "the kernel has no i386 entry point"
    );
    assert_ne!(
        &runtime.run(&bundle).report().has(&[("ptrace", "ok")])["i386"],
        "ok"
    );
}

/// A guest can't be passed a descriptor at all.
#[on(standard, runsc, microvm)]
fn landlock_alone_stops_a_read_through_a_folder_passed_from_outside(runtime: &Runtime) {
    host::write(runtime.path("outside/canary"), "", 0o644);
    let open = format!("exec 3<{:?}", runtime.path("outside"));
    let flags = ["--preserve-fds", "1"];
    let attempts = |runtime: &Runtime| {
        let container = runtime.start(&Bundle::idle());
        let exec = container
            .cmd("exec", &flags)
            .args(["probe", "try", "read_at:3/canary"]);
        let run = runtime.run_cmd(&Bundle::probe("try read_at:3/canary"), &flags);
        [run, exec].map(|command| command.after(&open).run())
    };
    let reads = |runtime: &Runtime| {
        attempts(runtime).map(|output| output.report()["read_at:3/canary"].to_owned())
    };
    assert_eq!(reads(&Runtime::new(Target::Trusted)), ["ok", "ok"]);
    if runtime.target.has_guest() {
        for output in attempts(runtime) {
            output.refused("untrusted", "--preserve-fds");
        }
    } else {
        assert_eq!(reads(runtime), ["EACCES", "EACCES"]);
        assert_eq!(reads(runtime.tier_policy("landlock = 'off'")), ["ok", "ok"]);
    }
}

#[on(standard, runsc, microvm)]
fn landlock_never_allows_a_device_node(runtime: &Runtime) {
    let bundle = || Bundle::probe("try mknod:/tmp/node").grant(&["CAP_MKNOD"]);
    assert_eq!(control(&bundle()).ok(), "mknod:/tmp/node=ok");
    runtime.tier_policy("root_user = 'keep'\nkeep_capabilities = ['CAP_MKNOD']");
    assert_ne!(runtime.run(&bundle()).ok(), "mknod:/tmp/node=ok");
}

#[on(standard, runsc, microvm)]
fn landlock_lets_files_move_between_folders_and_exec_signal_its_neighbours(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh(
        "trap 'exit 9' TERM; echo up; sleep 3600 & wait",
    ));
    container.wait_for("up");
    container
        .sh("set -e; cd /tmp; mkdir a b; touch a/file; ln a/file b/link")
        .ok();
    container.exec(["kill", "1"]);
    container.wait().exits(9);
}

#[on(runsc, microvm)]
fn the_workload_and_exec_run_on_the_guests_kernel(runtime: &Runtime) {
    let on_host = control(&Bundle::new(["uname", "-rv"])).ok();
    let in_guest = runtime.run(&Bundle::new(["uname", "-rv"])).ok();
    assert_ne!(in_guest, on_host);
    assert_eq!(
        runtime.start(&Bundle::idle()).exec(["uname", "-rv"]).ok(),
        in_guest
    );
}
