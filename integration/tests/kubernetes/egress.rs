//! A list for a whole pod, from its class or its annotation.

use serde_json::json;

use crate::kubectl;
use crate::pod::{Pod, container, manifest};
use crate::rig::{self, Cmd, Handler, IDLE, LISTED, Profile, SERVE};
use crate::workload::forward_port;

crate::in_each_profile!(
    a_pod_has_its_list_its_services_its_probes_and_its_ports,
    a_kubernetes_secret_is_a_placeholder_in_the_container_that_has_it
);

fn a_kubernetes_secret_is_a_placeholder_in_the_container_that_has_it(profile: Profile) {
    let secret = rig::unique("secret");
    kubectl(format!(
        "create secret generic {secret} --from-literal key={}",
        rig::KEY
    ))
    .ok();
    let mounts = rig::CURL.map(|it| json!({"name": it[1..], "mountPath": it, "readOnly": true}));
    let volumes = rig::CURL.map(|it| json!({"name": it[1..], "hostPath": {"path": it}}));
    let env = json!({"volumeMounts": mounts, "env": [{"name": "API_KEY", "valueFrom": {"secretKeyRef": {"name": secret, "key": "key"}}}, {"name": "COPY", "value": "$(API_KEY)"}]});
    let mut pod = manifest(
        profile,
        json!({"containers": [container("main", IDLE, env), container("sidecar", IDLE, json!({"volumeMounts": mounts}))], "volumes": volumes}),
    );
    pod["metadata"]["annotations"] = json!({"dev.stockade.secrets": "API_KEY@example.com"});
    let pod = Pod::create(&pod);
    pod.await_ready();
    assert_eq!(pod.exec("main", rig::USES_SECRET).ok(), rig::HAS_SECRET);
    assert_eq!(pod.exec("sidecar", rig::USES_SECRET).ok().trim(), "who?\n0");
}

fn a_pod_has_its_list_its_services_its_probes_and_its_ports(profile: Profile) {
    let probe = json!({"readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 30}});
    let containers = [
        container("server", &format!("{SERVE}; {IDLE}"), probe),
        container("client", IDLE, json!({})),
    ];
    let pod = Pod::create(&manifest(profile, json!({"containers": containers})));
    pod.await_ready();
    assert_eq!(pod.exec("client", LISTED).ok(), "hello");
    forward_port(&pod);

    // The rig has no kube-proxy, so this stands in for a Service that leads back to the pod.
    let (address, port) = (pod.field(".status.podIP"), 9000 + profile as u16);
    let service = format!(
        "table ip service{port} {{
           chain a {{ type nat hook prerouting priority -100; ip daddr 10.99.0.1 tcp dport {port} dnat to {address}:8080; }}
           chain b {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
         }}"
    );
    Cmd::new("nft --file -").input(service).ok();
    let script = format!(
        "wget -qO- db.team:{port} && wget -qO- 127.0.0.1:8080 && wget -qO- {address}:8080 && ! wget -qO- 10.99.0.1:8080"
    );
    assert_eq!(pod.exec("client", &script).ok(), "hello\nhello\nhello");
}

#[test]
fn a_pods_annotation_gives_an_open_class_a_list() {
    let mut pod = manifest(
        Handler::Untrusted,
        json!({"containers": [container("main", IDLE, json!({}))]}),
    );
    pod["metadata"]["annotations"] = json!({"dev.stockade.egress": "example.com"});
    let pod = Pod::create(&pod);
    pod.await_ready();
    assert_eq!(pod.exec("main", LISTED).ok(), "hello");
}

#[test]
fn a_pod_that_names_its_own_resolver_is_refused() {
    let main = container("main", IDLE, json!({}));
    let spec = json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["203.0.113.10"]}, "containers": [main]});
    Pod::create(&manifest(Profile::Web, spec)).await_event("the container's is 203.0.113.10");
}
