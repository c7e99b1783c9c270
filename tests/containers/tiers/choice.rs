//! The effective tier is the strictest that the policy, the handler, the bundle or its pod asks for.

use super::witness;
use crate::support::*;

const ANNOTATION: &str = "dev.stockade.tier";

/// Prints its tier, judging only by what it can see. A guest has to be the target's kind.
fn detective(runtime: &Runtime) -> Bundle {
    let on_host = host::read("/proc/sys/kernel/osrelease");
    let backend = runtime.target.backend();
    Bundle::sh(&format!(
        "case $(uname -r) in *cloud*) guest=microvm;; *) guest=runsc;; esac; \
         if [ $(uname -r) != {on_host} ]; then [ $guest = {backend} ] && echo untrusted; \
         elif [ $(id -u) = 0 ]; then echo trusted; else echo standard; fi"
    ))
}

fn run_as(runtime: &Runtime, name: &str, flags: &[&str], bundle: &Bundle) -> Output {
    let command = runtime.called(name).args(flags).arg("run");
    runtime.with_bundle(command, bundle).run()
}

/// Replaces the policy with these keys, and sends `untrusted` to the target's backend.
fn with_policy<'a>(runtime: &'a Runtime, keys: &str) -> &'a Runtime {
    let backend = runtime.target.backend();
    runtime.policy(&format!("{keys}\n[tiers.untrusted]\nbackend = {backend:?}"))
}

// These tests name the tier themselves. The target only says which backend `untrusted` has.
#[on(runsc, microvm)]
fn the_handler_is_the_stricter_of_the_name_and_the_flag(runtime: &Runtime) {
    with_policy(runtime, "");
    for (name, flags, expected) in [
        ("stockade", &[][..], "standard"),
        ("runc", &[], "standard"),
        ("stockade-trusted", &[], "trusted"),
        ("stockade-standard", &[], "standard"),
        ("stockade-untrusted", &[], "untrusted"),
        ("stockade", &["--tier", "trusted"], "trusted"),
        ("stockade-trusted", &["--tier", "standard"], "standard"),
        ("stockade-untrusted", &["--tier", "trusted"], "untrusted"),
    ] {
        assert_eq!(
            run_as(runtime, name, flags, &detective(runtime)).ok(),
            expected,
            "{name} {flags:?}"
        );
    }
}

#[on(runsc, microvm)]
fn the_policy_gives_the_default_and_the_minimum(runtime: &Runtime) {
    for (policy, name, expected) in [
        ("default_tier = 'trusted'", "stockade", "trusted"),
        ("default_tier = 'untrusted'", "stockade", "untrusted"),
        ("default_tier = 'untrusted'", "stockade-trusted", "trusted"),
        ("minimum_tier = 'standard'", "stockade-trusted", "standard"),
        ("minimum_tier = 'untrusted'", "stockade", "untrusted"),
    ] {
        assert_eq!(
            run_as(with_policy(runtime, policy), name, &[], &detective(runtime)).ok(),
            expected,
            "{policy}"
        );
    }
}

#[on(runsc, microvm)]
fn an_annotation_only_tightens(runtime: &Runtime) {
    with_policy(runtime, "");
    for (name, asked, expected) in [
        ("stockade-trusted", "standard", "standard"),
        ("stockade-standard", "untrusted", "untrusted"),
        ("stockade-standard", "trusted", "standard"),
        ("stockade-untrusted", "standard", "untrusted"),
    ] {
        assert_eq!(
            run_as(
                runtime,
                name,
                &[],
                &detective(runtime).annotate(ANNOTATION, asked)
            )
            .ok(),
            expected
        );
    }
}

#[on(runsc, microvm)]
fn later_commands_follow_the_stored_tier_whatever_they_are_called_by(runtime: &Runtime) {
    with_policy(runtime, "");
    for tier in ["trusted", "standard", "untrusted"] {
        let create = runtime.called("stockade").args(["--tier", tier, "create"]);
        let container = runtime.launch(create, &Bundle::idle());
        runtime
            .called("stockade-standard")
            .args(["start", &container.id])
            .run()
            .ok();
        let script = detective(runtime).config["process"]["args"][2].take();
        let exec = runtime
            .called("stockade-trusted")
            .args(["exec", &container.id, "sh", "-c"]);
        assert_eq!(exec.arg(script.as_str().unwrap()).run().ok(), tier);
    }
}

#[on(runsc, microvm)]
fn a_container_that_joins_another_takes_the_stricter_tier(runtime: &Runtime) {
    with_policy(runtime, "");
    let start = |name| runtime.launch(runtime.called(name).args(["run", "-d"]), &Bundle::idle());
    for (first, second, expected) in [
        ("stockade-standard", "stockade-trusted", "standard"),
        ("stockade-trusted", "stockade-standard", "standard"),
        ("stockade-untrusted", "stockade-trusted", "untrusted"),
    ] {
        let sandbox = start(first);
        for kind in ["pid", "ipc"] {
            let bundle = detective(runtime).join(kind, sandbox.namespace(kind));
            // A confined container may not join a trusted one's network.
            let bundle = match first {
                "stockade-trusted" => bundle,
                _ => bundle.join("network", sandbox.namespace("net")),
            };
            assert_eq!(
                run_as(runtime, second, &[], &bundle).ok(),
                expected,
                "{first} {kind}"
            );
        }
    }
}

#[on(runsc, microvm)]
fn a_container_that_needs_a_stronger_backend_than_its_sandbox_is_refused(runtime: &Runtime) {
    let sandbox = runtime.launch(
        runtime.called("stockade").args(["run", "-d"]),
        &Bundle::idle(),
    );
    runtime
        .run(&witness().join("ipc", sandbox.namespace("ipc")))
        .refused("untrusted", &sandbox.id);
}

#[on(standard)]
fn an_unknown_tier_is_refused_wherever_it_is_named(runtime: &Runtime) {
    run_as(runtime, "stockade", &["--tier", "strict"], &witness()).refused("strict", "unknown");
    run_as(runtime, "stockade-untrsted", &[], &witness()).refused("untrsted", "untrusted");
    run_as(runtime, "stockade-", &[], &witness()).refused("tier", "unknown");
    runtime
        .run(&witness().annotate(ANNOTATION, "Trusted"))
        .refused("Trusted", ANNOTATION);
    run_as(runtime, "stockade", &["--backend", "chroot"], &witness()).refused("tier", "--backend");
}

#[on(standard)]
fn asking_for_the_microvm_never_gives_anything_else(runtime: &Runtime) {
    runtime.policy("[microvm]\nimage = '/absent'");
    for (name, flags) in [
        ("stockade-microvm", &[][..]),
        ("stockade-trusted", &["--backend", "microvm"]),
    ] {
        let output = run_as(runtime, name, flags, &witness());
        assert_contains(
            &output.refused("untrusted", "").stderr.to_lowercase(),
            "microvm",
        );
    }
}
