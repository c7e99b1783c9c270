//! `create`, `start`, `run`, `pause`, `resume` and `delete`.

use std::fs;

use crate::support::{host::Signal, *};

#[on(trusted, standard, runsc, runc)]
fn run_passes_on_output_and_the_exit_status(runtime: &Runtime) {
    let output = runtime.run(&Bundle::sh("echo out; echo err >&2; exit 42").engine_seccomp());
    output.exits(42);
    assert_eq!((&*output.stdout, &*output.stderr), ("out\n", "err\n"));
}

#[on(trusted, standard, runsc, runc)]
fn a_container_is_created_then_running_then_stopped(runtime: &Runtime) {
    let bundle = Bundle::sh("touch /out/ran; read line; exit 7").volume("out", &[]);
    let container = runtime.create(&bundle);
    assert_eq!(container.status(), "created");
    assert_eq!(container.state()["pid"], container.pid);
    assert!(!bundle.path("out/ran").exists());

    container.call("start", &[]).ok();
    assert_eq!(container.status(), "running");
    wait_until("the workload runs", || bundle.path("out/ran").exists());
    container
        .call("start", &[])
        .fails("cannot start an already running container");

    container.io.send("\n");
    container.wait().exits(7);
    assert_eq!(container.status(), "stopped");
    container
        .call("start", &[])
        .fails("cannot start a container that has stopped");
    container.call("delete", &[]).ok();
    container
        .call("state", &[])
        .fails("container does not exist");
}

#[on(trusted, standard, runsc, runc)]
fn a_detached_run_returns_while_the_workload_runs(runtime: &Runtime) {
    let bundle = Bundle::sh("echo up; exec sleep 3600");
    let container = runtime.launch(runtime.cmd(["run", "--detach"]), &bundle);
    container.wait_for("up");
    assert_eq!(container.status(), "running");
}

#[on(trusted, standard, runsc, runc)]
fn keep_leaves_the_stopped_container_to_be_deleted(runtime: &Runtime) {
    let (bundle, id) = (Bundle::sh("exit 3"), runtime.new_id());
    runtime
        .cmd(["run", "--keep", &id])
        .in_folder(bundle.write(&id))
        .run()
        .exits(3);
    assert_eq!(
        runtime.cmd(["state", &id]).run().json()["status"],
        "stopped"
    );
    runtime.cmd(["delete", &id]).run().ok();
}

#[on(trusted, standard, runsc, runc)]
fn the_config_is_never_edited_nor_read_after_create(runtime: &Runtime) {
    let bundle = Bundle::sh("echo first");
    let container = runtime.create(&bundle);
    let after_create = host::read(bundle.path("config.json"));
    bundle.write(&container.id);
    assert_eq!(after_create, host::read(bundle.path("config.json")));
    bundle.args(["echo", "second"]).write(&container.id);
    container.call("start", &[]).ok();
    assert_eq!(container.wait().ok(), "first");
}

#[on(trusted, standard, runsc, runc)]
fn a_second_container_with_the_same_id_fails_and_harms_nothing(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let container = runtime.start(&bundle);
    container
        .cmd("create", &[])
        .in_folder(bundle.folder())
        .run()
        .fails("already exists");
    container.exec(["true"]).ok();
}

#[on(trusted, standard, runsc, runc)]
fn delete_takes_a_created_container_but_a_running_one_only_by_force(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let created = runtime.create(&bundle);
    created.call("delete", &[]).ok();
    assert_ne!(created.wait().code, 0);

    let running = runtime.start(&bundle);
    running.call("delete", &[]).fails("not stopped");
    assert_eq!(running.status(), "running");
    running.call("delete", &["--force"]).ok();
    running.wait().exits(137);
}

#[on(trusted, standard, runsc, runc)]
fn a_paused_container_makes_no_progress_until_it_is_resumed(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("echo up; read word; echo $word; sleep 3600"));
    container.wait_for("up");
    container.call("resume", &[]).fails("container not paused");
    container.call("pause", &[]).ok();
    container.io.send("woken\n");
    assert_eq!(container.status(), "paused");
    container
        .exec(["true"])
        .exits(255)
        .fails("cannot exec in a paused container");
    assert_eq!(container.io.stdout.text(), "up\n");
    container.call("resume", &[]).ok();
    assert_eq!(container.status(), "running");
    container.wait_for("woken");
}

#[on(trusted, standard, runsc, runc)]
fn delete_by_force_removes_a_paused_container(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    container.call("pause", &[]).ok();
    container.call("delete", &["--force"]).ok();
    runtime.assert_nothing_left();
}

/// Docker turns these texts into its exit codes 127 and 126.
#[on(trusted, standard, runsc, runc)]
fn a_program_that_cannot_run_fails_create_in_the_words_that_engines_match(runtime: &Runtime) {
    for (program, words) in [
        ("absent", "executable file not found"),
        ("/bin/absent", "no such file or directory"),
        ("/etc/group", "permission denied"),
        ("/etc", "is a directory"),
    ] {
        let create = runtime.with_bundle(runtime.cmd(["create"]), &Bundle::new([program]));
        create.run().exits(1).fails(words).fails(program);
        runtime.assert_nothing_left();
    }
}

#[on(trusted, standard, runsc, runc)]
fn a_missing_interpreter_is_reported_once(runtime: &Runtime) {
    let bundle = Bundle::new(["/script"]).file("/script", "#!/absent\n", 0o755);
    let output = runtime.run(&bundle);
    output.fails("exec /script: no such file or directory");
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
}

#[on(trusted, standard, runsc, runc)]
fn a_pid_file_that_cannot_be_written_leaves_no_container(runtime: &Runtime) {
    let create = runtime.cmd(["create", "--pid-file", "/absent/pid"]);
    runtime
        .with_bundle(create, &Bundle::idle())
        .run()
        .fails("no such file or directory");
}

#[on(trusted, standard, runsc)]
fn delete_by_force_cleans_up_after_a_create_that_was_killed(runtime: &Runtime) {
    let bundle = Bundle::idle().hook("createRuntime", "echo $$ >hook; exec sleep 3600");
    let id = runtime.new_id();
    let mut create = runtime
        .cmd(["create", &id])
        .in_folder(bundle.write(&id))
        .spawn();
    let hook = poll(|| {
        fs::read_to_string(bundle.path("hook"))
            .ok()?
            .trim()
            .parse()
            .ok()
    });
    let hook = hook.expect("the hook never ran");
    create.signal(Signal::SIGKILL);
    create.wait();
    if host::is_alive(hook) {
        host::kill(hook, Signal::SIGKILL);
    }
    runtime.cmd(["delete", "--force", &id]).run().ok();
}

#[on(trusted, runc)]
fn an_unknown_id_does_not_exist_except_for_delete_by_force(runtime: &Runtime) {
    for verb in ["state", "start", "kill", "delete", "pause", "resume", "ps"] {
        runtime
            .cmd([verb, "absent"])
            .run()
            .exits(1)
            .fails("container does not exist");
        assert_ne!(runtime.cmd([verb]).run().code, 0);
    }
    runtime
        .cmd(["exec", "absent", "true"])
        .run()
        .exits(255)
        .fails("container does not exist");
    runtime.cmd(["delete", "--force", "absent"]).run().ok();
}

#[on(trusted, runc)]
fn relative_paths_on_the_command_line_start_from_the_callers_folder(runtime: &Runtime) {
    let (bundle, id) = (Bundle::sh("true"), runtime.new_id());
    fs::create_dir(bundle.write(&id).join("caller")).unwrap();
    let run = runtime.cmd(["run", "-b", "..", "--pid-file", "pid", &id]);
    run.in_folder(bundle.path("caller")).run().ok();
    assert!(
        host::read(bundle.path("caller/pid"))
            .parse::<u32>()
            .unwrap()
            > 1
    );
}

#[on(trusted, runc)]
fn the_root_may_be_the_bundle_itself_or_an_absolute_path(runtime: &Runtime) {
    let (bundle, id) = (
        Bundle::sh("echo ran").set("/root/path", "."),
        runtime.new_id(),
    );
    fs::rename(
        bundle.write(&id).join("config.json"),
        bundle.in_image("config.json"),
    )
    .unwrap();
    assert_eq!(
        runtime
            .cmd(["run", &id])
            .in_folder(bundle.rootfs())
            .run()
            .ok(),
        "ran"
    );
    let absolute = json!(bundle.rootfs());
    assert_eq!(runtime.run(&bundle.set("/root/path", absolute)).ok(), "ran");
}

#[on(trusted, runc)]
fn a_bundle_that_cannot_be_read_is_an_error(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let run = runtime.cmd(["run", "id"]).in_folder(bundle.folder());
    run.clone().run().exits(1).fails("config.json");
    host::write(bundle.path("config.json"), "{\"ociVersion\":", 0o644);
    run.run().exits(1).fails("EOF");
    runtime
        .run(&bundle.set("/root/path", "absent"))
        .fails("absent");
}

#[on(trusted, runc)]
fn fields_from_a_newer_spec_are_ignored(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ran")
        .set("/novel", true)
        .set("/linux/novel", json!([1]));
    assert_eq!(runtime.run(&bundle.set("/hooks", Value::Null)).ok(), "ran");
}

#[on(trusted, runc)]
fn without_a_cgroups_path_the_container_gets_a_cgroup_named_after_it(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().set("/linux/cgroupsPath", Value::Null));
    assert_contains(
        &host::cgroup_of(container.pid, "pids").to_string_lossy(),
        &container.id,
    );
}

#[on(trusted, runc)]
fn the_pidfd_socket_receives_a_handle_on_the_process(runtime: &Runtime) {
    let socket = ConsoleSocket::listen();
    let flags = ["--pidfd-socket", socket.path()];
    let kill =
        || rustix::process::pidfd_send_signal(socket.descriptor(), rustix::process::Signal::KILL);
    let container = runtime.launch(runtime.cmd(["run", "-d"]).args(flags), &Bundle::idle());
    let init = socket.descriptor();
    let process = container.exec_detached(&flags, &["sleep", "3600"]);
    kill().unwrap();
    process.wait().exits(137);
    assert_eq!(container.status(), "running");
    rustix::process::pidfd_send_signal(init, rustix::process::Signal::KILL).unwrap();
    container.wait().exits(137);
}

#[on(trusted, runc)]
fn no_pivot_hides_the_host_too(runtime: &Runtime) {
    let bundle = Bundle::sh("ls /usr 2>/dev/null; head -n1 /etc/group");
    let output = runtime
        .run_cmd(&bundle, &["--no-pivot", "--no-subreaper"])
        .run();
    assert_eq!(output.ok(), "root:x:0:");
}

#[on(trusted, runc)]
fn a_container_has_its_own_session_keyring_unless_that_is_declined(runtime: &Runtime) {
    let bundle = Bundle::new(["cat", "/proc/keys"]);
    for (flags, expected) in [(&[][..], true), (&["--no-new-keyring"], false)] {
        let id = runtime.new_id();
        let run = runtime
            .cmd(["run"])
            .args(flags)
            .arg(&id)
            .in_folder(bundle.write(&id));
        assert_eq!(run.run().ok().contains(&format!("_ses.{id}")), expected);
    }
}

#[test]
fn checkpoint_and_restore_say_that_they_are_left_out() {
    let runtime = Runtime::new(Target::Trusted);
    for verb in ["checkpoint", "restore"] {
        let command = runtime.cmd([verb, "--image-path", "images", "id"]);
        command.run().fails("not supported");
    }
}
