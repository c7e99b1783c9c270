//! Limits bite, and one that can't be set stops the container.

use crate::support::{cgroups::*, *};

#[on(trusted, standard, runsc)]
fn a_fork_bomb_gets_eagain_at_the_bundles_limit(runtime: &Runtime) {
    let bomb = limited(Bundle::probe("fork 40"), json!({"pids": {"limit": 12}}));
    let report = runtime.run(&bomb).report();
    report.has(&[("error", "EAGAIN")]);
    assert!((8..12).contains(&report.number("forked")), "{report:?}");
}

#[on(trusted, standard, runsc)]
fn a_memory_hog_is_killed_at_the_bundles_limit(runtime: &Runtime) {
    let hog = Bundle::sh("probe hog 8 && exec probe hog 600");
    let output = runtime.run(&limited(hog, json!({"memory": memory(32)})));
    assert_eq!(output.exits(137).stdout, "held=8\n");
}

#[on(trusted, standard)]
fn a_busy_loop_is_throttled_at_its_cpu_quota(runtime: &Runtime) {
    let cpu = json!({"cpu": {"quota": 25_000, "period": 100_000}});
    let container = runtime.start(&limited(Bundle::idle(), cpu));
    assert_eq!(container.cpu_limit(), "25000 100000");
    let throttled = || container.stats()["cpu"]["throttling"]["throttledPeriods"].as_u64();
    let before = throttled();
    container.update(json!({"cpu": {"quota": 10_000}})).ok();
    container.exec_detached(&[], &["sh", "-c", "while :; do :; done"]);
    wait_until("the loop is throttled", || {
        throttled() > before.map(|it| it + 2)
    });
}

#[on(trusted, standard)]
fn a_limit_that_cannot_be_set_stops_the_workload_and_leaves_nothing(runtime: &Runtime) {
    for (resources, cause) in [
        (json!({"cpu": {"cpus": "4000"}}), "cpuset.cpus"),
        (
            json!({"hugepageLimits": [{"pageSize": "3MB", "limit": 1}]}),
            "hugetlb",
        ),
        (
            json!({"memory": {"limit": 64 * MIB, "swap": 32 * MIB}}),
            "below the memory limit",
        ),
        (json!({"unified": {"../pids.max": "1"}}), "unified"),
    ] {
        let output = runtime.run(&limited(Bundle::sh("echo ran"), resources));
        assert_eq!(output.fails(cause).stdout, "");
        runtime.assert_nothing_left();
    }
}

#[on(trusted)]
fn without_limits_the_same_bomb_and_hog_succeed(runtime: &Runtime) {
    let report = runtime
        .run(&Bundle::sh("probe fork 40 && probe hog 64"))
        .report();
    report.has(&[("forked", "40"), ("held", "64")]);
}

#[on(trusted)]
fn a_reservation_is_set_or_said_to_have_no_effect(runtime: &Runtime) {
    let container = runtime.create(&limited(
        Bundle::idle(),
        json!({"memory": {"reservation": 16 * MIB}}),
    ));
    let is_set = container.cgroup_value("memory.soft_limit_in_bytes", "memory.low")
        == (16 * MIB).to_string();
    let warning = "memory.reservation has no effect";
    if is_set {
        assert!(!container.io.stderr.text().contains(warning));
    } else {
        container.io.stderr.wait_for(warning);
    }
}

#[on(trusted)]
fn the_zeroes_that_docker_sends_are_no_limits(runtime: &Runtime) {
    let zeroes = json!({
        "memory": {"limit": 0, "swap": 0, "reservation": 0, "disableOOMKiller": false},
        "cpu": {"shares": 0, "quota": 0, "period": 0},
        "blockIO": {"weight": 0},
        "pids": {"limit": 0},
    });
    let report = runtime
        .run(&limited(Bundle::probe("fork 3"), zeroes))
        .report();
    report.has(&[("forked", "3")]);
}

#[on(trusted, runc)]
fn each_resource_reaches_its_file(runtime: &Runtime) {
    let resources = json!({
        "memory": {"limit": 64 * MIB, "swap": 96 * MIB},
        "cpu": {"shares": 512, "quota": 900_000, "period": 500_000, "burst": 1000, "cpus": "0", "mems": "0"},
    });
    let container = runtime.create(&limited(Bundle::idle(), resources));
    for (v1, v2) in [
        (
            ("memory.memsw.limit_in_bytes", 96 * MIB),
            ("memory.swap.max", 32 * MIB),
        ),
        (("cpu.shares", 512), ("cpu.weight", 59)),
        (("cpu.cfs_burst_us", 1000), ("cpu.max.burst", 1000)),
        (("cpuset.cpus", 0), ("cpuset.cpus", 0)),
    ] {
        let (file, expected) = if host::has_cgroup_v2() { v2 } else { v1 };
        assert_eq!(
            container.cgroup_value(file, file),
            expected.to_string(),
            "{file}"
        );
    }
    assert_eq!(container.memory_limit(), 64 * MIB);
    assert_eq!(container.cpu_limit(), "900000 500000");
}
