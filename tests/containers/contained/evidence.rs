//! The evidence shows the host's ids, and proves them.

use std::fs;

use super::*;

fn host_ids(container: &Container) -> Value {
    let found: Value = container
        .call("verify", &["--format", "json"])
        .stdout
        .parse()
        .unwrap();
    found["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "host ids")
        .unwrap()
        .clone()
}

#[on(standard, runsc, microvm)]
fn verify_compares_the_lease_with_the_processes(runtime: &Runtime) {
    let container = runtime.tier_policy(CONTAIN).start(&Bundle::idle());
    let first = lease(runtime, &container.id);
    let check = host_ids(&container);
    assert_eq!(
        (&check["result"], &check["recorded"]),
        (
            &json!("verified"),
            &json!(format!("{first} to {}", first + 65535))
        )
    );

    let state = runtime.root().join(&container.id).join("state.json");
    let recorded = host::read(&state);
    fs::write(
        &state,
        recorded.replace(&format!("\"first\":{first}"), "\"first\":70000"),
    )
    .unwrap();
    assert_contains(
        host_ids(&container)["found"].as_str().unwrap(),
        &format!("has the host's id {first}"),
    );
    fs::write(&state, recorded).unwrap();
}

#[on(standard, runsc)]
fn explain_and_doctor_show_a_contained_root(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let explained = runtime
        .tier_policy(CONTAIN)
        .cmd(["explain", "--bundle"])
        .arg(bundle.write("a"))
        .run()
        .ok();
    assert_contains(&explained, "65536 of its own, leased at create");
    assert!(!explained.contains("RELAXED"), "{explained}");

    let found = runtime.cmd(["doctor", "--format", "json"]).run().json();
    assert_contains(&found["checks"].to_string(), "leases are free");
    let attempt = |tier: &str| {
        let trial = found["tiers"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["tier"] == tier)
            .unwrap();
        trial["probes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["layer"] == "host_ids")
            .unwrap()["result"]
            .clone()
    };
    assert_eq!(
        [attempt("trusted"), attempt(runtime.target.tier())],
        ["allowed", "denied"]
    );
}
