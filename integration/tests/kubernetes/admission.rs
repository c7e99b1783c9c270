//! The ValidatingAdmissionPolicy that `stockade setup kubernetes` prints.

use serde_json::json;

use crate::kubectl;
use crate::pod::{container, manifest};
use crate::rig::{self, Cmd, Handler, Profile};

fn namespace(label: &str) -> String {
    let name = rig::unique("namespace");
    kubectl("create namespace").arg(&name).ok();
    kubectl(format!("label namespace {name} {label}")).ok();
    kubectl("create serviceaccount default --namespace")
        .arg(&name)
        .ok();
    name
}

fn submit(namespace: &str, class: Option<&dyn ToString>) -> Cmd {
    let spec = json!({"containers": [container("main", "true", json!({}))]});
    let mut pod = manifest(Handler::Trusted, spec);
    pod["spec"]["runtimeClassName"] = class.map(|class| class.to_string()).into();
    let create = kubectl("create --dry-run=server --filename - --namespace");
    create.arg(namespace).input(pod.to_string())
}

fn admits_only(label: &str, admitted: &[Handler]) {
    let namespace = namespace(label);
    // The API server takes a moment to load a new policy and to see a new label.
    rig::await_text("refused", || submit(&namespace, None).run().stderr);
    for class in [
        Handler::Trusted,
        Handler::Standard,
        Handler::Untrusted,
        Handler::Microvm,
    ] {
        let client = submit(&namespace, Some(&class));
        if admitted.contains(&class) {
            client.ok();
        } else {
            client.fails_with(&["refused", "runtimeClassName", "stockade-untrusted"]);
        }
    }
}

#[test]
fn a_labelled_namespace_rejects_unconfined_pods_and_another_does_not() {
    let confining = [Handler::Standard, Handler::Untrusted, Handler::Microvm];
    admits_only("dev.stockade.minimum-tier=standard", &confining);
    submit(&namespace("unrelated=label"), None).ok();
}

#[test]
fn untrusted_or_a_mistyped_tier_admits_only_the_untrusted_classes() {
    for tier in ["untrusted", "standrad"] {
        let label = format!("dev.stockade.minimum-tier={tier}");
        admits_only(&label, &[Handler::Untrusted, Handler::Microvm]);
    }
}

#[test]
fn a_profile_is_admitted_by_its_tier_unless_it_relaxes_that_or_another_is_required() {
    let (by_tier, listing) = (
        namespace("dev.stockade.minimum-tier=untrusted"),
        namespace("unrelated=label"),
    );
    kubectl(format!("annotate namespace {listing}"))
        .arg("dev.stockade.classes=stockade-agent, stockade-loose")
        .ok();
    for namespace in [&by_tier, &listing] {
        rig::await_text("refused", || submit(namespace, None).run().stderr);
        submit(namespace, Some(&Profile::Agent)).ok();
        submit(namespace, Some(&Profile::Web)).fails_with(&["refused", "stockade-agent"]);
    }
    submit(&listing, Some(&Handler::Untrusted)).fails_with(&["admits only"]);
    submit(&listing, Some(&"stockade-loose")).ok();
    submit("default", Some(&"stockade-loose")).fails_with(&["relaxes its tier"]);
}

/// The rig's nodes have profiles, of which the chart then knows nothing.
#[test]
fn a_chart_with_no_policy_admits_a_profile_only_where_it_is_listed() {
    let (plain, listing) = (namespace("chart=bound"), namespace("chart=bound"));
    kubectl(format!(
        "annotate namespace {listing} dev.stockade.classes=stockade-web"
    ))
    .ok();
    submit(&plain, Some(&Profile::Web)).ok();

    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/integration/helm/stockade");
    let rendered = Cmd::new("helm template stockade --set image=example.com/stockade")
        .arg(chart)
        .ok();
    let policy = kubectl("create --dry-run=client --filename - --output")
        .arg(r"jsonpath={.data.policy\.toml}")
        .input(rendered);
    let file = format!("{}/policy.toml", rig::unique("/run/chart"));
    Cmd::new("install -D -m 644 /dev/stdin")
        .arg(&file)
        .input(policy.ok())
        .ok();
    let manifests = Cmd::new(format!("stockade --policy {file} setup kubernetes")).ok();
    // Under a name of its own and for these namespaces alone, since the other tests share the cluster.
    let own = &manifests[manifests.find("apiVersion: admissionregistration").unwrap()..];
    let own = own.replace("stockade-minimum-tier", "chart").replace(
        "[Deny]",
        "[Deny]\n  matchResources: {namespaceSelector: {matchLabels: {chart: bound}}}",
    );
    kubectl("apply --filename -").input(own).ok();

    rig::await_text("stockade-web may relax its tier", || {
        submit(&plain, Some(&Profile::Web)).run().stderr
    });
    submit(&listing, Some(&Profile::Web)).ok();
    for class in [Handler::Trusted, Handler::Standard, Handler::Untrusted] {
        submit(&plain, Some(&class)).ok();
    }
    submit(&plain, None).ok();
}
