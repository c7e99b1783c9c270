//! Secrets from a bundle's environment: by the policy or an annotation, in pods, and across `create` and `start`.

use super::*;

const IDLE: &str = "exec sleep 3600";

fn whoami(placeholder: &str) -> String {
    format!("API_KEY={placeholder}; {WHOAMI}")
}

#[on(standard, runsc, microvm)]
fn in_a_pod_a_secret_goes_with_its_containers_placeholder_and_ends_with_that_container(
    runtime: &Runtime,
) {
    let internet = internet(runtime, HOSTS);
    let pause = runtime.start(&bundle(&internet, IDLE, None));
    let member = |value| bundle(&internet, IDLE, value).join("network", pause.namespace("net"));
    let bundles = [Some(KEY), Some("a-key-that-the-api-does-not-know"), None].map(member);
    let [right, wrong, sidecar] = bundles.each_ref().map(|it| runtime.start(it));
    assert_eq!(pause.sh("env | grep -c 'API_KEY\\|CERT' || true").ok(), "0");
    assert_eq!(
        [&right, &wrong, &sidecar].map(|it| it.sh(WHOAMI).ok()),
        ["welcome", "who?", "who?"]
    );
    let placeholder = right.sh("echo $API_KEY").ok();
    wait_until("its use is in the log", || {
        uses(runtime) == ["API_KEY api.example.com - 2"]
    });
    let why = runtime
        .cmd(["why", "--format=json", &right.id])
        .run()
        .json();
    let own = json!([{"name": "API_KEY", "container": right.id, "host": "api.example.com", "misplaced": null, "count": 1}]);
    assert_eq!(why["containers"][0]["secret_uses"], own);
    assert_eq!(
        runtime
            .cmd(["explain", "--format=json", "--bundle"])
            .arg(bundles[0].folder())
            .run()
            .json()["secret_uses"],
        own
    );
    // It is a token: a container that hands it to a neighbour has lent its secret, for as long as it is there.
    assert_eq!(wrong.sh(&whoami(&placeholder)).ok(), "welcome");
    drop(right);
    assert_eq!(wrong.sh(&whoami(&placeholder)).ok(), "who?");
}

#[on(runsc)]
fn a_pod_that_picks_untrusted_keeps_the_list_and_the_secret_that_only_standard_has(
    runtime: &Runtime,
) {
    let internet = internet(runtime, "");
    let script = format!("echo $API_KEY | cut -c-9; {WHOAMI}; curl -s 203.0.113.20 || echo denied");
    let bundle = bundle(&internet, &script, Some(KEY)).unset("/annotations");
    let standard =
        "[tiers.standard]\negress = ['api.example.com']\nsecrets = ['API_KEY@api.example.com']";
    internet.policy(runtime, standard);
    assert_eq!(runtime.run(&bundle).ok(), "stockade_\nwelcome\ndenied");
    internet.policy(runtime, &format!("egress = ['public']\n{standard}"));
    assert_eq!(runtime.run(&bundle).ok(), "stockade_\nwelcome\nhello");
}

#[on(standard)]
fn the_policys_secret_needs_no_annotation_and_one_can_only_take_hosts_away(runtime: &Runtime) {
    let internet = internet(
        runtime,
        &format!("{HOSTS}\nsecrets = ['API_KEY@api.example.com']"),
    );
    let both = format!(
        "{WHOAMI}; curl -sSk -H \"X-Api-Key: $API_KEY\" -H \"Authorization: $ALIAS\" https://other.test/api/whoami"
    );
    let run = |text: &str| {
        let bundle =
            bundle(&internet, &both, Some(KEY)).push("/process/env", format!("ALIAS=x{KEY}"));
        runtime.run(&bundle.annotate("dev.stockade.secrets", text))
    };
    assert_eq!(run("").ok(), "welcome\nwho?");
    assert_eq!(
        run("API_KEY@api.example.com,other.test ALIAS@other.test").ok(),
        "welcome\nwho?"
    );
    assert!(
        requests(&internet, "other.test")
            .iter()
            .all(|it| !it.1.contains(KEY))
    );
    let none = runtime.run(
        &bundle(&internet, "echo $API_KEY", Some(KEY))
            .annotate("dev.stockade.secrets", "API_KEY@other.test"),
    );
    assert!(
        none.ok().starts_with("stockade_") && none.stderr.contains("works at no host"),
        "{none}"
    );
    sandbox(&internet, runtime, "--secret API_KEY@other.test")
        .arg("true")
        .run()
        .refused("standard", "--secret asks for other.test");
    let plain = internet
        .sandbox(runtime.stockade(), "--allow api.example.com -e API_KEY")
        .env("API_KEY", KEY);
    assert_eq!(
        plain
            .args(["sh", "-c", &format!("echo $API_KEY | cut -c-9; {WHOAMI}")])
            .run()
            .ok(),
        "stockade_\nwelcome"
    );
}

#[on(standard)]
fn a_raised_tier_and_a_profile_keep_the_secrets_of_the_tier(runtime: &Runtime) {
    runtime.policy(&format!("[tiers.standard]\n{HOSTS}\nsecrets = ['A@other.test']\n[profiles.own]\ntier = 'standard'\nsecrets = ['B@other.test']"));
    let bundle = Bundle::sh("true")
        .push("/process/env", "A=first-value")
        .push("/process/env", "B=second-value")
        .annotate("dev.stockade.tier", "untrusted");
    let explain = runtime
        .called("stockade-own")
        .args(["explain", "--format=json", "--bundle"])
        .arg(bundle.write("explain"))
        .run()
        .json();
    assert_eq!(
        (&explain["tier"], &explain["warnings"]),
        (&json!("untrusted"), &json!([]))
    );
    let elsewhere = runtime
        .cmd(["do", "-e", "B=second-value", "--", "true"])
        .run();
    assert_contains(&elsewhere.exits(0).stderr, "sees the value of B");
    assert_eq!(
        explain["layers"]["secrets"],
        json!([{"name": "A", "hosts": ["other.test"]}, {"name": "B", "hosts": ["other.test"]}])
    );
}

#[on(standard)]
fn start_needs_no_config_file_and_fails_closed_without_the_guard(runtime: &Runtime) {
    let internet = internet(runtime, HOSTS);
    let bundle = bundle(&internet, WHOAMI, Some(KEY));
    let container = runtime.create(&bundle);
    std::fs::remove_file(bundle.path("config.json")).unwrap();
    container.call("start", &[]).ok();
    assert_eq!(container.wait().ok(), "welcome");
    drop(container);
    drop(runtime.create(&bundle));
    let container = runtime.create(&bundle);
    let guard: Value = host::read(runtime.root().join(&container.id).join("reclaimer.json"))
        .parse()
        .unwrap();
    let guard = guard["pid"].as_u64().unwrap() as u32;
    host::kill(guard, host::Signal::SIGKILL);
    wait_until("it has ended", || !host::is_alive(guard));
    container
        .call("start", &[])
        .refused("standard", "the process that held the secrets' values");
    assert_eq!(requests(&internet, "api.example.com").len(), 1);
}

#[on(standard)]
fn a_container_from_another_state_folder_finds_the_gateway_and_gets_no_host_that_the_network_lacks(
    runtime: &Runtime,
) {
    let (internet, other) = (
        internet(runtime, "egress = ['api.example.com']"),
        Runtime::new(Target::Standard),
    );
    internet.policy(&other, "egress = ['api.example.com', 'other.test']");
    let _first = runtime.start(&bundle(&internet, IDLE, None));
    let later = bundle(&internet, WHOAMI, Some(KEY));
    assert_eq!(other.run(&later).ok(), "welcome");
    other
        .run(&later.annotate("dev.stockade.secrets", "API_KEY@other.test"))
        .refused("standard", "so not other.test");
}

#[on(standard)]
fn a_container_keeps_trusting_what_it_did_and_is_shown_nothing_else_of_that_file(
    runtime: &Runtime,
) {
    let internet = internet(runtime, HOSTS);
    let own = format!(
        "only root may read this\n{}",
        host::read(internet.folder.join("ca.pem"))
    );
    let script = format!(
        "curl -sS https://other.test/; {WHOAMI}; cat /dev/stockade-trust/* | grep -c 'only root' || true"
    );
    let plain = bundle(&internet, &script, Some(KEY)).file("/own.pem", &own, 0o600);
    assert_eq!(runtime.run(&plain).stdout, "welcome\n0\n");
    assert_eq!(
        runtime
            .run(&plain.push("/process/env", "CURL_CA_BUNDLE=/own.pem"))
            .ok(),
        "hello\nwelcome\n0"
    );
}

#[on(standard, runsc)]
fn a_claim_may_add_a_secret_and_a_pool_stores_none(runtime: &Runtime) {
    let internet = internet(runtime, "secrets = ['LISTED@api.example.com']");
    let stockade = |words: &str| {
        internet
            .network
            .inside(runtime.cmd(words.split(' ')))
            .env("API_KEY", KEY)
            .env("LISTED", KEY)
    };
    let fill = "pool fill warm --size 1 --allow api.example.com";
    for option in ["--secret API_KEY@api.example.com", "-e LISTED"] {
        stockade(&format!("{fill} {option}"))
            .run()
            .fails("takes no secret");
    }
    stockade(fill).run().ok();
    for (option, name) in [
        ("--secret API_KEY@api.example.com", "API_KEY"),
        ("-e LISTED", "LISTED"),
    ] {
        let script = format!(
            "echo ${name} $0 | cut -c-9,40-48; {}",
            whoami(&format!("${name}"))
        );
        assert_eq!(
            stockade(&format!("do --from-pool warm {option} -- sh -c"))
                .args([&script, KEY])
                .run()
                .ok(),
            "stockade_stockade_\nwelcome"
        );
    }
    stockade("do --from-pool warm --secret API_KEY@other.test -- true")
        .run()
        .refused(runtime.target.tier(), "is for other.test");
    stockade("pool drain warm").run().ok();
}
