//! A list in `explain`, `verify` and `doctor`.

use super::*;

#[on(standard)]
fn explain_shows_the_rules_and_which_one_decides(runtime: &Runtime) {
    runtime
        .tier_policy("egress = ['*.example.com', 'public:22']\negress_deny = ['bad.example.com']");
    let explain = |more: &[&str]| {
        runtime
            .cmd(["explain", "--bundle"])
            .arg(Bundle::idle().write("x"))
            .args(more)
            .run()
    };
    assert_contains(
        &explain(&[]).ok(),
        "only *.example.com, public:22; never bad.example.com",
    );
    for (destination, allowed, reason) in [
        ("API.example.com:443", true, "the rule *.example.com"),
        (
            "bad.example.com:22",
            false,
            "egress_deny has bad.example.com",
        ),
        ("[2001:db8::1]:22", true, "the rule public:22"),
        ("169.254.169.254:22", false, "169.254.169.254 is not public"),
        ("example.com:443", false, "no rule allows it"),
    ] {
        let found = &explain(&["--format", "json", "--connect", destination]).json()["connect"];
        assert!(
            found["allowed"] == allowed && found["reason"].as_str().unwrap().starts_with(reason),
            "{found}"
        );
    }
    explain(&["--connect", "example.com"]).fails("no port");
    let alone = runtime
        .cmd(["explain", "--connect", "bad.example.com:443"])
        .in_folder("/")
        .run()
        .ok();
    assert!(
        alone.starts_with("CONNECTION") && alone.contains("egress_deny has"),
        "{alone}"
    );
}

#[on(standard)]
fn a_mistyped_annotation_is_warned_of(runtime: &Runtime) {
    let output = runtime.run(&Bundle::sh("true").annotate("dev.stockade.egres", "example.com"));
    assert_contains(&output.stderr, "Did you mean dev.stockade.egress?");
}

#[on(standard)]
fn verify_finds_rules_that_were_changed(runtime: &Runtime) {
    runtime.tier_policy("egress = ['example.com']");
    for (change, finding) in [
        (
            "insert rule inet stockade leave accept",
            "have been changed",
        ),
        (
            "add table inet stockade { flags dormant; }",
            "have been changed",
        ),
        ("flush ruleset", "the network is open"),
    ] {
        let container = runtime.start(&Bundle::idle());
        container.call("verify", &[]).ok();
        Cmd::new("nsenter")
            .arg(format!("--net={}", container.namespace("net")))
            .args(["nft", change])
            .run()
            .ok();
        assert_contains(&container.call("verify", &[]).exits(1).stdout, finding);
    }
}

#[on(standard)]
fn doctor_sees_a_denial_in_each_profile_and_warns_of_what_is_open(runtime: &Runtime) {
    runtime.policy("[profiles.web]\ntier = 'standard'\negress = ['public']\n[tiers.untrusted]\negress = []\n[microvm]\nimage = '/absent'");
    let report = runtime.cmd(["doctor", "--format", "json"]).run().json();
    let trials = report["tiers"].as_array().unwrap();
    let denies = |it: &&Value| {
        it["probes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["layer"] == "egress" && it["result"] == "denied")
    };
    let denying = Vec::from_iter(
        trials
            .iter()
            .filter(denies)
            .map(|it| json!([it["backend"], it["profile"]])),
    );
    assert_eq!(
        json!(denying),
        json!([["native", null], ["runsc", null], ["native", "web"]]),
        "{report:#}"
    );
    let warning = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "egress")
        .unwrap();
    assert_contains(
        warning["detail"].as_str().unwrap(),
        "open in tier standard:",
    );
}

#[on(standard)]
fn doctor_fails_a_node_without_a_gateway_only_where_there_is_a_list(runtime: &Runtime) {
    runtime.install(&programs::stockade(), "/absent".as_ref());
    let absent = "[runsc]\npath = '/absent'\n[microvm]\nimage = '/absent'";
    assert_contains(
        &runtime.policy(absent).cmd(["doctor"]).run().ok(),
        "stockade-gateway does not exist",
    );
    runtime
        .tier_policy(&format!("egress = []\n{absent}"))
        .cmd(["doctor"])
        .run()
        .exits(1);
}
