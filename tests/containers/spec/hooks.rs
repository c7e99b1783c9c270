//! `hooks`.

use crate::support::*;

const BEFORE_START: [&str; 3] = ["prestart", "createRuntime", "createContainer"];

/// Each hook appends its name to `out/order`, and saves its input under its name.
fn recording() -> Bundle {
    let mut bundle = Bundle::sh("echo workload >>/out/order; read line").volume("out", &[]);
    host::write(bundle.path("out/order"), "", 0o666);
    let record = |out: &str, stage| format!("cat >{out}/{stage}; echo {stage} >>{out}/order");
    let on_host = bundle.path("out").display().to_string();
    for stage in BEFORE_START.into_iter().chain(["poststart", "poststop"]) {
        bundle = bundle.hook(stage, &record(&on_host, stage));
    }
    bundle.hook("startContainer", &record("/out", "startContainer"))
}

// Not runc, which runs poststart during create.
#[on(trusted, standard, runsc)]
fn hooks_run_in_the_specs_order_with_the_state_on_stdin(runtime: &Runtime) {
    let bundle = recording().annotate("example.key", "value");
    let order = || host::read(bundle.path("out/order"));
    let container = runtime.create(&bundle);
    assert_eq!(order(), BEFORE_START.join("\n"));
    container.call("start", &[]).ok();
    assert_contains(&order(), "poststart");
    container.io.send("\n");
    container.wait().ok();
    assert_contains(
        &order().replace("\npoststart", ""),
        "startContainer\nworkload",
    );
    assert!(!order().contains("poststop"));
    container.call("delete", &[]).ok();
    assert!(order().ends_with("\npoststop"));

    for (stage, status) in [
        ("prestart", "creating"),
        ("createRuntime", "creating"),
        ("createContainer", "creating"),
        ("startContainer", "created"),
        ("poststart", "running"),
        ("poststop", "stopped"),
    ] {
        let state: Value = host::read(bundle.path("out").join(stage)).parse().unwrap();
        assert_eq!(
            (&state["id"], &state["bundle"]),
            (&json!(container.id), &json!(bundle.folder()))
        );
        assert_eq!(state["annotations"]["example.key"], "value");
        assert_eq!(state["status"], status, "{stage}");
        if ["prestart", "createRuntime", "poststart"].contains(&stage) {
            assert_eq!(state["pid"], container.pid, "{stage}");
        }
    }
}

#[on(trusted, standard, runsc, runc)]
fn a_failing_hook_stops_the_container_and_poststop_still_runs(runtime: &Runtime) {
    for stage in BEFORE_START
        .into_iter()
        .chain(["startContainer", "poststart"])
    {
        let bundle = Bundle::idle()
            .hook(stage, "true")
            .hook(stage, "echo reason >&2; exit 3")
            .hook("poststop", "touch stopped");
        let output = runtime.run(&bundle);
        output
            .fails(&format!("error running {stage} hook #1:"))
            .fails("reason");
        assert!(bundle.path("stopped").exists(), "{stage}");
        runtime.assert_nothing_left();
    }
}

#[on(trusted, runc)]
fn each_hook_runs_in_the_namespace_that_the_spec_names(runtime: &Runtime) {
    let script = "readlink /proc/self/ns/mnt >>$0";
    let mut bundle = Bundle::idle().volume("out", &[]);
    for stage in BEFORE_START {
        let args = json!(["sh", "-c", script, bundle.path("out/seen")]);
        bundle = bundle.push(
            &format!("/hooks/{stage}"),
            json!({"path": "/bin/sh", "args": args}),
        );
    }
    let container = runtime.create(&bundle);
    let (outside, inside) = (
        host::namespace("self", "mnt"),
        host::namespace(container.pid, "mnt"),
    );
    assert_eq!(
        host::read(bundle.path("out/seen")),
        format!("{outside}\n{outside}\n{inside}")
    );
}

/// GPU toolkits add their libraries this way.
#[on(trusted, runc)]
fn a_create_container_hook_can_mount_into_the_root(runtime: &Runtime) {
    let bundle = Bundle::new(["cat", "/etc/group"]).set("/root/readonly", true);
    host::write(bundle.path("added"), "from the hook", 0o644);
    let bundle = bundle.hook("createContainer", "mount --bind ../added etc/group");
    assert_eq!(runtime.run(&bundle).ok(), "from the hook");
}

#[on(trusted, runc)]
fn a_hook_gets_its_own_arguments_and_environment(runtime: &Runtime) {
    let args = ["sh", "-c", "echo $A$LEAKED >/tmp/seen"];
    let hook = json!({"path": "/bin/busybox", "args": args, "env": ["A=own"]});
    let bundle = Bundle::new(["cat", "/tmp/seen"])
        .push("/process/env", "LEAKED=process")
        .push("/hooks/startContainer", hook)
        .hook("startContainer", "echo $LEAKED $HOME >>/tmp/seen");
    assert_eq!(runtime.run(&bundle).ok(), "own\nprocess /root");
}

#[on(trusted, runc)]
fn a_host_hook_with_no_environment_gets_the_runtimes_and_one_in_the_image_never_does(
    runtime: &Runtime,
) {
    let bundle = Bundle::new(["cat", "/tmp/seen"])
        .hook("createRuntime", "echo host$CALLERS >rootfs/tmp/seen")
        .hook("startContainer", "echo image$CALLERS >>/tmp/seen");
    assert_eq!(
        runtime.run_cmd(&bundle, &[]).env("CALLERS", "!").run().ok(),
        "host!\nimage"
    );
}

#[on(trusted, runc)]
fn a_hook_that_outlasts_its_timeout_is_killed(runtime: &Runtime) {
    let hook = json!({"path": "/bin/sleep", "args": ["sleep", "3600"], "timeout": 1});
    runtime
        .run(&Bundle::idle().push("/hooks/createRuntime", hook))
        .fails("timeout");
}

#[on(trusted)]
fn a_failing_poststop_hook_is_a_warning_and_the_rest_still_run(runtime: &Runtime) {
    let bundle = Bundle::sh("true")
        .hook("poststop", "exit 1")
        .hook("poststop", "touch next");
    assert_contains(&runtime.run(&bundle).exits(0).stderr, "poststop");
    assert!(bundle.path("next").exists());
}
