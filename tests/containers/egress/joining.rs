//! A later container in a network lands behind the same filter, or is refused.

use super::*;

const TRY: &str = "wget -qO- example.com; wget -qO- 203.0.113.20 2>/dev/null || echo denied";

#[on(standard, runsc, microvm)]
fn a_member_of_a_pod_is_behind_its_filter_and_may_not_be_narrower(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "egress = ['example.com', '*.example.com']");
    let first = runtime.start(&internet.connect(Bundle::idle()));
    let member = internet
        .connect(Bundle::sh(TRY))
        .join("network", first.namespace("net"));
    assert_eq!(runtime.run(&member).ok(), "hello\ndenied");
    let narrower = member.annotate("dev.stockade.egress", "example.com");
    runtime.run(&narrower).refused(
        runtime.target.tier(),
        "the network that it joins reaches only example.com, *.example.com",
    );
    assert_eq!(first.sh(TRY).ok(), "hello\ndenied");
}

#[on(standard)]
fn a_container_from_another_state_folder_lands_behind_the_filter(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "egress = ['example.com']");
    let _first = runtime.start(&internet.connect(Bundle::idle()));
    let later = internet.connect(Bundle::sh(TRY));
    for target in [Target::Trusted, Target::Standard, Target::Runsc] {
        assert_eq!(
            Runtime::new(target).run(&later).ok(),
            "hello\ndenied",
            "{target:?}"
        );
    }
    let other = Runtime::new(Target::Standard);
    internet.policy(&other, "egress = ['public']");
    assert_eq!(other.run(&later).ok(), "hello\ndenied");
    internet.policy(&other, "egress = []");
    other.run(&later).refused(
        "standard",
        "the network that it joins reaches only example.com",
    );
}

#[on(standard)]
fn one_with_no_list_may_not_join_with_a_way_around_and_the_last_one_out_unseals(runtime: &Runtime) {
    let (internet, other) = (Internet::new(), Runtime::new(Target::Standard));
    internet.policy(runtime, "egress = ['example.com']");
    let first = runtime.start(&internet.connect(Bundle::idle()));
    let later = other.start(&internet.connect(Bundle::idle()));
    let raw = internet.connect(Bundle::sh(TRY).grant(&["CAP_NET_RAW"]));
    other
        .tier_policy("keep_capabilities = ['net_raw']")
        .run(&raw)
        .refused("standard", "keeps CAP_NET_RAW");
    drop((first, later));
    assert_eq!(other.run(&raw).ok(), "hello\nhello");
}

#[on(standard)]
fn a_network_that_is_in_use_unfiltered_is_refused(runtime: &Runtime) {
    let internet = Internet::new();
    let first = runtime.start(&internet.connect(Bundle::idle()));
    internet.policy(runtime, "egress = ['example.com']");
    runtime
        .run(&internet.connect(Bundle::sh(TRY)))
        .refused("standard", "in use unfiltered");
    assert_eq!(first.sh(TRY).ok(), "hello\nhello");
}

#[on(standard)]
fn the_filter_stays_until_the_last_behind_it_has_gone(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "egress = ['example.com']");
    let [first, second] = [(); 2].map(|()| runtime.create(&internet.connect(Bundle::idle())));
    [&first, &second]
        .into_iter()
        .for_each(|it| drop(it.call("start", &[]).ok()));
    assert_eq!(second.sh(TRY).ok(), "hello\ndenied");
    drop(first);
    second
        .sh("timeout 2 wget -qO- 203.0.113.20 || exit 9")
        .exits(9);
    drop(second);
    runtime.policy("");
    assert_eq!(
        runtime.run(&internet.connect(Bundle::sh(TRY))).ok(),
        "hello\nhello"
    );
}
