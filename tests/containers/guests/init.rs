//! A guest's init has every right in its guest. A workload gets none of them, even as a root that it has kept.

use super::count;
use super::pods::{member, sandbox};
use crate::support::*;

fn as_root(bundle: Bundle) -> Bundle {
    bundle
        .user(0, 0)
        .grant(&["CAP_KILL", "CAP_SYS_PTRACE", "CAP_DAC_OVERRIDE"])
}

fn keep_root(runtime: &Runtime) {
    runtime.tier_policy(
        "root_user = 'keep'\nkeep_capabilities = ['kill', 'sys_ptrace', 'dac_override']",
    );
}

#[on(runsc, microvm)]
fn a_workload_can_neither_see_nor_signal_the_init(runtime: &Runtime) {
    keep_root(runtime);
    let pod = runtime.start(&sandbox());
    let app = runtime.start(&member(&pod, as_root(Bundle::idle())));
    let victim = app.exec_detached(&[], &["tail", "-f", "/dev/null"]);
    let names = app.sh("exec cat /proc/[0-9]*/comm").ok();
    assert_eq!(names, "sleep\ntail\ncat");
    app.sh("kill -KILL -1; for pid in $(seq 2 300); do [ $pid = $$ ] || kill -KILL $pid; done 2>/dev/null; true").ok();
    victim.wait().exits(137);
    assert_eq!((count(&app, "sleep"), count(&pod, "sleep")), (1, 1));
    runtime.run(&member(&pod, Bundle::new(["true"]))).ok();
}

#[on(runsc, microvm)]
fn a_workload_has_no_descriptor_or_socket_that_leads_to_the_init(runtime: &Runtime) {
    keep_root(runtime);
    let container = runtime.start(&as_root(Bundle::idle()));
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    let held = container
        .sh("for pid in $(pidof sleep); do echo $(ls /proc/$pid/fd); done")
        .ok();
    assert_eq!(held, "0 1 2\n0 1 2");
    // In a microVM, Landlock keeps one process from looking at another's.
    let pids = match runtime.target {
        Target::Runsc => "$(pidof sleep)",
        _ => "$$",
    };
    let kinds = format!("for pid in {pids}; do stat -Lc %F /proc/$pid/fd/[012]; done | sort -u");
    assert_eq!(container.sh(&kinds).ok(), "fifo");
    // A name that begins with @ can be reached from any mount namespace.
    container.sh("grep @ /proc/net/unix").exits(1);
    container
        .sh("find / /dev -xdev -type s -o -name 'vport*' | grep .")
        .exits(1);
    drop(exec);
}

#[on(runsc, microvm)]
fn no_path_leads_to_the_export_or_to_another_containers_root(runtime: &Runtime) {
    keep_root(runtime);
    let pod = runtime.start(&sandbox());
    let others = member(
        &pod,
        Bundle::idle()
            .file("/canary", "sings", 0o644)
            .volume("data", &[]),
    );
    host::write(others.path("data/canary"), "sings", 0o644);
    let other = runtime.start(&others);
    let search = "for top in / /.. /proc/*/root /proc/*/root/.. /proc/*/cwd /proc/*/cwd/../.. /proc/*/fd/*; do
        cat $top/canary $top/data/canary $top/volumes/*/canary $top/shared/volumes/*/canary
    done 2>/dev/null </dev/null; true";
    assert_contains(&other.sh(search).ok(), "sings");
    assert_eq!(
        runtime.run(&member(&pod, as_root(Bundle::sh(search)))).ok(),
        ""
    );
}

#[on(runsc, microvm)]
fn a_process_that_is_being_confined_gives_its_neighbours_nothing(runtime: &Runtime) {
    runtime.tier_policy("root_user = 'keep'");
    let pod = runtime.start(&sandbox().user(0, 0));
    let spy = "echo ready; while :; do for top in /proc/*/root /proc/*/cwd /proc/*/fd/*; do
        [ -d $top/shared/volumes ] && echo found $top; done; done 2>/dev/null";
    let in_pod = |bundle: Bundle| member(&pod, bundle.user(0, 0)).join("pid", pod.namespace("pid"));
    let spy = runtime.start(&in_pod(Bundle::sh(spy)));
    spy.wait_for("ready");
    for _ in 0..5 {
        runtime.run(&in_pod(Bundle::new(["true"]))).ok();
        pod.exec(["true"]).ok();
    }
    assert_eq!(spy.io.stdout.text(), "ready\n");
}

#[on(runsc, microvm)]
fn nothing_outlives_its_container(runtime: &Runtime) {
    let pod = runtime.start(&sandbox());
    let script = "setsid sh -c '(trap \"\" TERM HUP; exec tail -f /dev/null) &' </dev/null >/dev/null 2>&1; read line";
    let mut app =
        runtime.start(&member(&pod, Bundle::sh(script)).join("pid", pod.namespace("pid")));
    wait_until("the pod sees the daemon", || count(&pod, "tail") == 1);
    app.init.io.close_stdin();
    app.wait();
    assert_eq!(count(&pod, "tail"), 0);
}
