//! What is missing or mistyped stops the workload, and says why.

use super::*;

#[on(standard)]
fn a_mistyped_rule_is_named_before_anything_runs(runtime: &Runtime) {
    let url = "https://example.com/simple";
    runtime
        .cmd(["do", "--allow", url, "--", "echo", "ran"])
        .run()
        .exits(125)
        .fails("Write \"example.com\"");
    runtime
        .run(&Bundle::sh("echo ran").annotate("dev.stockade.egress", "example.com,*.com"))
        .refused("standard", "\"*.com\"");
    runtime.tier_policy("egress = ['example.com:http']");
    runtime
        .run(&Bundle::sh("echo ran"))
        .refused("tiers.standard.egress", "example.com:http");
}

#[on(standard)]
fn without_its_gateway_a_workload_with_a_list_does_not_run(runtime: &Runtime) {
    runtime.install(&programs::stockade(), "/absent".as_ref());
    assert_eq!(runtime.run(&Bundle::sh("echo ran")).ok(), "ran");
    runtime.tier_policy("egress = []");
    runtime
        .run(&Bundle::sh("echo ran"))
        .refused("standard", "stockade-gateway does not exist");
    programs::copy_program(
        programs::probe(),
        &runtime.path("installed/stockade-gateway"),
    );
    runtime
        .run(&Bundle::sh("echo ran"))
        .refused("standard", "did not become ready");
}

#[on(standard)]
fn without_its_keeper_the_gateway_goes(runtime: &Runtime) {
    runtime.tier_policy("egress = []");
    let container = runtime.start(&Bundle::idle());
    let [keeper, gateway] = helpers(&container);
    host::kill(keeper, host::Signal::SIGKILL);
    wait_until("the gateway is gone", || !host::is_alive(gateway));
}

#[on(standard)]
fn the_longest_lists_fit(runtime: &Runtime) {
    let names = |last: &str| Vec::from_iter((0..256).map(|n| format!("{n:a>59}.{last}")));
    runtime.tier_policy(&format!(
        "egress = {:?}\negress_deny = {:?}",
        names("test"),
        names("com")
    ));
    let bundle = Bundle::sh("echo ran").annotate("dev.stockade.egress", &names("test").join(","));
    assert_eq!(runtime.run(&bundle).ok(), "ran");
}

#[on(trusted)]
fn trusted_refuses_a_list(runtime: &Runtime) {
    runtime
        .run(&Bundle::sh("echo ran").annotate("dev.stockade.egress", "example.com"))
        .refused("trusted", "can't enforce");
    runtime
        .cmd(["do", "--allow", "example.com", "--", "echo", "ran"])
        .run()
        .refused("trusted", "--allow");
}
