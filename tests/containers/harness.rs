//! The harness itself, tried on runc, so that its checks are known to be able to fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::*;

#[on(runc)]
fn a_live_container_counts_as_left_behind(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    assert!(!host::cgroups_named(&container.id).is_empty());
    assert!(
        host::processes_named(&container.id)
            .iter()
            .any(|(pid, _)| *pid == container.pid)
    );
    assert!(catch_unwind(AssertUnwindSafe(|| runtime.assert_nothing_left())).is_err());
}

#[on(runc)]
fn the_status_and_output_of_a_detached_container_are_collected(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("read word; echo $word; exit 7").engine_seccomp());
    container.io.send("hello\n");
    assert_eq!(container.wait().exits(7).stdout, "hello\n");
}

#[test]
fn isolation_limits_the_command_and_passes_on_its_status() {
    let script =
        "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max; touch /etc/inner; exit 3";
    let isolate = Cmd::new(programs::repository().join("scripts/isolate"));
    let output = isolate
        .env("ISOLATE_PIDS", "77")
        .args(["sh", "-c", script])
        .run();
    assert_eq!(output.exits(3).stdout, "77\n");
    assert!(!std::path::Path::new("/etc/inner").exists());
}
