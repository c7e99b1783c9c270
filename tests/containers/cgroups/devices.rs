//! Device rules mean the same on v1's list and in v2's filter, and the same as under runc.

use crate::support::{cgroups::*, *};

const TRIES: &str = "try read:/c1 write:/c1 read:/c2 write:/c2 read:/b1 write:/dev/null";

/// Which of the first five tries the cgroup lets through: `+` or `-` for each.
fn verdicts(runtime: &Runtime, rules: &[Value]) -> String {
    let bundle = with_device_nodes(Bundle::probe(TRIES));
    let push = |bundle: Bundle, rule: &Value| bundle.push("/linux/resources/devices", rule.clone());
    let report = runtime.run(&rules.iter().fold(bundle, push)).report();
    report.has(&[("write:/dev/null", "ok")]);
    let verdict = |attempt| match &report[attempt] {
        "ENXIO" => '+',
        "EPERM" => '-',
        other => panic!("{attempt} gave {other}"),
    };
    TRIES.split(' ').skip(1).take(5).map(verdict).collect()
}

fn rule(allow: bool, kind: &str, minor: Option<u32>, access: &str) -> Value {
    json!({"allow": allow, "type": kind, "major": UNUSED_MAJOR, "minor": minor, "access": access})
}

#[on(trusted, runc)]
fn a_grant_covers_only_its_type_numbers_and_access(runtime: &Runtime) {
    assert_eq!(verdicts(runtime, &[rule(true, "c", Some(1), "r")]), "+----");
    let wide = [rule(true, "c", None, "w"), rule(true, "b", Some(1), "rw")];
    assert_eq!(verdicts(runtime, &wide), "-+-++");
}

#[on(trusted)]
fn a_later_rule_overrides_an_earlier_one(runtime: &Runtime) {
    let all = json!({"allow": true, "access": "rwm"});
    assert_eq!(verdicts(runtime, std::slice::from_ref(&all)), "+++++");
    assert_eq!(
        verdicts(runtime, &[all, rule(false, "c", Some(2), "w")]),
        "+++-+"
    );
    let withdrawn = [
        rule(true, "c", Some(1), "rw"),
        rule(false, "c", Some(1), "r"),
    ];
    assert_eq!(verdicts(runtime, &withdrawn), "-+---");
}

/// A Kubernetes resize carries a rule that denies all.
#[on(trusted)]
fn an_update_never_changes_the_device_rules(runtime: &Runtime) {
    let bundle = with_device_nodes(Bundle::idle());
    let container =
        runtime.start(&bundle.push("/linux/resources/devices", rule(true, "c", Some(1), "r")));
    for allow in [false, true] {
        let rules = json!([{"allow": allow, "access": "rwm"}]);
        container
            .update(json!({"devices": rules, "pids": {"limit": 50}}))
            .ok();
        let report = container.sh(&format!("probe {TRIES}")).report();
        report.has(&[
            ("read:/c1", "ENXIO"),
            ("read:/c2", "EPERM"),
            ("write:/dev/null", "ok"),
        ]);
    }
}

#[on(trusted, standard)]
fn a_device_node_in_the_image_cannot_be_opened(runtime: &Runtime) {
    assert_eq!(verdicts(runtime, &[]), "-----");
}
