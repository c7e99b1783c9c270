//! Containers behind an egress list. The network keeps the last release's filter and gateway.

use super::*;

const RULES: &str = "egress = ['example.com', 'api.example.com']\nsecrets = ['API_KEY@api.example.com']\nprivate_ids = true";
const KEY: &str = "API_KEY=the-key-of-the-rigs-api";

#[track_caller]
fn assert_is_held(container: &Container) {
    let script = "wget -qO- example.com; wget -qO- other.test || echo denied; echo ${API_KEY%%_*}";
    assert_eq!(container.sh(script).ok(), "hello\ndenied\nstockade");
    container.call("verify", &[]).ok();
}

#[on(standard, runsc, microvm)]
fn a_container_keeps_its_list_and_secret_and_its_network_takes_another(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(install_last_release(runtime), RULES);
    let first = service().annotate("io.kubernetes.cri.container-type", "sandbox");
    let pod = serve(runtime, &internet.connect(first).push("/process/env", KEY));
    assert_is_held(&pod);

    internet.policy(upgrade(runtime), RULES);
    assert_is_held(&pod);
    assert_serves(&internet.network);
    let joining = internet.connect(member(&pod)).push("/process/env", KEY);
    let new = serve(runtime, &joining);
    assert_is_held(&new);
    for container in [&new, &pod] {
        container.call("delete", &["--force"]).ok();
    }
    assert_contains(&runtime.cmd(["why", &pod.id]).run().ok(), "other.test");
    assert_eq!(
        internet.network.sh("ip netns exec $inner nft list ruleset"),
        ""
    );
    assert_given_back(&internet.network);
}
