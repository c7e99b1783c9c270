//! Who picks a profile, and what it keeps.

use super::*;

const POLICY: &str = "
[gateway]
resolvers = ['203.0.113.53']
[tiers.standard]
pids_max = 99
[tiers.untrusted]
egress = ['example.com', 'other.test']
[profiles.web]
tier = 'standard'
user = '1000:1000'
egress = ['example.com', '*.example.com']
[profiles.plain]
tier = 'standard'
";

fn explain(command: Cmd, bundle: &Bundle) -> Value {
    command
        .args(["explain", "--format", "json", "--bundle"])
        .arg(bundle.write("x"))
        .run()
        .stdout
        .parse()
        .unwrap()
}

#[on(standard)]
fn a_flag_a_name_or_the_default_selects_a_profile_and_no_annotation_does(runtime: &Runtime) {
    runtime.policy(&format!("default_profile = 'plain'\n{POLICY}"));
    let bundle = Bundle::idle().annotate("dev.stockade.profile", "web");
    for (name, flags, profile) in [
        ("stockade-web", "", json!("web")),
        ("stockade", "--profile web", json!("web")),
        ("stockade", "", json!("plain")),
        ("stockade-standard", "", json!(null)),
    ] {
        let command = || runtime.called(name).args(flags.split_whitespace());
        let explained = explain(command(), &bundle);
        assert_eq!(
            (&explained["profile"], &explained["layers"]["pids"]),
            (&profile, &json!(99))
        );
        let container = runtime.launch(command().args(["run", "--detach"]), &bundle);
        assert_eq!(
            container.sh("id -u").ok(),
            if profile == "web" { "1000" } else { "65532" }
        );
        assert_eq!(
            container.state()["annotations"]["dev.stockade.profile"],
            profile
        );
        assert_eq!(
            container.call("verify", &["--format", "json"]).json()["profile"],
            profile
        );
        assert_eq!(runtime.audit().last().unwrap()["profile"], profile);
        assert!(
            runtime
                .cmd(["list"])
                .run()
                .ok()
                .ends_with(profile.as_str().unwrap_or("native"))
        );
    }
}

#[on(standard)]
fn an_unknown_profile_or_two_are_refused(runtime: &Runtime) {
    runtime.policy(POLICY);
    let run = |name, flags: &[&str]| {
        runtime
            .with_bundle(
                runtime.called(name).args(flags).arg("run"),
                &Bundle::sh("echo ran"),
            )
            .run()
    };
    run("stockade", &["--profile", "wbe"]).refused("profile", "Did you mean web?");
    run("stockade-wbe", &[]).refused("unknown", "Did you mean web?");
    run("stockade-web", &["--profile", "plain"]).refused("profiles", "both asked for");
}

#[on(standard)]
fn a_raised_profile_keeps_its_own_rules_and_gains_the_tiers(runtime: &Runtime) {
    let internet = Internet::new();
    runtime.policy(POLICY);
    let script = trying(&[
        ("both", "wget -qO- example.com"),
        ("profile", "wget -qO- api.example.com"),
        ("tier", "wget -qO- other.test"),
    ]);
    let bundle = internet.connect(Bundle::sh(&format!("echo uid=$(id -u)\n{script}")));
    let run = |bundle: &Bundle| {
        runtime
            .with_bundle(runtime.called("stockade-web").arg("run"), bundle)
            .run()
            .report()
    };
    run(&bundle).has(&[("both", "ok"), ("profile", "ok"), ("tier", "failed")]);
    let kept = [
        ("uid", "1000"),
        ("both", "ok"),
        ("profile", "failed"),
        ("tier", "failed"),
    ];
    run(&bundle.clone().annotate("dev.stockade.tier", "untrusted")).has(&kept);
    run(&bundle.annotate("dev.stockade.egress", "Example.com, other.test")).has(&kept);
}

#[on(standard)]
fn a_sandbox_has_only_loopback_unless_it_is_given_more_and_never_more_than_the_policy(
    runtime: &Runtime,
) {
    let internet = Internet::new();
    runtime.policy(&format!("default_profile = 'web'\n{POLICY}"));
    let script = trying(&[
        ("top", "curl -s example.com"),
        ("api", "curl -s api.example.com"),
    ]);
    let run = |options| {
        internet
            .sandbox(runtime.called("stockade"), options)
            .args(["sh", "-c", &script])
            .run()
    };
    for (options, top, api) in [
        ("", "failed", "failed"),
        ("--profile plain", "failed", "failed"),
        ("--profile web", "ok", "ok"),
        ("--profile web --allow none", "failed", "failed"),
        ("--allow api.example.com", "failed", "ok"),
    ] {
        run(options).report().has(&[("top", top), ("api", api)]);
    }
    for more in ["other.test", "example.com:22", "public", "203.0.113.10"] {
        internet
            .sandbox(runtime.called("stockade"), &format!("--allow {more}"))
            .arg("true")
            .run()
            .exits(125)
            .refused("[profiles.web]", more);
    }
}

#[on(standard)]
fn a_list_that_only_standard_has_gives_no_untrusted_profiles_sandbox_a_network(runtime: &Runtime) {
    let (internet, list) = (Internet::new(), "egress = ['example.com']");
    let script = trying(&[("top", "curl -s example.com")]);
    for (untrusted, profile, options, top) in [
        ("", "tier = 'untrusted'", "", "failed"),
        (
            "",
            "tier = 'standard'\negress = 'open'",
            " --tier untrusted",
            "failed",
        ),
        ("", "tier = 'untrusted'", " --allow example.com", "ok"),
        (list, "tier = 'untrusted'", "", "ok"),
        ("", "tier = 'standard'", "", "ok"),
    ] {
        let tiers = format!("[tiers.standard]\n{list}\n[tiers.untrusted]\n{untrusted}");
        runtime.policy(&format!(
            "[gateway]\nresolvers = ['203.0.113.53']\n{tiers}\n[profiles.a]\n{profile}"
        ));
        let sandbox =
            internet.sandbox(runtime.called("stockade"), &format!("--profile a{options}"));
        sandbox
            .args(["sh", "-c", &script])
            .run()
            .report()
            .has(&[("top", top)]);
    }
}

#[on(standard)]
fn setup_starts_a_policy_once_and_gives_each_profile_its_handler(runtime: &Runtime) {
    runtime.install(&programs::stockade(), "/absent".as_ref());
    std::fs::remove_file(runtime.path("policy.toml")).unwrap();
    let setup = |words: &[&str]| runtime.called("stockade").arg("setup").args(words).run();
    setup(&["policy", "--write"]).ok();
    assert_eq!(
        host::read(runtime.path("policy.toml")),
        setup(&["policy"]).ok()
    );
    let file = runtime.path("daemon.json");
    setup(&["docker", "--write", "--config", file.to_str().unwrap()]).ok();
    let handler = &host::read(file).parse::<Value>().unwrap()["runtimes"]["stockade-agent"]["path"];
    assert_eq!(
        std::fs::read_link(handler.as_str().unwrap())
            .unwrap()
            .as_os_str(),
        "stockade"
    );
    assert_contains(&setup(&["containerd"]).ok(), "runtimes.stockade-service]");
    assert_contains(
        &setup(&["kubernetes"]).ok(),
        "handler: stockade-agent\noverhead:\n  podFixed:\n    memory: 56Mi\n    cpu: 40m",
    );

    runtime.policy("# mine");
    setup(&["policy", "--write"]).fails("there is a policy already");
    assert_contains(&host::read(runtime.path("policy.toml")), "# mine");
}
