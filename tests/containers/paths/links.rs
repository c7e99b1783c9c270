//! No path that a caller names is reached through a link, or read from a FIFO, that a workload could have left.

use std::os::unix::fs::symlink;

use super::*;

/// Has a workload run `script` in the workspace `project`, which is root's, as what it makes there is.
fn plant(runtime: &Runtime, script: &str) -> PathBuf {
    let project = folder(runtime, "project");
    let command = runtime
        .called("stockade-standard")
        .args(["do", "--workspace", text(&project)]);
    command.args(["--", "sh", "-c", script]).run().ok();
    project
}

/// A folder that only root can enter.
fn private(runtime: &Runtime) -> PathBuf {
    let private = folder(runtime, "closed/private");
    host::write(private.join("env"), "KEY=canary\n", 0o644);
    host::set_mode(runtime.path("closed"), 0o700);
    private
}

#[track_caller]
fn assert_names(output: &Output, real: &Path) {
    output.fails("link on its way").fails(&format!("{real:?}"));
    assert_eq!(output.stdout, "");
}

#[on(trusted, standard, runsc)]
fn the_options_of_a_sandbox_follow_no_planted_link_and_name_the_real_path(runtime: &Runtime) {
    let (private, root) = (
        private(runtime),
        Bundle::idle().file("/env", "KEY=canary\n", 0o644).rootfs(),
    );
    let env = private.join("env");
    let script = format!(
        "ln -s {} build; ln -s {} .env; ln -s {} root",
        text(&private),
        text(&env),
        text(&root)
    );
    let project = plant(runtime, &script);
    for (option, link, real, suffix, script) in [
        ("--workspace", "./build", &private, "", "cat /work/env"),
        ("--workspace", "build/.", &private, ":ro", "cat /work/env"),
        ("-v", "build/env", &env, ":/env:ro", "cat /env"),
        ("--env-file", ".env", &env, "", "echo KEY=$KEY"),
        (
            "--env-file",
            "../project/build/env",
            &env,
            "",
            "echo KEY=$KEY",
        ),
        ("--rootfs", "root", &root, "", "cat /env"),
    ] {
        let with = |path: &str| {
            runtime
                .cmd([
                    "do",
                    option,
                    &format!("{path}{suffix}"),
                    "--",
                    "sh",
                    "-c",
                    script,
                ])
                .in_folder(&project)
                .run()
        };
        assert_names(&with(link), real);
        assert_eq!(with(text(real)).ok(), "KEY=canary");
    }
}

#[on(standard)]
fn the_options_that_engines_use_follow_no_planted_link(runtime: &Runtime) {
    let private = private(runtime);
    host::write(
        private.join("process"),
        json!({"args": ["/bin/true"], "cwd": "/"}).to_string(),
        0o644,
    );
    host::write(private.join("resources"), "{}", 0o644);
    fs::copy(runtime.path("policy.toml"), private.join("policy")).unwrap();
    let socket = ConsoleSocket::listen();
    let project = plant(
        runtime,
        &format!(
            "ln -s {} build; ln -s {} socket",
            text(&private),
            socket.path()
        ),
    );
    let container = runtime.start(&Bundle::idle());
    type WithPath<'a> = &'a dyn Fn(&str) -> Cmd;
    let commands: [(&str, WithPath); 5] = [
        ("log", &|path| runtime.cmd(["--log", path, "list"])),
        ("pid", &|path| {
            container.cmd("exec", &["--pid-file", path]).arg("true")
        }),
        ("process", &|path| {
            container.cmd("exec", &["--process", path])
        }),
        ("resources", &|path| {
            container.cmd("update", &["--resources", path])
        }),
        ("policy", &|path| {
            runtime.cmd(["--policy", path, "do", "true"])
        }),
    ];
    for (name, command) in commands {
        let (real, before) = (private.join(name), host::entries(&private));
        let output = command(text(&project.join("build").join(name))).run();
        assert_names(&output, if name == "pid" { &private } else { &real });
        assert_eq!(host::entries(&private), before);
        command(text(&real)).run().ok();
    }
    let exec = |path| {
        container
            .cmd("exec", &["--pidfd-socket", path])
            .arg("true")
            .run()
    };
    let link = project.join("socket");
    assert_names(&exec(text(&link)), socket.path().as_ref());
    exec(socket.path()).ok();
}

#[on(standard)]
fn an_image_is_read_through_no_planted_link_on_its_way_or_inside_its_layout(runtime: &Runtime) {
    let private = private(runtime);
    host::write(
        private.join("manifest.json"),
        r#"[{"Config": "canary", "Layers": []}]"#,
        0o644,
    );
    let script = format!(
        "ln -s {0} image; mkdir linked piped; ln -s {0}/manifest.json linked; mkfifo piped/manifest.json",
        text(&private)
    );
    let project = plant(runtime, &script);
    let with = |path: &str| {
        runtime
            .cmd(["do", "--image", path, "true"])
            .in_folder(&project)
            .run()
    };
    with(text(&private)).fails("canary");
    assert_names(&with("./image"), &private);
    with("./linked").fails("it has neither manifest.json nor index.json");
    with("./piped").fails("not a regular file");
}

#[on(standard)]
fn a_bundle_binds_through_roots_links_and_not_through_a_workloads(runtime: &Runtime) {
    let (private, planter) = (private(runtime), Bundle::idle().volume("data", &[]));
    runtime
        .run(
            &planter
                .clone()
                .args(["ln", "-s", text(&private), "/data/build"]),
        )
        .ok();
    symlink(&private, planter.path("data/roots")).unwrap();
    let through = |name| {
        runtime.run(&Bundle::new(["cat", "/data/env"]).bind(planter.path(name), "/data", &["ro"]))
    };
    assert_names(
        through("data/build").refused("standard", "does not mount"),
        &private,
    );
    assert_eq!(through("data/roots").ok(), "KEY=canary");
}

#[on(standard)]
fn a_bundle_binds_through_no_link_of_roots_that_came_from_a_workload(runtime: &Runtime) {
    let (private, moved, copied) = (
        private(runtime),
        runtime.path("moved"),
        runtime.path("copied"),
    );
    let script = format!("mkdir inner; ln -s {} inner/build", text(&private));
    fs::rename(plant(runtime, &script), &moved).unwrap();
    let sandbox = runtime.sandbox("");
    sandbox.cmd("exec", ["--", "sh", "-c", &script]).run().ok();
    sandbox
        .cmd("get", ["/work/inner", text(&copied)])
        .run()
        .ok();
    symlink(&private, copied.join("roots")).unwrap();
    let through =
        |path| runtime.run(&Bundle::new(["cat", "/data/env"]).bind(path, "/data", &["ro"]));
    for link in [moved.join("inner/build"), copied.join("build")] {
        assert_names(
            through(link).refused("standard", "does not mount"),
            &private,
        );
    }
    assert_eq!(through(copied.join("roots")).ok(), "KEY=canary");
}

#[on(standard)]
fn the_options_that_engines_use_follow_the_operators_links(runtime: &Runtime) {
    let (real, link) = (folder(runtime, "disk/engine"), runtime.path("engine"));
    symlink(&real, &link).unwrap();
    host::write(
        real.join("process"),
        json!({"args": ["/bin/true"], "cwd": "/"}).to_string(),
        0o644,
    );
    host::write(real.join("resources"), "{}", 0o644);
    // So the kubelet lays out a ConfigMap, from which the chart reads its policy.
    fs::copy(runtime.path("policy.toml"), runtime.path("disk/policy")).unwrap();
    symlink("..", real.join("..data")).unwrap();
    symlink("..data/policy", real.join("policy")).unwrap();
    let socket = ConsoleSocket::listen();
    symlink(socket.path(), real.join("socket")).unwrap();
    let [log, pid, process, resources, policy, socket] =
        ["log", "pid", "process", "resources", "policy", "socket"].map(|it| link.join(it));
    runtime
        .cmd([
            "--log",
            text(&log),
            "--policy",
            text(&policy),
            "setup",
            "kubernetes",
        ])
        .run()
        .ok();
    let container = runtime.start(&Bundle::idle());
    container
        .cmd(
            "exec",
            &[
                "--pid-file",
                text(&pid),
                "--process",
                text(&process),
                "--pidfd-socket",
                text(&socket),
            ],
        )
        .run()
        .ok();
    container
        .cmd("update", &["--resources", text(&resources)])
        .run()
        .ok();
    assert!(real.join("log").exists() && real.join("pid").exists());
}

#[on(standard)]
fn setup_and_the_manual_write_through_no_planted_link(runtime: &Runtime) {
    let private = private(runtime);
    let env = private.join("env");
    let project = plant(
        runtime,
        &format!(
            "ln -s {} build; ln -s {} stockade.1",
            text(&private),
            text(&env)
        ),
    );
    let setup = |path: &Path| {
        runtime
            .cmd(["setup", "kubernetes", "--write", "--config", text(path)])
            .run()
    };
    let manual = |path: &Path| runtime.cmd(["completions", "--manual", text(path)]).run();
    assert_names(&setup(&project.join("stockade.1")), &env);
    assert_names(&manual(&project), &env);
    setup(&project.join("build/new/file")).fails("link on its way");
    manual(&project.join("build/new")).fails("link on its way");
    assert_eq!(host::entries(&private).len(), 1);
    assert_eq!(fs::read_to_string(env).unwrap(), "KEY=canary\n");
    setup(&private.join("new/file")).ok();
    manual(&private.join("new")).ok();
    assert!(private.join("new/stockade-sandbox-exec.1").exists());
}

#[on(standard)]
fn a_pools_stored_paths_follow_no_link_that_came_later_in_any_tier(runtime: &Runtime) {
    let (private, name) = (private(runtime), runtime.new_id());
    let build = plant(runtime, "mkdir build").join("build");
    let pool = |verb| {
        runtime
            .called("stockade-trusted")
            .args(["pool", verb, &name])
    };
    for option in [
        format!("--volume={}:/data:ro", text(&build)),
        format!("--rootfs={}", text(&build)),
        format!("--image={}", text(&build)),
    ] {
        plant(runtime, "rm -r build; mkdir build");
        pool("fill").args(["--size", "0", &option]).run().ok();
        plant(
            runtime,
            &format!("rmdir build; ln -s {} build", text(&private)),
        );
        let claim = runtime
            .called("stockade-trusted")
            .args(["do", "--from-pool", &name, "true"])
            .run();
        claim
            .exits(125)
            .fails("link")
            .fails(&format!("{private:?}"));
        pool("drain").run().ok();
    }
}

#[on(standard)]
fn a_planted_fifo_hangs_no_command(runtime: &Runtime) {
    let fifo = plant(runtime, "mkfifo fifo").join("fifo");
    let (fifo, container) = (text(&fifo), runtime.start(&Bundle::idle()));
    runtime
        .cmd(["do", "--env-file", fifo, "true"])
        .run()
        .exits(125)
        .fails("is a FIFO");
    runtime
        .cmd(["do", "--image", fifo, "true"])
        .run()
        .exits(125)
        .fails("neither a folder nor a file");
    runtime
        .cmd(["--log", fifo, "list"])
        .run()
        .fails("open the log");
    runtime
        .sandbox("")
        .cmd("put", [fifo, "/tmp/"])
        .run()
        .fails("is a FIFO");
    container
        .cmd("exec", &["--process", fifo])
        .run()
        .fails("is a FIFO");
    container
        .cmd("update", &["--resources", fifo])
        .run()
        .fails("is a FIFO");
}

#[on(standard)]
fn the_systems_own_links_are_followed_as_far_as_a_planted_one(runtime: &Runtime) {
    let (private, name) = (private(runtime), host::unique_name());
    let project = plant(runtime, &format!("ln -s {} build", text(&private)));
    let with = |path: &str| runtime.cmd(["do", "--env-file", path, "printenv", "KEY"]);
    for place in ["/run", "/var/lib", "/etc"] {
        let link = format!("{place}/{name}");
        symlink(&private, &link).unwrap();
        assert_eq!(with(&format!("{link}/env")).run().ok(), "canary");
        fs::remove_file(&link)
            .and_then(|()| symlink(project.join("build"), &link))
            .unwrap();
        assert_names(&with(&format!("{link}/env")).run(), &private.join("env"));
        fs::remove_file(link).unwrap();
    }
    host::write(format!("/run/{name}/env"), "KEY=run\n", 0o644);
    assert_eq!(with(&format!("/var/run/{name}/env")).run().ok(), "run");
    assert_eq!(with("/dev/stdin").input("KEY=piped\n").run().ok(), "piped");
    assert_eq!(
        with("/proc/thread-self/fd/0")
            .input("KEY=piped\n")
            .run()
            .ok(),
        "piped"
    );
    let substituted = Cmd::new("bash").args([
        "-c",
        r#""$@" --env-file <(echo KEY=piped) printenv KEY"#,
        "bash",
    ]);
    assert_eq!(runtime.cmd(["do"]).under(substituted).run().ok(), "piped");
    let in_project = format!("exec 7<{}", text(&project));
    assert_names(
        &with("/dev/fd/7/build/env").after(&in_project).run(),
        &private.join("env"),
    );
}
