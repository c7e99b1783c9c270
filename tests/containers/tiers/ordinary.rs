//! An ordinary program finds an ordinary Linux, and what it can't have is named.

use super::Batch;
use crate::support::cgroups::{limited, memory};
use crate::support::*;

#[on(standard, runsc, microvm)]
fn the_user_that_root_becomes_listens_where_root_could(runtime: &Runtime) {
    let bundle = Bundle::sh("httpd -p 80 -h /");
    runtime.run(&bundle).ok();
    if runtime.target == Target::Standard {
        let sysctl = json!({"net/ipv4/ip_unprivileged_port_start": "1024"});
        runtime
            .run(&bundle.clone().set("/linux/sysctl", sysctl))
            .fails("Permission denied");
        runtime
            .run(&bundle.user(1000, 1000))
            .fails("Permission denied");
    }
}

#[on(standard, runsc, microvm)]
fn a_profile_that_logs_and_a_safe_sysctl_do_not_stop_a_start(runtime: &Runtime) {
    let denied = json!([{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]);
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": ["SECCOMP_FILTER_FLAG_LOG"], "syscalls": denied});
    let bundle = Bundle::sh("uname; mkdir $HOME/new").set("/linux/seccomp", profile);
    let bundle = bundle.push(
        "/linux/seccomp/syscalls",
        json!({"names": ["uname"], "action": "SCMP_ACT_LOG"}),
    );
    let output = runtime.run(&bundle.set("/linux/sysctl", json!({"kernel.shm_rmid_forced": "1"})));
    assert_eq!(output.fails("not permitted").stdout, "Linux\n");
    let is_gvisor = runtime.target == Target::Runsc;
    assert_eq!(output.stderr.contains("shm_rmid_forced"), is_gvisor);
    assert_eq!(
        runtime.audit()[0]["changes"]
            .to_string()
            .contains("logging removed"),
        is_gvisor
    );
}

#[on(standard, runsc, microvm)]
fn an_exec_past_the_process_cap_fails_and_says_why(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().set("/linux/resources/pids/limit", 5));
    // Natively, starting a process takes one more for a moment.
    let room = if runtime.target == Target::Runsc {
        4
    } else {
        3
    };
    let execs = Vec::from_iter((0..room).map(|_| container.exec_detached(&[], &["sleep", "3600"])));
    container
        .exec(["true"])
        .exits(255)
        .fails("as its cap allows");
    host::kill(execs[0].pid, host::Signal::SIGKILL);
    wait_until("there is room again", || container.exec(["true"]).code == 0);
}

#[on(standard, runsc, microvm)]
fn what_the_kernel_rejects_is_named(runtime: &Runtime) {
    let batch = Batch::on(runtime);
    batch
        .run(&Bundle::new(["true"]).mount("tmpfs", "/data", &["siez=1m"]))
        .fails("siez=1m");
    let huge = Bundle::new(["true"]).push("/process/env", format!("A={}", "a".repeat(3 << 20)));
    batch.run(&huge).fails("the environment 31457");
}

#[on(trusted, standard, runsc, microvm)]
fn a_process_limit_of_zero_is_one_from_version_1_3_on(runtime: &Runtime) {
    let bundle = Bundle::probe("fork 3").set("/linux/resources/pids/limit", 0);
    runtime.run(&bundle).report().has(&[("forked", "3")]);
    runtime
        .run(&bundle.set("/ociVersion", "1.3.0"))
        .report()
        .has(&[("forked", "0")]);
}

#[on(standard)]
fn only_a_pod_that_leaves_its_low_ports_alone_has_them_opened(runtime: &Runtime) {
    let lowest = |pod: Bundle, is_member: bool| {
        let pod = runtime.start(&pod.user(1000, 1000));
        let bundle = Bundle::new(["cat", "/proc/sys/net/ipv4/ip_unprivileged_port_start"]);
        let bundle = bundle.annotate(
            "io.kubernetes.cri.sandbox-id",
            if is_member { &pod.id } else { "" },
        );
        runtime
            .run(&bundle.join("network", pod.namespace("net")))
            .ok()
    };
    let guarded = Bundle::idle().set(
        "/linux/sysctl",
        json!({"net.ipv4.ip_unprivileged_port_start": "500"}),
    );
    assert_eq!(
        [
            lowest(Bundle::idle(), true),
            lowest(Bundle::idle(), false),
            lowest(guarded, true)
        ],
        ["0", "1024", "500"]
    );
}

#[on(standard)]
fn a_bundle_without_a_mount_of_the_queues_can_use_them(runtime: &Runtime) {
    let bundle =
        Bundle::sh("touch /dev/mqueue/queue; cat /dev/mqueue/queue").without_mount("/dev/mqueue");
    assert_contains(&runtime.run(&bundle).ok(), "QSIZE");
}

#[on(runsc)]
fn gvisor_shows_the_limits_as_the_size_of_the_machine(runtime: &Runtime) {
    let limits = json!({"memory": memory(256), "cpu": {"quota": 90_000}});
    let container = runtime.start(&limited(
        Bundle::idle().mount("tmpfs", "/data", &["mode=777"]),
        limits,
    ));
    let seen = container.sh(
        "nproc; free -m | awk '/Mem:/ { print $2 }'; dd if=/dev/zero of=/data/most bs=1M count=150",
    );
    assert_eq!(seen.ok(), "1\n256");
}

#[on(runsc)]
fn gvisor_takes_hundreds_of_binds(runtime: &Runtime) {
    let mut bundle = Bundle::sh("cat /m/*/file | wc -l");
    for name in (0..300).map(|number| format!("m/{number}")) {
        bundle = bundle.volume(&name, &[]);
        host::write(bundle.path(&name).join("file"), "line\n", 0o644);
    }
    assert_eq!(runtime.run(&bundle).ok(), "300");
}
