//! `state`, `list`, `ps`, `features` and `spec`.

use crate::support::*;

#[on(trusted, standard, runsc, runc)]
fn state_has_the_fields_that_engines_read(runtime: &Runtime) {
    let bundle = Bundle::idle().annotate("example.key", "value");
    let container = runtime.start(&bundle);
    let state = container.state();
    assert!(state["ociVersion"].as_str().unwrap().starts_with("1."));
    assert_eq!(
        (&state["id"], &state["pid"]),
        (&json!(container.id), &json!(container.pid))
    );
    assert_eq!(state["bundle"], json!(bundle.folder()));
    assert_eq!(state["rootfs"], json!(bundle.rootfs()));
    assert_eq!(state["annotations"]["example.key"], "value");
    humantime::parse_rfc3339(state["created"].as_str().unwrap()).unwrap();

    container.kill("KILL").ok();
    container.wait();
    assert_eq!(container.state()["pid"], 0);
}

#[on(trusted, standard, runsc, runc)]
fn ps_lists_pids_as_json_even_after_the_end(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let pids = container.call("ps", &["--format", "json"]).json();
    assert!(
        pids.as_array().unwrap().contains(&json!(container.pid)),
        "{pids}"
    );
    container.kill("KILL").ok();
    container.wait();
    container.call("ps", &[]).ok();
}

#[on(trusted, runc)]
fn list_shows_a_table_or_ids_or_json(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let (first, second) = (runtime.start(&bundle), runtime.create(&bundle));
    let list = |flags: &[&str]| runtime.cmd(["list"]).args(flags).run();
    assert_eq!(list(&["-q"]).ok(), format!("{}\n{}", first.id, second.id));

    let table = list(&[]).ok();
    assert_eq!(table, list(&["--format", "table"]).ok());
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    assert_eq!(
        rows[0][..6],
        ["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"]
    );
    let folder = bundle.folder().to_str().unwrap();
    assert_eq!(
        rows[1][..4],
        [&first.id, &first.pid.to_string(), "running", folder]
    );
    assert_eq!((rows[2][2], rows[2][5]), ("created", "root"));

    // Scripts match this text, so its order matters.
    let (id, pid, rootfs) = (&first.id, first.pid, bundle.rootfs());
    let fields = format!(
        r#","id":"{id}","pid":{pid},"status":"running","bundle":"{folder}","rootfs":{rootfs:?},"created":"#
    );
    let json = list(&["-f", "json"]);
    assert!(json.ok().starts_with(r#"[{"ociVersion":"#), "{json}");
    assert_contains(&json.stdout, &fields);
    assert_eq!(json.json()[1]["owner"], "root");
    list(&["--format", "yaml"]).fails("format");
}

#[on(trusted, runc)]
fn list_of_no_containers_is_empty_but_a_mistyped_root_is_an_error(runtime: &Runtime) {
    runtime
        .cmd(["list"])
        .run()
        .fails("no such file or directory");
    std::fs::create_dir(runtime.root()).unwrap();
    assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), "");
    assert_eq!(runtime.cmd(["list", "--format", "json"]).run().ok(), "null");
}

#[on(trusted, runc)]
fn ps_shows_only_the_containers_processes_and_takes_options_for_ps(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("echo up; exec sleep 3600"));
    container.wait_for("up");
    let process = container.exec_detached(&[], &["sleep", "3601"]);
    let table = container.call("ps", &[]).ok();
    assert!(
        table.starts_with("UID") && table.lines().count() == 3,
        "{table}"
    );
    assert_contains(&table, &process.pid.to_string());
    assert_contains(
        &container.cmd("ps", &[]).args(["-e", "-x"]).run().ok(),
        "STAT",
    );
}

#[on(trusted, runc)]
fn spec_writes_a_config_that_runs_and_never_overwrites_one(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let spec = runtime.cmd(["spec", "--bundle"]).arg(bundle.folder());
    spec.clone().run().ok();
    spec.run().fails("exists");
    let terminal = Terminal::open();
    let run = runtime
        .cmd(["run", &runtime.new_id()])
        .in_folder(bundle.folder());
    let mut running = run.spawn_on(&terminal);
    terminal.screen.wait_for("# ");
    terminal.send("exit 4\n");
    running.wait().exits(4);
}

#[on(trusted, runc)]
fn features_names_what_engines_look_for(runtime: &Runtime) {
    let features = runtime.cmd(["features"]).run().json();
    assert_eq!(features["ociVersionMin"], "1.0.0");
    assert_eq!(
        features["linux"]["mountExtensions"]["idmap"]["enabled"],
        true
    );
    for (list, entry) in [
        ("/hooks", "startContainer"),
        ("/mountOptions", "rro"),
        ("/linux/namespaces", "user"),
        ("/linux/capabilities", "CAP_BPF"),
        ("/linux/seccomp/actions", "SCMP_ACT_NOTIFY"),
        ("/linux/seccomp/supportedFlags", "SECCOMP_FILTER_FLAG_LOG"),
    ] {
        let entries = features.pointer(list).and_then(Value::as_array);
        assert!(
            entries.is_some_and(|all| all.contains(&json!(entry))),
            "{entry} in {list}"
        );
    }
}

#[test]
fn spec_writes_the_same_settings_as_runc() {
    require!(Target::Runc.obstacle().is_none(), "runc is missing");
    for flags in [&[][..], &["--rootless"]] {
        let [ours, theirs] = [Target::Trusted, Target::Runc].map(|target| {
            let runtime = Runtime::new(target);
            let spec = runtime.cmd(["spec"]).args(flags);
            spec.in_folder(runtime.path("")).run().ok();
            let mut config: Value = host::read(runtime.path("config.json")).parse().unwrap();
            config["hostname"].take();
            config["ociVersion"].take();
            // Stockade masks more, which its tiers' tests cover.
            config["linux"]["maskedPaths"].take();
            config
        });
        assert_eq!(ours, theirs);
    }
}
