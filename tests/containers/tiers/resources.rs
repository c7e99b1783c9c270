//! The tiers' caps and defaults for processes, memory and CPU.

use super::{Batch, control};
use crate::support::*;

const GIB: u64 = 1 << 30;

fn process_cap(runtime: &Runtime) -> u64 {
    if runtime.target.has_guest() { 256 } else { 512 }
}

/// Asserts that a fork bomb was stopped with EAGAIN within a few processes of `cap`.
#[track_caller]
fn assert_capped(output: &Output, cap: u64) {
    let report = output.report();
    report.has(&[("error", "EAGAIN")]);
    assert!(
        (cap - 4..cap).contains(&report.number("forked")),
        "{report:?}"
    );
}

/// The limit on the host, which for a guest includes its backend's overhead. A microVM's own
/// cgroup has the exact one.
#[track_caller]
fn assert_memory_limit<'a>(runtime: &'a Runtime, bundle: &Bundle, bytes: u64) -> Container<'a> {
    let container = runtime.start(bundle);
    let limit = container.memory_limit();
    let overhead = if runtime.target.has_guest() {
        GIB / 2
    } else {
        0
    };
    assert!(
        (bytes..=bytes + overhead).contains(&limit),
        "{limit} for {bytes}"
    );
    if runtime.target == Target::Microvm {
        assert_eq!(container.stats()["memory"]["usage"]["limit"], bytes);
    }
    container
}

#[on(standard, runsc, microvm)]
fn a_fork_bomb_gets_eagain_at_the_cap_and_the_sandbox_lives(runtime: &Runtime) {
    control(&Bundle::probe("fork 600"))
        .report()
        .has(&[("forked", "600")]);
    assert_capped(
        &runtime.run(&Bundle::probe("fork 600")),
        process_cap(runtime),
    );
    let container = runtime.tier_policy("pids_max = 20").start(&Bundle::idle());
    assert_capped(&container.exec(["probe", "fork", "600"]), 20);
    assert_eq!(container.sh("echo alive").ok(), "alive");
}

#[on(standard, runsc, microvm)]
fn a_bundle_can_lower_the_process_cap_but_not_raise_or_unset_it(runtime: &Runtime) {
    let batch = Batch::on(runtime.tier_policy("pids_max = 16"));
    for (field, value, cap) in [
        ("pids/limit", json!(8), 8),
        ("pids/limit", json!(90), 16),
        ("pids/limit", json!(0), 16),
        ("pids/limit", json!(-1), 16),
        ("pids", json!({}), 16),
        ("unified", json!({"pids.max": "max"}), 16),
    ] {
        let rlimit = json!({"type": "RLIMIT_NPROC", "soft": 9000, "hard": 9000});
        let bundle = Bundle::probe("fork 100").push("/process/rlimits", rlimit);
        assert_capped(
            &batch.run(&bundle.set(&format!("/linux/resources/{field}"), value)),
            cap,
        );
    }
}

#[on(standard, runsc, microvm)]
fn memory_has_a_default_limit_and_no_swap(runtime: &Runtime) {
    let trusted = Runtime::new(Target::Trusted);
    let unlimited = trusted
        .start(&Bundle::idle())
        .cgroup_value("memory.limit_in_bytes", "memory.max");
    assert!(unlimited == "max" || unlimited.len() > 18, "{unlimited}");

    let default = if runtime.target.has_guest() {
        GIB
    } else {
        2 * GIB
    };
    for memory in [
        json!({}),
        json!({"limit": 0}),
        json!({"limit": -1, "swap": -1}),
    ] {
        let container = assert_memory_limit(
            runtime,
            &Bundle::idle().set("/linux/resources/memory", memory),
            default,
        );
        let swap = container.cgroup_value("memory.memsw.limit_in_bytes", "memory.swap.max");
        let no_swap = if host::has_cgroup_v2() {
            0
        } else {
            container.memory_limit()
        };
        assert_eq!(swap, no_swap.to_string());
    }
}

#[on(standard, runsc, microvm)]
fn a_bundle_may_ask_for_more_memory_up_to_the_policys_ceiling(runtime: &Runtime) {
    let bundle = Bundle::idle().set("/linux/resources/memory/limit", 4 * GIB);
    assert_memory_limit(runtime, &bundle, 4 * GIB);
    assert_memory_limit(runtime.tier_policy("memory_max = '3GiB'"), &bundle, 3 * GIB);
}

#[on(standard, runsc, microvm)]
fn a_memory_hog_is_killed(runtime: &Runtime) {
    runtime.tier_policy("memory_default = '64MiB'");
    assert_eq!(control(&Bundle::probe("hog 400")).ok(), "held=400");
    assert_eq!(runtime.run(&Bundle::probe("hog 32")).ok(), "held=32");
    assert_eq!(runtime.run(&Bundle::probe("hog 400")).exits(137).stdout, "");
}

#[on(standard, runsc, microvm)]
fn the_home_folder_counts_against_the_memory_limit(runtime: &Runtime) {
    runtime.tier_policy("memory_default = '64MiB'");
    let fill = |mib| Bundle::sh(&format!("dd if=/dev/zero of=$HOME/file bs=1M count={mib}"));
    runtime.run(&fill(16)).ok();
    assert_ne!(runtime.run(&fill(400)).code, 0);
}

#[on(standard, runsc, microvm)]
fn only_untrusted_limits_cpu_unless_the_policy_or_the_bundle_does(runtime: &Runtime) {
    let quota = |bundle: &Bundle| {
        let value = runtime
            .start(bundle)
            .cgroup_value("cpu.cfs_quota_us", "cpu.max");
        value.split(' ').next().unwrap().replace("max", "-1")
    };
    // A microVM's devices and kernel get a quarter of a CPU on top.
    let on_host = |quota: u32| {
        (quota
            + if runtime.target == Target::Microvm {
                25_000
            } else {
                0
            })
        .to_string()
    };
    assert_eq!(
        quota(&Bundle::idle()),
        if runtime.target.has_guest() {
            on_host(200_000)
        } else {
            "-1".into()
        }
    );
    runtime.tier_policy("cpu_default = 1.5");
    assert_eq!(
        quota(&Bundle::idle().set("/linux/resources/cpu/quota", -1)),
        on_host(150_000)
    );
    let own = json!({"quota": 300_000, "period": 100_000});
    assert_eq!(
        quota(&Bundle::idle().set("/linux/resources/cpu", own)),
        on_host(300_000)
    );
}
