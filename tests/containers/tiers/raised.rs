//! A container that its annotation or its pod raises keeps all that the operator set for its own tier.

use super::witness;
use crate::support::*;

fn raised(bundle: Bundle) -> Bundle {
    bundle.annotate("dev.stockade.tier", "untrusted")
}

fn with_tables(runtime: &Runtime, standard: &str, untrusted: &str) {
    let backend = runtime.target.backend();
    runtime.policy(&format!(
        "[tiers.standard]\n{standard}\n[tiers.untrusted]\nbackend = {backend:?}\n{untrusted}"
    ));
}

/// Through the handler of `standard`.
fn run(runtime: &Runtime, bundle: &Bundle) -> Output {
    let command = runtime.called("stockade-standard").arg("run");
    runtime.with_bundle(command, bundle).run()
}

#[on(runsc, microvm)]
fn an_annotation_sheds_no_rule_of_the_handlers_tier(runtime: &Runtime) {
    let strict = "read_only_root = true\nmax_lifetime = '1h'\npids_max = 32\nroot_user = 'refuse'";
    with_tables(runtime, strict, "");
    run(runtime, &raised(witness())).refused("untrusted", "[tiers.standard] and [tiers.untrusted]");
    let script = "touch /open/new 2>/dev/null && echo wrote=yes; exec probe fork 99";
    let bundle = raised(Bundle::sh(script))
        .user(1000, 1000)
        .file("/open/old", "", 0o644);
    host::set_mode(bundle.in_image("/open"), 0o777);
    let report = run(runtime, &bundle).report();
    assert!(
        report.keys("wrote").is_empty() && report.number("forked") < 32,
        "{report:?}"
    );
    let line = &runtime.audit()[1];
    assert_eq!(
        (&line["tier"], &line["raised_from"]),
        (&json!("untrusted"), &json!("standard"))
    );
    assert_eq!(line["layers"]["max_lifetime"], 3600.0);
    // The operator's own choice of that tier is no raise, and gets what that tier's table spells out.
    with_tables(runtime, strict, "read_only_root = false\npids_max = 256");
    runtime
        .run(&bundle)
        .report()
        .has(&[("wrote", "yes"), ("forked", "99")]);
}

#[on(runsc)]
fn a_pod_sheds_no_rule_of_the_handlers_tier(runtime: &Runtime) {
    with_tables(
        runtime,
        "root_user = 'refuse'\nmemory_max = '64m'",
        "root_user = 'remap'\nmemory_max = '1g'",
    );
    let pod = runtime.start(&Bundle::idle());
    let member = witness().join("network", pod.namespace("net"));
    assert_eq!(runtime.run(&member).ok(), "ran");
    run(runtime, &member).refused("untrusted", "as root");
    let member = member.user(1000, 1000);
    run(runtime, &member).refused("untrusted", "memory_max of 64 MiB");
    pod.call("update", &["--memory", "64m"]).ok();
    let member = runtime.launch(runtime.called("stockade-standard").arg("create"), &member);
    pod.call("update", &["--memory", "1g"])
        .refused("untrusted", &member.id);
    drop(member);
    pod.call("update", &["--memory", "1g"]).ok();
}

#[on(runsc)]
fn a_raised_container_gains_no_grant_not_even_through_a_link(runtime: &Runtime) {
    let (folder, link) = (runtime.path("granted"), runtime.path("granted/link"));
    std::fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink("/etc", &link).unwrap();
    let bundle = raised(witness()).bind("/etc", "/host", &["ro"]);
    let grant = |path: &std::path::Path| format!("allowed_host_paths = [{path:?}]");
    with_tables(runtime, &grant(&folder), &grant(&link));
    assert_eq!(runtime.run(&bundle).ok(), "ran");
    run(runtime, &bundle).refused("untrusted", "/etc");
    with_tables(runtime, &grant("/".as_ref()), &grant(&link));
    assert_eq!(run(runtime, &bundle).ok(), "ran");
}

#[on(runsc)]
fn the_operators_profile_for_the_lower_tier_still_applies(runtime: &Runtime) {
    let (path, rule) = (
        runtime.path("profile.json"),
        json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}),
    );
    host::write(
        &path,
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}).to_string(),
        0o644,
    );
    let bundle = raised(Bundle::sh("probe try userns; mkdir $HOME/new"));
    runtime.run(&bundle).ok();
    with_tables(runtime, &format!("seccomp_profile = {path:?}"), "");
    assert_eq!(
        run(runtime, &bundle).fails("not permitted").stdout,
        "userns=EPERM\n"
    );
    assert_eq!(
        runtime.run(&bundle).fails("not permitted").stdout,
        "userns=EPERM\n"
    );
}

#[on(runsc)]
fn two_users_are_a_conflict_and_one_is_none(runtime: &Runtime) {
    let bundle = raised(Bundle::new(["id", "-u"]));
    with_tables(runtime, "user = '2000:2000'", "");
    assert_eq!(run(runtime, &bundle).ok(), "2000");
    with_tables(runtime, "user = '2000:2000'", "user = '3000:3000'");
    run(runtime, &bundle).refused("untrusted", "differ in user");
}
