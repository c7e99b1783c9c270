//! The evidence names the limits that really bind, and warns where a caller would expect others.

use super::*;
use crate::support::cgroups::{MIB, limited, memory};

fn explain(runtime: &Runtime, bundle: &Bundle) -> Value {
    findings(
        runtime
            .cmd(["explain", "--bundle"])
            .arg(bundle.write("explained")),
        0,
    )
}

#[on(standard, runsc, microvm)]
fn each_limit_that_is_verified_bites(runtime: &Runtime) {
    let limits = json!({"memory": memory(96), "pids": {"limit": 20}, "cpu": {"quota": 70_000}});
    let container = runtime.start(&limited(Bundle::idle(), limits));
    let checks = &findings(container.cmd("verify", &[]), 0)["checks"];
    for name in ["pids.max", "memory.max", "cpu.max"] {
        assert_eq!(item(checks, "name", name)["result"], "verified");
    }
    assert!(
        container
            .exec(["probe", "fork", "99"])
            .report()
            .number("forked")
            < 20
    );
    let spinner = container.exec_detached(&[], &["sh", "-c", "while :; do :; done"]);
    // Less than the busiest machine would give it.
    container.call("update", &["--cpu-quota", "10000"]).ok();
    let throttled = || {
        container.stats()["cpu"]["throttling"]["throttledPeriods"]
            .as_u64()
            .unwrap_or(0)
    };
    let before = throttled();
    wait_until("it is throttled", || throttled() > before + 5);
    container.call("update", &["--cpu-quota", "70000"]).ok();
    host::kill(spinner.pid, host::Signal::SIGKILL);
    container.exec(["probe", "hog", "16"]).ok();
    container.exec(["probe", "hog", "400"]).exits(137);
}

#[on(standard, runsc, microvm)]
fn an_update_that_cannot_be_stored_changes_nothing(runtime: &Runtime) {
    std::fs::create_dir(runtime.root()).unwrap();
    let _small = host::Mount::new(&["-t", "tmpfs", "-o", "size=1m", "tmpfs"], runtime.root());
    let container = runtime.start(&limited(Bundle::idle(), json!({"cpu": {"quota": 70_000}})));
    let (before, filler) = (container.cpu_limit(), runtime.root().join("filler"));
    std::fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
    container
        .call("update", &["--cpu-quota", "90000"])
        .fails("no space left");
    assert_eq!(
        (container.cpu_limit(), logged(runtime, "update").len()),
        (before.clone(), 0)
    );
    std::fs::remove_file(filler).unwrap();
    container.call("update", &["--cpu-quota", "90000"]).ok();
    assert_ne!(container.cpu_limit(), before);
}

#[on(standard, runsc, microvm)]
fn a_limit_that_is_lowered_is_warned_of_and_recorded(runtime: &Runtime) {
    runtime.tier_policy("pids_max = 100\nmemory_max = '256m'");
    let output = runtime
        .cmd(["do", "--pids", "9999", "--memory", "1g", "true"])
        .run();
    assert_contains(&output.exits(0).stderr, "pids is lowered from 9999 to 100");
    assert_contains(&output.stderr, "memory is lowered from 1 GiB to 256 MiB");
    assert_mentions(&logged(runtime, "create")[0]["warnings"][0], "9999");
    assert_eq!(
        runtime
            .cmd(["do", "--pids", "100", "true"])
            .run()
            .exits(0)
            .stderr,
        ""
    );
}

#[on(runsc)]
fn a_member_of_a_guest_is_shown_with_the_limit_that_binds_it(runtime: &Runtime) {
    let pod = runtime.start(&limited(Bundle::idle(), json!({"memory": memory(256)})));
    let bundle = limited(Bundle::idle(), json!({"memory": memory(150)}))
        .join("network", pod.namespace("net"));
    let layers = &explain(runtime, &bundle)["layers"];
    assert_eq!(
        (&layers["memory"], &layers["shares_limits"]),
        (&json!(256 * MIB), &json!(true))
    );
    let member = runtime.start(&bundle);
    assert_eq!(layers["watched_memory"], 150 * MIB);
    assert_eq!(logged(runtime, "create")[1]["layers"], *layers);

    pod.update(json!({"memory": memory(200)})).ok();
    member.exec(["probe", "hog", "100"]).ok();
    assert_eq!(logged(runtime, "exec")[0]["layers"]["memory"], 200 * MIB);
    let checks = &findings(member.cmd("verify", &[]), 0)["checks"];
    assert_mentions(
        &item(checks, "name", "memory.max")["recorded"],
        "248 MiB, shared",
    );
    assert_mentions(
        &item(checks, "name", "memory")["recorded"],
        "watched, not enforced, at 150 MiB",
    );
    let usage = &member.stats()["memory"]["usage"];
    assert!(
        usage["limit"] == 248 * MIB && usage["max"].as_u64().is_none_or(|most| most > 100 * MIB),
        "{usage}"
    );
    assert_contains(
        &member
            .update(json!({"cpu": {"quota": 50_000}}))
            .exits(0)
            .stderr,
        "is not enforced",
    );
    pod.update(json!({"memory": memory(190)})).ok();
    member.exec(["probe", "hog", "400"]).exits(137);
    drop(member);
    assert_eq!(logged(runtime, "delete")[0]["layers"]["memory"], 190 * MIB);
}

#[on(runsc)]
fn a_process_cap_that_the_workload_could_pass_is_not_claimed(runtime: &Runtime) {
    let bundle = Bundle::idle().grant(&["CAP_SYS_RESOURCE"]);
    assert_eq!(explain(runtime, &bundle)["layers"]["pids"], 256);
    runtime.tier_policy("root_user = 'keep'\nkeep_capabilities = ['sys_resource']");
    let report = explain(runtime, &bundle);
    assert_eq!(report["layers"]["pids"], Value::Null);
    assert_mentions(
        &item(&report["not_applied"], "layer", "pids")["reason"],
        "CAP_SYS_RESOURCE",
    );
}

#[on(runsc, microvm)]
fn a_second_writer_of_a_guests_volume_is_refused_and_in_its_pod_is_warned_unless_locks_hold(
    runtime: &Runtime,
) {
    let first = Bundle::idle().volume("data", &[]);
    let beneath = first.path("data/beneath");
    std::fs::create_dir(&beneath).unwrap();
    let second = |options| Bundle::new(["true"]).bind(&beneath, "/data", options);
    let warnings = |bundle: Bundle| explain(runtime, &bundle)["warnings"].take();
    let container = runtime.start(&first);
    assert_eq!(warnings(second(&["ro"])), json!([]));
    let foreseen = findings(
        runtime
            .cmd(["explain", "--bundle"])
            .arg(second(&[]).write("second")),
        1,
    );
    assert_contains(&foreseen["refusal"].to_string(), &container.id);
    let in_pod = |bundle: Bundle| bundle.join("network", container.namespace("net"));
    assert_contains(
        &runtime.run(&in_pod(second(&[]))).exits(0).stderr,
        "shares no file lock",
    );
    assert_mentions(&logged(runtime, "create")[1]["warnings"][0], "data/beneath");
    let alike = Bundle::new(["true"]).bind(first.path("data"), "/elsewhere", &[]);
    assert_eq!(runtime.run(&in_pod(alike)).exits(0).stderr, "");
    let native = runtime
        .with_bundle(runtime.called("stockade-standard").arg("run"), &second(&[]))
        .run();
    native.refused("standard", "keeps file locks to itself");
    container.kill("KILL").ok();
    container.wait();
    assert_eq!(warnings(second(&[])), json!([]));
}
