//! Indirect routes from a confined container to the host, each tried on a canary of the test's own.

use std::fs;
use std::os::unix::net::UnixListener;

use crate::support::*;

fn sandbox(runtime: &Runtime, words: &[&str]) -> Cmd {
    runtime.cmd(["do"]).args(words)
}

#[on(trusted, standard)]
fn a_workload_cannot_write_into_the_pipe_that_its_caller_reads(runtime: &Runtime) {
    // What is left in the pipe afterwards is what a shell would run next.
    let caller = Cmd::new("sh").args(["-c", "true | { \"$@\"; cat; }", "sh"]);
    let command = sandbox(
        runtime,
        &["--", "sh", "-c", "echo injected >/dev/stdin; echo ran"],
    );
    assert_eq!(command.under(caller).run().ok(), "ran");
}

#[on(trusted, standard)]
fn a_bind_source_that_appears_only_later_is_not_mounted(runtime: &Runtime) {
    let bundle = Bundle::sh("cat /found/canary").mount("tmpfs", "/later", &[]);
    host::write(bundle.path("canary"), "seen", 0o644);
    let source = bundle.rootfs().join("later/../..");
    let output = runtime.run(&bundle.bind(source, "/found", &["bind"]));
    if runtime.target.is_confined() {
        output.fails("no such file or directory");
    } else {
        assert_eq!(output.ok(), "seen");
    }
}

#[on(trusted, standard)]
fn a_mount_made_later_beneath_a_read_only_bind_is_not_writable(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let volume = bundle.path("volume");
    fs::create_dir_all(volume.join("later")).unwrap();
    let container = runtime.start(&bundle.bind(&volume, "/volume", &["rbind", "ro"]));
    let _later = host::Mount::tmpfs(volume.join("later"));
    container.sh("touch /volume/later/file || true").ok();
    assert_eq!(
        volume.join("later/file").exists(),
        !runtime.target.is_confined()
    );
}

#[on(trusted, standard)]
fn recursive_options_do_not_lift_the_restrictions_of_a_source(runtime: &Runtime) {
    let bundle = Bundle::sh("touch /volume/file || true");
    let volume = bundle.path("volume");
    fs::create_dir(&volume).unwrap();
    let _mount = host::Mount::tmpfs(&volume);
    Cmd::new("mount")
        .args(["-o", "remount,bind,ro"])
        .arg(&volume)
        .run()
        .ok();
    runtime
        .run(&bundle.bind(&volume, "/volume", &["rbind", "rrw"]))
        .ok();
    assert_eq!(volume.join("file").exists(), !runtime.target.is_confined());
}

#[on(trusted, standard)]
fn the_folder_of_an_engine_s_socket_is_refused_wherever_it_is(runtime: &Runtime) {
    let bundle = Bundle::sh("test -S /engine/containerd.sock");
    let folder = bundle.path("engine");
    fs::create_dir(&folder).unwrap();
    let _socket = UnixListener::bind(folder.join("containerd.sock")).unwrap();
    let output = runtime.run(&bundle.bind(&folder, "/engine", &["rbind"]));
    if runtime.target.is_confined() {
        output.refused("standard", "an engine's socket");
    } else {
        output.ok();
    }
}

#[on(trusted, standard)]
fn docker_s_rule_for_the_host_s_console_is_dropped(runtime: &Runtime) {
    let rule =
        serde_json::json!({"allow": true, "type": "c", "major": 5, "minor": 1, "access": "rwm"});
    let container = runtime.start(&Bundle::idle().set("/linux/resources/devices", vec![rule]));
    let record = host::read(runtime.root().join(&container.id).join("state.json"));
    let record: serde_json::Value = record.parse().unwrap();
    let rules = record["spec"]["linux"]["resources"]["devices"]
        .as_array()
        .unwrap();
    assert_eq!(rules.is_empty(), runtime.target.is_confined());
}

#[on(standard)]
fn the_mounts_of_a_weaker_container_cannot_be_joined(runtime: &Runtime) {
    let trusted = runtime.launch(
        runtime.called("stockade-trusted").arg("create"),
        &Bundle::idle(),
    );
    let joiner = Bundle::sh("true").join("mount", format!("/proc/{}/ns/mnt", trusted.pid));
    runtime
        .run(&joiner)
        .refused("standard", "joins the mounts of the trusted container");
}

#[on(standard)]
fn a_workload_that_could_replace_the_binary_gets_no_writable_bind_of_it(runtime: &Runtime) {
    let folder = programs::stockade().with_file_name("");
    let bundle =
        |access| Bundle::sh("test -e /tools/stockade").bind(&folder, "/tools", &["rbind", access]);
    runtime.run(&bundle("rw")).ok();
    runtime.tier_policy("root_user = 'keep'");
    runtime
        .run(&bundle("rw"))
        .refused("standard", "could replace Stockade's binary");
    runtime.run(&bundle("ro")).ok();
}

#[on(standard)]
fn a_volume_at_home_still_leaves_the_user_a_home(runtime: &Runtime) {
    let bundle = Bundle::sh("cd && touch file && pwd");
    let volume = bundle.path("homes");
    fs::create_dir(&volume).unwrap();
    assert_eq!(
        runtime.run(&bundle.bind(volume, "/home", &["rbind"])).ok(),
        "/home/stockade"
    );
}

#[on(standard)]
fn do_starts_in_any_working_folder(runtime: &Runtime) {
    for (folder, script) in [
        ("/tmp/job", "touch a"),
        ("/new/job", "touch a"),
        ("/bin", "ls sh"),
        ("/etc", "ls passwd"),
    ] {
        sandbox(runtime, &["-w", folder, "--", "sh", "-c", script])
            .run()
            .ok();
    }
}

#[on(standard)]
fn the_next_do_removes_a_sandbox_whose_caller_was_killed(runtime: &Runtime) {
    let mut first = sandbox(runtime, &["--", "sh", "-c", "echo up; sleep 1000"]).spawn();
    first.stdout.wait_for("up");
    first.signal(host::Signal::SIGKILL);
    first.wait();
    wait_until("the sandbox has stopped", || {
        runtime.cmd(["list"]).run().ok().contains("stopped")
    });
    sandbox(runtime, &["true"]).run().ok();
    assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), "");
}
