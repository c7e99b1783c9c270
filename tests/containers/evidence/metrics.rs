use super::{HOSTILE_NAME, assert_harmless, in_pod};
use crate::support::*;

/// The figures of the runtime's class, by name, once `promtool` has accepted the text.
fn metrics(runtime: &Runtime, profile: &str) -> String {
    let text = runtime.cmd(["metrics"]).run().ok();
    assert_harmless(&text);
    Cmd::new(programs::tool("bin/promtool"))
        .args(["check", "metrics"])
        .input(format!("{text}\n"))
        .run()
        .ok();
    let class = format!(
        "{{tier={:?},backend={:?},profile={profile:?}}} ",
        runtime.target.tier(),
        runtime.target.backend()
    );
    let own = text
        .lines()
        .filter_map(|line| line.strip_prefix("stockade_")?.split_once(&class));
    Vec::from_iter(own.map(|(name, value)| format!("{name}={value}"))).join(" ")
}

#[on(standard, runsc)]
fn each_event_is_counted_in_its_class_until_the_log_is_rotated(runtime: &Runtime) {
    const NONE: &str = "containers=0 drifted_containers=0 refusals_total=0 oom_kills_total=0 reclaims_total=0 egress_denied_total=0";
    let (internet, tier) = (Internet::new(), runtime.target.tier());
    internet.policy(runtime, &format!("[profiles.job]\ntier = {tier:?}"));
    assert_eq!(metrics(runtime, "job"), NONE);

    let job = || runtime.cmd(["--profile", "job"]);
    let containers = [(); 2].map(|()| {
        runtime.launch(
            job().args(["run", "-d"]),
            &in_pod(Bundle::idle(), HOSTILE_NAME),
        )
    });
    std::fs::write(
        host::cgroup_of(containers[0].pid, "pids").join("pids.max"),
        "max",
    )
    .unwrap();
    for _ in 0..3 {
        runtime
            .with_bundle(job().arg("run"), &Bundle::idle().without_namespace("pid"))
            .run()
            .refused(tier, "pid");
    }
    let hog = Bundle::probe("hog 600").set(
        "/linux/resources/memory",
        json!({"limit": 64 << 20, "swap": 64 << 20}),
    );
    runtime.with_bundle(job().arg("run"), &hog).run().exits(137);
    job()
        .args(["do", "--timeout", "1s", "--", "sleep", "60"])
        .run()
        .exits(124);
    let script = "for port in 1 2 3 4; do (read line </dev/tcp/203.0.113.20/$port); done; true";
    internet
        .sandbox(job(), "--allow 203.0.113.10")
        .args(["bash", "-c", script])
        .run()
        .ok();

    let counts = "containers=2 drifted_containers=1 refusals_total=3 oom_kills_total=1 reclaims_total=1 egress_denied_total=4";
    assert_eq!(metrics(runtime, "job"), counts);
    drop(containers);
    std::fs::rename(runtime.path("audit.jsonl"), runtime.path("audit.jsonl.1")).unwrap();
    assert_eq!(metrics(runtime, "job"), NONE);
}

#[on(standard)]
fn canaries_do_not_count_and_a_broken_policy_stops_no_metric(runtime: &Runtime) {
    runtime.policy("[runsc]\npath = '/absent'");
    runtime.cmd(["doctor"]).run().ok();
    runtime.policy("colour = 1");
    runtime.run(&Bundle::idle()).fails("colour");
    let text = runtime.cmd(["metrics"]).run().ok();
    let counted = text
        .lines()
        .filter(|it| it.contains("_total{") && !it.ends_with(" 0"));
    assert_eq!(
        Vec::from_iter(counted),
        [r#"stockade_refusals_total{tier="",backend="",profile=""} 1"#]
    );
    assert_contains(&text, "\nstockade_policy_valid 0");
}
