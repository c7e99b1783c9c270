//! `pause`, `resume`, `ps`, `kill --all` and `delete` reach every process of the cgroup.

use std::fs;

use crate::support::{cgroups::*, *};

fn pids(container: &Container) -> Vec<u32> {
    serde_json::from_value(container.call("ps", &["--format", "json"]).json()).unwrap()
}

/// Whether the kernel has stopped every process.
fn is_frozen(container: &Container) -> bool {
    let state = container.cgroup_value("freezer.state", "cgroup.events");
    state == "FROZEN" || state.contains("frozen 1")
}

/// Moves a process to a new cgroup beneath the container's, as a workload with a writable mount can.
fn move_to_child(container: &Container, pid: u32) {
    for top in host::cgroups_named(&container.id) {
        if !top.starts_with("/sys/fs/cgroup/cpuset") {
            fs::create_dir_all(top.join("child")).unwrap();
            fs::write(top.join("child/cgroup.procs"), pid.to_string()).unwrap();
        }
    }
}

#[on(trusted, standard, runc)]
fn a_paused_workload_makes_no_progress_until_it_is_resumed(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh(
        "echo ready; read line; echo got $line; read line",
    ));
    container.wait_for("ready");
    container.call("pause", &[]).ok();
    assert!(is_frozen(&container));
    container.io.send("this\n");
    assert_eq!(container.status(), "paused");
    container.exec(["true"]).fails("paused");
    assert_eq!(container.io.stdout.text(), "ready\n");
    container.call("resume", &[]).ok();
    container.wait_for("got this");
    assert_eq!(container.status(), "running");
}

#[on(trusted, standard, runc)]
fn a_paused_container_can_be_killed_or_deleted_by_force(runtime: &Runtime) {
    for (verb, flags, rest) in [
        ("kill", &[][..], &["KILL"][..]),
        ("delete", &["--force"], &[]),
    ] {
        let container = runtime.start(&Bundle::idle());
        container.call("pause", &[]).ok();
        container.cmd(verb, flags).args(rest).run().ok();
        container.wait().exits(137);
    }
}

#[on(trusted)]
fn ps_and_exec_follow_a_workload_into_its_child_cgroups(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    move_to_child(&container, container.pid);
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    assert!(container.cgroup("pids").ends_with("child"));
    assert_eq!(host::cgroup_of(exec.pid, "pids"), container.cgroup("pids"));
    let mut expected = [container.pid, exec.pid];
    expected.sort();
    assert_eq!(pids(&container), expected);
    assert_contains(&container.call("ps", &[]).ok(), "sleep 3600");
}

#[on(trusted)]
fn exec_joins_a_named_child_cgroup_and_nothing_outside(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    move_to_child(
        &container,
        container.exec_detached(&[], &["sleep", "3600"]).pid,
    );
    let exec_in = |path| {
        container
            .cmd("exec", &["--cgroup", path])
            .args(["cat", "/proc/self/cgroup"])
            .run()
    };
    let child = if host::has_cgroup_v2() {
        "child"
    } else {
        "pids,memory:child"
    };
    assert_contains(&exec_in(child).ok(), "/child");
    exec_in("..").fails("bad sub cgroup path");
    exec_in("missing").fails("no such file");
    exec_in("nonsense:child").fails("unknown controller");
}

#[on(trusted)]
fn kill_all_reaches_processes_outside_a_pid_namespace(runtime: &Runtime) {
    let script = "sleep 3600 & sleep 3600 & echo ready; wait";
    let container = runtime.start(&Bundle::sh(script).without_namespace("pid"));
    container.wait_for("ready");
    let all = pids(&container);
    assert_eq!(all.len(), 3);
    container.cmd("kill", &["--all"]).arg("TERM").run().ok();
    wait_until("all have died", || !all.iter().copied().any(host::is_alive));
}

#[on(trusted)]
fn delete_ends_what_outlived_init_and_keeps_forking(runtime: &Runtime) {
    let script = "(while :; do sleep 3600 & sleep 0.01; done) 2>&- & echo ready; read line";
    let bundle = limited(Bundle::sh(script), json!({"pids": {"limit": 60}}));
    let container = runtime.start(&bundle.without_namespace("pid"));
    container.wait_for("ready");
    let straggler = container.exec_detached(&[], &["sleep", "3600"]);
    move_to_child(&container, straggler.pid);
    container.io.send("\n");
    container.wait().ok();
    container.call("delete", &[]).ok();
    straggler.wait().exits(137);
}
