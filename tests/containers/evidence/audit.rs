use std::fs;

use super::*;

#[on(trusted, standard, runsc)]
fn a_containers_life_is_recorded_without_its_secrets(runtime: &Runtime) {
    let bundle = in_pod(
        Bundle::new(["sh", "-c", "sleep 3600", "secret-argument"]),
        "worker",
    )
    .push("/process/env", "TOKEN=secret-value");
    let container = runtime.start(&bundle);
    let exec = container.cmd("exec", &["--user", "1000:1000", "--env", "KEY=secret-key"]);
    exec.args(["echo", "secret-word"]).run().ok();
    container.call("update", &["--pids-limit", "30"]).ok();
    let id = container.id.clone();
    drop(container);

    assert_eq!(events(runtime), ["create", "exec", "update", "delete"]);
    let lines = runtime.audit();
    for line in &lines {
        assert_eq!((&line["version"], &line["id"]), (&json!(1), &json!(id)));
        assert_eq!(line["tier"], runtime.target.tier());
        assert_eq!(line["backend"], runtime.target.backend());
        assert_eq!(
            (&line["pod"]["name"], &line["pod"]["container"]),
            (&json!("worker"), &json!("tool"))
        );
    }
    assert_eq!(lines[1]["layers"]["uid"], 1000);
    assert_eq!(lines[2]["resources"], json!({"pids": {"limit": 30}}));
    assert_eq!(lines[2]["layers"]["pids"], 30);
    assert!(!host::read(runtime.path("audit.jsonl")).contains("secret"));
}

#[on(trusted, standard, runsc)]
fn list_and_state_show_the_tier_and_the_backend(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle().annotate("dev.stockade.backend", "forged"));
    let expected = [runtime.target.tier(), runtime.target.backend()];
    let annotations = &container.state()["annotations"];
    assert_eq!(
        [
            &annotations["dev.stockade.tier"],
            &annotations["dev.stockade.backend"]
        ],
        expected
    );
    let list = runtime.cmd(["list"]).run().ok();
    let rows: Vec<Vec<&str>> = list
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    assert_eq!(
        rows[0],
        [
            "ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER", "TIER", "BACKEND"
        ]
    );
    assert_eq!(rows[1][6..], expected);
}

#[on(trusted, standard, runsc, microvm)]
fn an_oom_kill_is_recorded(runtime: &Runtime) {
    let bundle = Bundle::probe("hog 400").set(
        "/linux/resources/memory",
        json!({"limit": 64 << 20, "swap": 64 << 20}),
    );
    runtime.run(&bundle).exits(137);
    let line = &logged(runtime, "delete")[0];
    assert_eq!(
        (&line["exit_status"], &line["oom_killed"]),
        (&json!(137), &json!(true))
    );
}

#[on(runsc)]
fn the_exit_status_that_a_monitor_saw_is_recorded(runtime: &Runtime) {
    runtime.start(&Bundle::sh("exit 7")).wait().exits(7);
    let line = &logged(runtime, "delete")[0];
    assert_eq!(
        (&line["exit_status"], &line["oom_killed"]),
        (&json!(7), &json!(false))
    );
}

#[on(standard)]
fn the_exit_status_of_a_kept_run_is_recorded_at_its_delete(runtime: &Runtime) {
    runtime
        .run_cmd(&Bundle::sh("exit 7"), &["--keep"])
        .run()
        .exits(7);
    runtime
        .cmd(["delete", &runtime.cmd(["list", "-q"]).run().ok()])
        .run()
        .ok();
    assert_eq!(logged(runtime, "delete")[0]["exit_status"], 7);
}

#[on(standard)]
fn refusals_are_recorded_even_for_a_policy_with_a_mistake(runtime: &Runtime) {
    runtime
        .run(&Bundle::idle().without_namespace("pid"))
        .fails("refused");
    runtime.tier_policy("pids_maximum = 5");
    runtime
        .run(&in_pod(Bundle::idle(), "worker"))
        .fails("refused");
    assert_eq!(events(runtime), ["refusal", "refusal"]);
    let lines = runtime.audit();
    assert_eq!(lines[0]["tier"], "standard");
    assert_mentions(&lines[0]["reason"], "pid namespace");
    assert_mentions(&lines[1]["reason"], "pids_maximum");
    assert_eq!(lines[1]["pod"]["name"], "worker");
}

#[on(standard)]
fn a_policy_that_others_can_write_does_not_choose_the_log(runtime: &Runtime) {
    host::set_mode(runtime.path("policy.toml"), 0o666);
    runtime.run(&Bundle::idle()).fails("refused");
    assert!(!runtime.path("audit.jsonl").exists());
}

#[on(standard)]
fn a_workloads_text_stays_text(runtime: &Runtime) {
    runtime
        .run(&in_pod(Bundle::new(["true"]), HOSTILE_NAME))
        .ok();
    assert_harmless(&host::read(runtime.path("audit.jsonl")));
    assert_eq!(events(runtime), ["create", "delete"]);
    assert_eq!(runtime.audit()[0]["pod"]["name"], HOSTILE_NAME);
}

#[on(standard)]
fn long_lines_of_concurrent_runtimes_do_not_interleave(runtime: &Runtime) {
    let bundles = [(); 12].map(|()| in_pod(Bundle::new(["true"]), &"n".repeat(100_000)));
    let runs = bundles
        .each_ref()
        .map(|bundle| runtime.run_cmd(bundle, &[]).spawn());
    for mut run in runs {
        run.wait().ok();
    }
    assert_eq!(
        (logged(runtime, "create").len(), runtime.audit().len()),
        (12, 24)
    );
}

#[on(standard)]
fn the_log_can_be_rotated_under_a_running_container(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    fs::rename(runtime.path("audit.jsonl"), runtime.path("audit.jsonl.1")).unwrap();
    drop(container);
    assert_eq!(events(runtime), ["delete"]);
    assert_eq!(host::read(runtime.path("audit.jsonl.1")).lines().count(), 1);
}

#[on(standard)]
fn a_line_torn_by_a_crash_does_not_spoil_the_next(runtime: &Runtime) {
    host::write(runtime.path("audit.jsonl"), "{\"version\":1,\"ti", 0o600);
    runtime.run(&Bundle::new(["true"])).ok();
    let log = host::read(runtime.path("audit.jsonl"));
    let parsed: Vec<bool> = log
        .lines()
        .map(|line| line.parse::<Value>().is_ok())
        .collect();
    assert_eq!(parsed, [false, true, true]);
}

#[on(standard)]
fn a_full_disk_refuses_the_workload_and_leaves_only_whole_lines(runtime: &Runtime) {
    let folder = runtime.path("disk");
    fs::create_dir(&folder).unwrap();
    let disk = host::Mount::new(&["-t", "tmpfs", "-o", "size=128k", "tmpfs"], folder);
    let (log, filler) = (disk.0.join("log"), disk.0.join("filler"));
    runtime.policy(&format!("audit_log = {log:?}"));
    fs::write(&filler, [0; 64 << 10]).unwrap();
    let bundle = in_pod(Bundle::new(["echo", "ran"]), &"n".repeat(80_000));
    runtime.run(&bundle).refused("standard", "no space left");
    fs::remove_file(filler).unwrap();
    runtime.run(&Bundle::new(["true"])).ok();
    let event = |line: &str| line.parse::<Value>().unwrap()["event"].clone();
    assert_eq!(
        Vec::from_iter(host::read(log).lines().map(event)),
        ["create", "delete"]
    );
}

#[on(standard)]
fn an_unwritable_log_refuses_before_any_hook_runs(runtime: &Runtime) {
    let (mark, fifo) = (runtime.path("hook-ran"), runtime.path("fifo"));
    let script = format!("touch {}", mark.display());
    let bundle = Bundle::new(["echo", "ran"])
        .hook("prestart", &script)
        .hook("poststop", &script);
    for log in ["/dev/full", "/dev/null/log", "/tmp"] {
        runtime.policy(&format!("audit_log = {log:?}"));
        runtime.run(&bundle).refused("standard", "audit log");
        assert!(!mark.exists(), "a hook ran with the log at {log}");
    }
    Cmd::new("mkfifo").arg(&fifo).run().ok();
    runtime.policy(&format!("audit_log = {fifo:?}"));
    runtime
        .run(&Bundle::new(["echo", "ran"]))
        .refused("standard", "audit log");
    let trusted = runtime.called("stockade-trusted").arg("run");
    assert_eq!(runtime.with_bundle(trusted, &bundle).run().ok(), "ran");
    assert!(mark.exists());
}

#[on(standard)]
fn without_its_log_a_container_takes_no_exec_and_can_still_be_removed(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    fs::remove_file(runtime.path("audit.jsonl")).unwrap();
    fs::create_dir(runtime.path("audit.jsonl")).unwrap();
    container.sh("echo ran").refused("standard", "audit log");
    container
        .call("update", &["--pids-limit", "30"])
        .refused("standard", "audit log");
    container.kill("KILL").ok();
    container.wait().exits(137);
    container.call("delete", &[]).ok();
}

#[on(standard)]
fn an_ordinary_users_log_is_in_their_state_folder(runtime: &Runtime) {
    let home = runtime.path("home");
    fs::create_dir(&home).unwrap();
    host::set_mode(&home, 0o777);
    let user = Cmd::new("setpriv").args(["--reuid=1000", "--regid=1000", "--clear-groups"]);
    let command = Cmd::new(programs::stockade())
        .args(["do", "--tier", "best", "true"])
        .under(user);
    command
        .env("XDG_STATE_HOME", &home)
        .env("XDG_RUNTIME_DIR", &home)
        .run()
        .fails("refused");
    assert_contains(
        &host::read(home.join("stockade/audit.jsonl")),
        "\"refusal\"",
    );
}
