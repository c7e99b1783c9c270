//! Global options, logs and help.

use crate::support::*;

/// containerd shows the last error in this log as the reason for a failure.
#[on(trusted, runc)]
fn an_error_reaches_the_json_log_and_stderr(runtime: &Runtime) {
    let log = runtime.path("log.json");
    let state = runtime
        .cmd(["--log-format", "json", "--log"])
        .arg(&log)
        .args(["state", "absent"]);
    state.run().exits(1).fails("container does not exist");
    let entry: Value = host::read(log).parse().unwrap();
    assert_eq!(entry["level"], "error");
    assert_contains(entry["msg"].as_str().unwrap(), "container does not exist");
    assert!(entry["time"].is_string());
}

#[on(trusted, runc)]
fn debug_lines_go_to_the_log_or_else_to_stderr(runtime: &Runtime) {
    let (bundle, log) = (Bundle::sh("true"), runtime.path("log"));
    let run = |options: Cmd| runtime.with_bundle(options.arg("run"), &bundle).run();
    assert_contains(
        &run(runtime.cmd(["--debug"])).exits(0).stderr,
        "level=debug",
    );
    assert_eq!(
        run(runtime.cmd(["--debug", "--log"]).arg(&log))
            .exits(0)
            .stderr,
        ""
    );
    assert_contains(&host::read(&log), "level=debug");

    let container = runtime.start(&Bundle::idle());
    let exec = runtime.cmd([
        "--debug",
        "--log-format=json",
        "exec",
        &container.id,
        "true",
    ]);
    assert_contains(&exec.run().exits(0).stderr, r#""level":"debug""#);
}

#[on(trusted, runc)]
fn a_bad_global_option_is_an_error(runtime: &Runtime) {
    runtime
        .cmd(["--log-format", "xml", "features"])
        .run()
        .exits(1)
        .fails("xml");
    runtime.cmd(["--rootless", "maybe", "list"]).run().exits(1);
    runtime
        .cmd(["--novel", "features"])
        .run()
        .exits(1)
        .fails("novel");
    runtime.cmd(["novel"]).run().fails("novel");
    runtime.cmd(["--rootless=false", "features"]).run().ok();
}

#[on(trusted)]
fn a_mistake_in_the_options_exits_with_the_commands_own_failure_status(runtime: &Runtime) {
    for (line, status) in [
        ("do --novel true", 125),
        ("--novel do true", 125),
        ("--log-format xml do true", 125),
        ("--profile exec do --novel true", 125),
        ("sandbox exec --novel box true", 125),
        ("--novel sandbox exec box true", 125),
        ("exec --novel box true", 255),
        ("exec", 255),
        ("sandbox list --novel", 1),
        ("state --novel exec", 1),
        ("novel exec", 1),
    ] {
        runtime.cmd(line.split(' ')).run().exits(status);
    }
}

/// runc's parser is Go's: a later value wins, and a switch may be given one.
#[on(trusted, runc)]
fn options_may_be_repeated_and_switches_may_have_values(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let other = runtime.cmd(["--root"]).arg(runtime.path("other"));
    other
        .args(["state", &container.id])
        .run()
        .fails("container does not exist");
    runtime
        .cmd(["--debug=false", "delete", "--force=false", &container.id])
        .run()
        .fails("not stopped");
    container.call("delete", &["--force=true"]).ok();
}

#[on(trusted, runc)]
fn the_version_has_the_lines_that_docker_parses(runtime: &Runtime) {
    for flag in ["--version", "-v"] {
        let text = runtime.cmd([flag]).run().ok();
        assert_eq!(text.split_whitespace().nth(1), Some("version"), "{text}");
        assert_contains(&text, "\nspec: 1.");
    }
}

#[on(trusted, runc)]
fn every_command_has_help(runtime: &Runtime) {
    assert_contains(&runtime.cmd(["--help"]).run().ok(), "--systemd-cgroup");
    let verbs = "checkpoint create delete events exec features kill list pause ps \
                     resume run spec start state update";
    for verb in verbs.split(' ') {
        assert_contains(&runtime.cmd([verb, "-h"]).run().ok(), verb);
    }
}
