use super::*;

fn explain(runtime: &Runtime, bundle: &Bundle) -> Cmd {
    runtime
        .cmd(["explain", "--bundle"])
        .arg(bundle.write(&runtime.new_id()))
}

#[on(trusted, standard, runsc, microvm)]
fn explain_and_the_audit_log_agree_with_a_probe_inside(runtime: &Runtime) {
    // Landlock denies a device node with EACCES, before the lack of a capability gives EPERM.
    let script = "probe report ids capabilities; probe try userns; probe fork 60; \
                      echo device=$(mknod /dev/shm/full c 1 7 2>&1)";
    let bundle = Bundle::sh(script).set("/linux/resources/pids/limit", 40);
    let explained = findings(explain(runtime, &bundle), 0);
    let call = findings(explain(runtime, &bundle).args(["--syscall", "unshare"]), 0);
    let inside = runtime.run(&bundle).report();

    let line = &logged(runtime, "create")[0];
    for key in ["tier", "backend", "layers", "changes", "relaxations"] {
        assert_eq!(line[key], explained[key], "{key}");
    }
    assert_eq!(line["tier"], runtime.target.tier());
    assert_eq!(line["backend"], runtime.target.backend());
    let layers = &line["layers"];
    assert_eq!(layers["uid"], inside.number("uid"));
    assert_eq!(layers["gid"], inside.number("gid"));
    let bounding = u64::from_str_radix(&inside["cap.bounding"], 16).unwrap();
    assert_eq!(
        layers["capabilities"].as_array().unwrap().len(),
        bounding.count_ones() as usize
    );
    assert_eq!(layers["no_new_privs"], &inside["no_new_privs"] == "1");
    assert_eq!(layers["seccomp"], &inside["seccomp"] == "2");
    assert_eq!(
        layers["landlock"],
        inside["device"].contains("Permission denied")
    );
    assert_eq!(layers["pids"], 40);
    assert!((30..40).contains(&inside.number("forked")), "{inside:?}");
    let cases = call["syscall"]["cases"].as_array().unwrap();
    assert_eq!(
        cases.iter().all(|case| case["action"] == "allow"),
        &inside["userns"] == "ok"
    );
}

#[on(trusted, standard, runsc, microvm)]
fn explain_makes_nothing_and_runs_no_hook(runtime: &Runtime) {
    let mark = runtime.path("hook-ran");
    let bundle = Bundle::idle().hook("createRuntime", &format!("touch {}", mark.display()));
    assert_contains(&explain(runtime, &bundle).run().ok(), runtime.target.tier());
    for path in [mark, runtime.root(), runtime.path("audit.jsonl")] {
        assert!(!path.exists(), "{path:?} was made");
    }
}

#[on(standard, runsc, microvm)]
fn explain_gives_the_refusal_that_create_gives(runtime: &Runtime) {
    let bundle = Bundle::idle().without_namespace("pid");
    let explained = findings(explain(runtime, &bundle), 1);
    assert_eq!(explained["tier"], runtime.target.tier());
    let refusal = explained["refusal"].as_str().unwrap();
    runtime.run(&bundle).refused(runtime.target.tier(), refusal);
    assert_contains(&explain(runtime, &bundle).run().exits(1).stdout, "refused");
}

#[on(runsc)]
fn explain_knows_what_the_backend_can_not_run(runtime: &Runtime) {
    let explained = findings(explain(runtime, &Bundle::idle().user_namespace(100_000)), 1);
    assert_mentions(&explained["refusal"], "user namespace");
}

#[on(runsc)]
fn explain_says_why_a_layer_will_not_apply(runtime: &Runtime) {
    let explained = findings(explain(runtime, &Bundle::idle()), 0);
    assert_mentions(
        &item(&explained["not_applied"], "layer", "landlock")["reason"],
        "gVisor",
    );
}

#[on(standard)]
fn explain_names_the_source_of_the_tier_each_change_and_each_relaxation(runtime: &Runtime) {
    runtime.tier_policy("pids_max = 1000");
    let bundle = Bundle::idle().annotate("dev.stockade.tier", "standard");
    let command = runtime
        .called("stockade")
        .args(["explain", "--tier", "trusted", "-b"]);
    let explained = findings(command.arg(bundle.write("unused")), 0);
    assert_mentions(&explained["tier_source"], "annotation");
    assert_mentions(&explained["relaxations"][0], "pids_max");
    assert_mentions(
        &item(&explained["changes"], "field", "process.capabilities")["reason"],
        "standard",
    );
}

#[on(standard)]
fn explain_names_the_profile_that_decides_a_call(runtime: &Runtime) {
    let rule = json!({"names": ["mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    let bundle = Bundle::idle().set("/linux/seccomp", profile);
    let ask = |name| explain(runtime, &bundle).args(["--syscall", name]);
    let decided = |name| findings(ask(name), 0)["syscall"]["cases"][0].clone();
    assert_eq!(
        decided("mkdirat"),
        json!({"conditions": [], "action": "errno EACCES", "profile": "the bundle"})
    );
    assert_eq!(decided("bpf")["profile"], "seccomp/standard.json");
    assert_eq!(decided("read")["action"], "allow");
    ask("mkdirta").run().fails("mkdirta");
}

#[on(standard)]
fn explain_reports_a_bad_policy_an_unknown_tier_and_an_unwritable_log(runtime: &Runtime) {
    let refusal = |bundle: &Bundle| findings(explain(runtime, bundle), 1)["refusal"].clone();
    assert_mentions(
        &refusal(&Bundle::idle().annotate("dev.stockade.tier", "best")),
        "unknown",
    );
    runtime.policy("colour = 1");
    assert_mentions(&refusal(&Bundle::idle()), "colour");
    runtime.policy("audit_log = '/dev/null/log'");
    assert_mentions(&refusal(&Bundle::idle()), "audit log");
}

#[on(standard)]
fn a_table_has_colour_only_on_a_terminal_and_never_a_workloads_controls(runtime: &Runtime) {
    let bundle = in_pod(Bundle::idle(), HOSTILE_NAME);
    assert_harmless(&explain(runtime, &bundle).run().ok());
    assert_harmless(
        &explain(runtime, &bundle)
            .args(["--format", "json"])
            .run()
            .ok(),
    );
    let terminal = Terminal::open();
    let command = explain(runtime, &bundle)
        .env("TERM", "xterm")
        .env("NO_COLOR", "");
    command.spawn_on(&terminal).wait().exits(0);
    assert!(!terminal.screen.wait_for("\x1b[32myes").contains("\x1b[2J"));
}
