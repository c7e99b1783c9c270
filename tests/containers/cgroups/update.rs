//! `update` changes what it names, and nothing else.

use crate::support::{cgroups::*, *};

fn bundle() -> Bundle {
    let cpu = json!({"quota": 90_000, "period": 100_000});
    limited(
        Bundle::idle(),
        json!({"pids": {"limit": 40}, "memory": memory(64), "cpu": cpu}),
    )
}

#[on(trusted, standard)]
fn an_update_of_one_value_keeps_the_others_and_bites(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    // Docker sends zero for what it leaves unchanged.
    let zeroes = json!({"quota": 0, "period": 0, "shares": 0});
    container
        .update(json!({"pids": {"limit": 6}, "memory": memory(0), "cpu": zeroes}))
        .ok();
    assert_eq!(container.memory_limit(), 64 * MIB);
    assert_eq!(container.cpu_limit(), "90000 100000");
    let report = container.exec(["probe", "fork", "20"]).report();
    report.has(&[("forked", "4"), ("error", "EAGAIN")]);
}

#[on(trusted, standard)]
fn memory_and_swap_can_be_raised_and_lowered_together(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    for mebibytes in [128, 24] {
        container.update(json!({"memory": memory(mebibytes)})).ok();
        assert_eq!(container.memory_limit(), mebibytes * MIB);
    }
    container.exec(["probe", "hog", "48"]).exits(137);
}

#[on(trusted, runc)]
fn a_quota_and_a_period_can_each_be_changed_alone(runtime: &Runtime) {
    let container = runtime.create(&bundle());
    container.call("update", &["--cpu-period", "200000"]).ok();
    assert_eq!(container.cpu_limit(), "90000 200000");
    container.call("update", &["--cpu-quota", "300000"]).ok();
    assert_eq!(container.cpu_limit(), "300000 200000");
}

#[on(trusted, runc)]
fn the_flags_take_sizes_and_minus_one_lifts_a_limit(runtime: &Runtime) {
    let container = runtime.create(&bundle());
    container
        .call("update", &["--memory", "48M", "--pids-limit", "-1"])
        .ok();
    assert_eq!(container.memory_limit(), 48 * MIB);
    assert_eq!(container.pids_limit(), "max");
}

#[on(standard)]
fn an_update_that_fails_half_way_is_undone_and_recorded(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    let files = [
        ("cpu.shares", "cpu.weight"),
        ("memory.oom_control", "memory.oom.group"),
    ];
    let others = || files.map(|(v1, v2)| container.cgroup_value(v1, v2));
    let unset = others();
    let cpu = json!({"shares": 77, "quota": 1});
    let changes = json!({"pids": {"limit": 7}, "memory": {"disableOOMKiller": true}, "cpu": cpu});
    container
        .update(changes)
        .refused("standard", "invalid argument");
    assert_eq!((&*container.pids_limit(), others()), ("40", unset));
    assert_eq!(runtime.audit().last().unwrap()["event"], "refusal");
}

#[on(standard)]
fn an_update_cannot_lift_the_tiers_cap(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    for limit in [-1, 100_000] {
        container.update(json!({"pids": {"limit": limit}}));
        assert!(container.pids_limit().parse::<u32>().unwrap() <= 512);
    }
    container.update(json!({"unified": {"pids.max": "max"}, "memory": {"limit": -1}}));
    assert!(container.pids_limit().parse::<u32>().unwrap() <= 512);
    assert!(container.memory_limit() <= 2048 * MIB);
}

#[on(trusted)]
fn a_value_that_the_kernel_refuses_is_an_error_and_is_not_kept(runtime: &Runtime) {
    let container = runtime.start(&bundle());
    container
        .update(json!({"cpu": {"quota": 1}}))
        .fails("invalid argument");
    container.update(json!({"cpu": {"period": 200_000}})).ok();
    assert_eq!(container.cpu_limit(), "90000 200000");
}
