//! Each names its cause, and none shows the value.

use super::*;

#[on(standard)]
fn a_bad_secret_is_refused_before_anything_runs(runtime: &Runtime) {
    let refusal = |options: &str, value: Option<&str>, cause: &str| {
        let command = runtime
            .cmd(["do"])
            .args(options.split(' '))
            .args(["--", "echo", "ran"]);
        let output = value
            .into_iter()
            .fold(command, |command, it| command.env("API_KEY", it))
            .run();
        output.exits(125).fails(cause);
        assert!(
            output.stdout.is_empty() && !output.stderr.contains("Canary"),
            "{output}"
        );
    };
    refusal(OPTIONS, None, "the variable API_KEY is not set");
    refusal(OPTIONS, Some(""), "is empty");
    for (value, cause) in [
        ("Canary\n", "line break"),
        ("Canary\r\nX-Evil: 1", "line break"),
        ("Canary ", "space"),
        ("Canary\u{e9}", "ASCII"),
        ("Canary\x7f", "ASCII"),
        ("Can", "long"),
        (&"Canary".repeat(1400), "long"),
        ("sandbox", "host name"),
    ] {
        refusal(OPTIONS, Some(value), cause);
    }
    let secret = "--secret API_KEY@api.example.com";
    refusal(secret, Some(KEY), "only behind an egress list");
    refusal(
        &format!("{secret} --allow other.test"),
        Some(KEY),
        "the secret API_KEY is for api.example.com",
    );
    refusal(
        &format!("{secret}:8443 --allow api.example.com"),
        Some(KEY),
        "is for api.example.com:8443",
    );
    refusal(&format!("{secret} --tier trusted"), Some(KEY), "refused");
    for mistake in [
        format!("{KEY}@api.example.com"),
        format!("API_KEY={KEY}@api.example.com"),
        "Canary_1@api.example.com".into(),
        KEY.into(),
    ] {
        refusal(&format!("--secret {mistake}"), Some(KEY), "--secret");
    }
    assert!(!host::read(runtime.path("audit.jsonl")).contains("Canary"));
}

#[on(standard)]
fn open_egress_a_bad_annotation_and_a_bad_policy_are_refusals_and_one_without_the_variable_runs(
    runtime: &Runtime,
) {
    let without =
        Bundle::sh("echo ran").annotate("dev.stockade.secrets", "API_KEY@api.example.com");
    let trusted = Runtime::new(Target::Trusted);
    assert_eq!(
        [runtime.run(&without).ok(), trusted.run(&without).ok()],
        ["ran"; 2]
    );
    let with = without.push("/process/env", format!("API_KEY={KEY}"));
    runtime
        .run(&with)
        .refused("standard", "only behind an egress list");
    trusted
        .run(&with)
        .refused("trusted", "can't keep API_KEY a secret");
    runtime
        .tier_policy("egress_deny = ['other.test']")
        .run(&with)
        .refused("standard", "only behind an egress list");
    runtime
        .tier_policy("egress = ['public']\negress_deny = ['api.example.com']")
        .run(&with)
        .refused("standard", "is for api.example.com");
    runtime
        .tier_policy(&format!("{HOSTS}\n[gateway]\nca_file = '/etc/passwd'"))
        .run(&with)
        .refused("standard", "has no certificate");
    for keys in [
        format!("secrets = ['API_KEY={KEY}']"),
        format!("secrets = {{API_KEY = '{KEY}'}}"),
    ] {
        assert!(
            !runtime
                .tier_policy(&keys)
                .run(&with)
                .fails("tiers.standard.secrets")
                .stderr
                .contains("Canary")
        );
    }
    runtime
        .policy("")
        .run(&with.annotate("dev.stockade.secrets", "A@a.test,B@b.test"))
        .refused("standard", "with spaces between them");
}

#[on(standard)]
fn an_exec_cannot_bring_a_secret_that_its_container_started_without(runtime: &Runtime) {
    runtime.tier_policy("secrets = ['API_KEY@api.example.com']");
    let (container, lasting) = (runtime.start(&Bundle::idle()), runtime.sandbox(""));
    let entry = format!("API_KEY={KEY}");
    container
        .cmd("exec", &["-e", &entry])
        .arg("env")
        .run()
        .refused("standard", "started without");
    lasting
        .cmd("exec", ["-e", &entry, "--", "env"])
        .run()
        .refused("standard", "started without");
    assert_contains(
        &lasting
            .cmd("exec", ["-e", &format!("MY_{entry}"), "--", "env"])
            .run()
            .ok(),
        KEY,
    );
}
