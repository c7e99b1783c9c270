//! What a RuntimeClass enforces, whatever the pod asks for.

use std::fs;

use serde_json::{Value, json};

use crate::pod::{Pod, container, manifest};
use crate::rig::{self, BIN, Handler, IDLE};

crate::in_each_tier!(
    a_fork_bomb_stops_at_the_tiers_cap,
    only_a_trusted_pod_keeps_its_token_and_no_annotation_changes_that,
);

fn one_container(handler: Handler, script: &str) -> Value {
    manifest(
        handler,
        json!({"containers": [container("main", script, json!({}))]}),
    )
}

fn annotated(mut manifest: Value, tier: &str) -> Value {
    manifest["metadata"]["annotations"] = json!({"dev.stockade.tier": tier});
    manifest
}

fn a_fork_bomb_stops_at_the_tiers_cap(handler: Handler) {
    let bomb = rig::fork_bomb(600);
    let script = format!("{bomb}; kill -KILL -1; exec sleep 3600");
    let pod = Pod::create(&one_container(handler, &script));
    pod.await_ready();
    let in_container = pod.await_log("main", "forked");
    if !handler.confines() {
        return assert_eq!(in_container, "forked 600");
    }
    let cap = if handler.has_guest_kernel() { 256 } else { 512 };
    let near_cap = |output: &str| (cap - 20..cap).contains(&rig::forks_before_eagain(output));
    assert!(near_cap(&in_container), "{in_container}");

    let other = Pod::create_unguarded(&one_container(handler, IDLE));
    other.await_ready();
    let in_exec = other.exec("main", &bomb).ok();
    assert!(near_cap(&in_exec), "{in_exec}");
    assert_eq!(pod.field(".status.containerStatuses[0].restartCount"), "0");
}

fn only_a_trusted_pod_keeps_its_token_and_no_annotation_changes_that(handler: Handler) {
    let pod = Pod::create(&annotated(one_container(handler, IDLE), "trusted"));
    pod.await_ready();
    handler.assert_applied(&pod.exec("main", Handler::PROBE).ok());
    let folder = pod.field(".spec.containers[0].volumeMounts[0].mountPath");
    assert!(folder.ends_with("/serviceaccount"), "{folder}");
    let script = format!("test -e {folder}/token && echo present || echo gone");
    let expected = if handler.confines() {
        "gone"
    } else {
        "present"
    };
    assert_eq!(pod.exec("main", &script).ok(), expected);
}

#[test]
fn an_annotation_can_ask_for_a_stricter_tier() {
    let pod = Pod::create(&annotated(
        one_container(Handler::Trusted, IDLE),
        "untrusted",
    ));
    pod.await_ready();
    Handler::Untrusted.assert_applied(&pod.exec("main", Handler::PROBE).ok());
}

#[test]
fn without_runsc_a_pod_does_not_start_and_its_event_says_why() {
    rig::start("kubernetes", "");
    let alone = crate::pod::NODE.write();
    let (runsc, aside) = (format!("{BIN}/runsc"), format!("{BIN}/runsc.removed"));
    fs::rename(&runsc, &aside).unwrap();
    let seen = std::panic::catch_unwind(|| {
        let pod = Pod::create_unguarded(&one_container(Handler::Untrusted, IDLE));
        let events = pod.await_event("refused");
        (pod.field(".status.phase"), events, pod)
    });
    fs::rename(&aside, &runsc).unwrap();
    drop(alone);

    let (phase, events, pod) = seen.unwrap();
    assert_eq!(phase, "Pending");
    assert!(
        events.contains("tier untrusted needs runsc") && events.contains(&runsc),
        "{events}"
    );
    pod.await_ready();
}
