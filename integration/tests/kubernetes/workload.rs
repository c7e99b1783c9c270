//! What an ordinary pod relies on.

use std::io::{BufRead, BufReader};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::pod::{Pod, container, manifest};
use crate::rig::{self, BUSYBOX, Cmd, Handler, IDLE, SERVE};

crate::in_each_tier!(
    a_pod_of_two_containers_runs_serves_and_is_deleted,
    a_failed_probe_restarts_only_its_container,
    a_container_past_the_memory_limit_is_oom_killed,
    a_server_on_the_loopback_is_reached_by_port_forward_and_seen_by_debug,
);

fn a_pod_of_two_containers_runs_serves_and_is_deleted(handler: Handler) {
    let mounts = json!([{"name": "work", "mountPath": "/work"}]);
    let pod = Pod::create(&manifest(
        handler,
        json!({
            // Longer than the test waits, so only a delivered SIGTERM ends the pod in time.
            "terminationGracePeriodSeconds": 3600,
            "volumes": [{"name": "work", "emptyDir": {}}],
            "initContainers": [
                container("prepare", "echo prepared | tee /work/note", json!({"volumeMounts": mounts})),
            ],
            "containers": [
                container("server", &format!("{SERVE}; echo serving; {IDLE}"), json!({
                    "volumeMounts": mounts,
                    "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 30},
                })),
                container("client", &format!("cat /work/note; {IDLE}"), json!({
                    "volumeMounts": mounts,
                    "startupProbe": {"exec": {"command": ["test", "-e", "/work/note"]},
                                     "periodSeconds": 1, "timeoutSeconds": 30},
                })),
            ],
        }),
    ));
    pod.await_ready();
    assert_eq!(pod.await_log("prepare", "prepared"), "prepared");
    assert_eq!(pod.await_log("server", "ready"), "serving\nready");
    assert_eq!(pod.await_log("client", "ready"), "prepared\nready");

    handler.assert_applied(&pod.exec("client", Handler::PROBE).ok());
    pod.exec(
        "client",
        "wget -qO /work/page http://127.0.0.1:8080 && exit 5",
    )
    .exits(5);
    assert_eq!(pod.exec("server", "cat /work/page").ok(), "hello");
    rig::await_hello(&format!("{}:8080", pod.field(".status.podIP")));
    forward_port(&pod);

    let cgroups =
        Cmd::new("find /sys/fs/cgroup -name").arg(format!("pod{}", pod.field(".metadata.uid")));
    assert_ne!(cgroups.run().stdout, "");
    pod.kubectl("delete pod").ok();
    assert_eq!(cgroups.run().stdout, "");
}

pub fn forward_port(pod: &Pod) {
    let mut forwarder = pod.kubectl("port-forward").arg(":8080").spawn();
    let mut lines = BufReader::new(forwarder.stdout.take().unwrap()).lines();
    // "Forwarding from 127.0.0.1:PORT -> 8080"
    let announcement = lines.next().unwrap().unwrap();
    rig::await_hello(announcement.split(' ').nth(2).unwrap());
    kill(Pid::from_raw(forwarder.id().cast_signed()), Signal::SIGTERM).unwrap();
    forwarder.wait().unwrap();
}

fn a_failed_probe_restarts_only_its_container(handler: Handler) {
    let pod = Pod::create(&manifest(
        handler,
        json!({"containers": [
            container("fragile", IDLE, json!({"livenessProbe": {
                "exec": {"command": ["test", "!", "-e", "/tmp/sick"]},
                "periodSeconds": 2, "timeoutSeconds": 30, "failureThreshold": 1,
            }})),
            container("steady", IDLE, json!({})),
        ]}),
    ));
    pod.await_ready();
    pod.await_log("fragile", "ready");
    // The probe may end the container before this exec is reported.
    pod.exec("fragile", "touch /tmp/sick").run();

    pod.await_field(".status.containerStatuses[0].restartCount", "1");
    pod.await_ready();
    assert_eq!(
        pod.field(".status.containerStatuses[0].lastState.terminated.exitCode"),
        "7"
    );
    assert_eq!(pod.field(".status.containerStatuses[1].restartCount"), "0");
    handler.assert_applied(&pod.exec("fragile", Handler::PROBE).ok());
}

fn a_container_past_the_memory_limit_is_oom_killed(handler: Handler) {
    let script = "dd if=/dev/zero of=/dev/null bs=32M count=1 && echo fits
                  exec dd if=/dev/zero of=/dev/null bs=512M count=1";
    let pod = Pod::create(&manifest(
        handler,
        json!({
            "restartPolicy": "Never",
            "containers": [container("hog", script, json!({"resources": {"limits": {"memory": "64Mi"}}}))],
        }),
    ));
    pod.await_field(
        ".status.containerStatuses[0].state.terminated.exitCode",
        "137",
    );
    pod.await_log("hog", "fits");
}

fn a_server_on_the_loopback_is_reached_by_port_forward_and_seen_by_debug(handler: Handler) {
    let script = format!("{}; {IDLE}", SERVE.replace("8080", "127.0.0.1:8080"));
    let pod = Pod::create(&manifest(
        handler,
        json!({"containers": [container("server", &script, json!({}))]}),
    ));
    pod.await_log("server", "ready");
    pod.await_ready();
    forward_port(&pod);
    let debug = format!(
        "--image {BUSYBOX} --image-pull-policy Never --profile baseline --target server --container look --"
    );
    pod.kubectl("debug")
        .words(debug)
        .sh("ps -o comm; echo listed")
        .ok();
    assert!(pod.await_log("look", "listed").contains("httpd"));
}

#[test]
fn a_pod_that_fills_its_root_under_gvisor_is_evicted_and_not_killed_for_memory() {
    let script = format!("dd if=/dev/zero of=/tmp/big bs=1M count=300 && echo written; {IDLE}");
    let limits = json!({"resources": {"limits": {"memory": "96Mi", "ephemeral-storage": "200Mi"}}});
    let pod = Pod::create(&manifest(
        Handler::Untrusted,
        json!({"restartPolicy": "Never", "containers": [container("writer", &script, limits)]}),
    ));
    pod.await_field(".status.reason", "Evicted");
    assert!(
        pod.field(".status.message")
            .contains("Pod ephemeral local storage usage exceeds")
    );
}

#[test]
fn a_pod_of_two_containers_runs_in_a_microvm() {
    a_pod_of_two_containers_runs_serves_and_is_deleted(Handler::Microvm);
}
