//! What a workload in a guest, and the engine that runs it, can count on with either backend.

mod gvisor;
mod init;
mod layers;
mod network;
mod pods;
mod spares;

use std::fs;

use crate::support::{host::Signal, *};

const MIB: u64 = 1 << 20;

/// Counts the container's processes with this name, as the guest sees them.
pub fn count(container: &Container, name: &str) -> usize {
    let listing = container.exec(["ps", "-o", "stat,comm"]).ok();
    let is_alive = |line: &&str| !line.starts_with('Z') && line.ends_with(name);
    listing.lines().filter(is_alive).count()
}

/// The other processes in a monitor's cgroup.
fn helpers(monitor: u32) -> Vec<u32> {
    let listing = host::read(host::cgroup_of(monitor, "pids").join("cgroup.procs"));
    let pids = listing.lines().map(|pid| pid.parse().unwrap());
    pids.filter(|&pid| pid != monitor).collect()
}

#[on(runsc, microvm)]
fn the_monitor_stands_where_engines_look_for_the_container(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle().set("/hostname", "inside"));
    assert_eq!(container.state()["pid"], container.pid);
    for kind in ["net", "ipc", "uts"] {
        assert_ne!(
            host::namespace(container.pid, kind),
            host::namespace("self", kind)
        );
    }
    let cgroup = host::cgroup_of(container.pid, "memory");
    assert_contains(cgroup.to_str().unwrap(), &container.id);
    container.call("start", &[]).ok();
    assert_eq!(container.status(), "running");
    assert_eq!(container.exec(["hostname"]).ok(), "inside");
}

#[on(runsc, microvm)]
fn a_monitor_has_no_files_no_capabilities_and_a_filter(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    for pid in [container.pid, exec.pid] {
        assert_eq!(host::status_field(pid, "Seccomp").unwrap(), "2");
        assert_eq!(
            host::status_field(pid, "CapPrm").unwrap(),
            "0000000000000000"
        );
        assert_eq!(
            fs::read_dir(format!("/proc/{pid}/root")).unwrap().count(),
            0
        );
    }
}

#[on(runsc, microvm)]
fn the_monitor_exits_with_the_workloads_status(runtime: &Runtime) {
    let output = runtime.run(&Bundle::sh("echo out; echo err >&2; exit 42"));
    assert_eq!(
        (&*output.exits(42).stdout, &*output.stderr),
        ("out\n", "err\n")
    );
    let container = runtime.start(&Bundle::idle());
    container.sh("exit 3").exits(3);
    container.sh("kill -USR1 $$").exits(128 + 10);
    container.kill("KILL").ok();
    container.wait().exits(137);
}

#[on(runsc, microvm)]
fn a_signal_reaches_the_workload_by_command_or_through_the_monitor(runtime: &Runtime) {
    let script =
        "trap 'echo one' USR1; trap 'exit 7' TERM; echo ready; while :; do sleep 0.1; done";
    let container = runtime.start(&Bundle::sh(script));
    container.wait_for("ready");
    let exec = container.exec_detached(&[], &["sh", "-c", script]);
    exec.wait_for("ready");
    host::kill(exec.pid, Signal::SIGTERM);
    exec.wait().exits(7);
    host::kill(container.pid, Signal::SIGUSR1);
    container.wait_for("one");
    container.kill("TERM").ok();
    container.wait().exits(7);
}

#[on(runsc, microvm)]
fn a_program_that_cannot_run_fails_create_as_it_does_natively(runtime: &Runtime) {
    for (program, text) in [
        (
            "absent",
            r#"exec: "absent": executable file not found in $PATH"#,
        ),
        ("/absent", "no such file or directory"),
        ("/plain", "permission denied"),
        ("/roots-own", "permission denied"),
    ] {
        let bundle = Bundle::new([program])
            .file("/plain", "", 0o644)
            .file("/roots-own", "", 0o700);
        runtime
            .with_bundle(runtime.cmd(["create"]), &bundle)
            .run()
            .fails(text);
    }
    let container = runtime.start(&Bundle::idle());
    container
        .exec(["absent"])
        .fails("executable file not found in $PATH");
    assert_eq!(container.status(), "running");
}

#[on(runsc, microvm)]
fn the_program_may_be_on_a_volume_behind_a_link(runtime: &Runtime) {
    let bundle = Bundle::new(["/link/hello"])
        .volume("tools", &[])
        .link("/link", "/tools");
    host::write(bundle.path("tools/hello"), "#!/bin/sh\necho hello", 0o755);
    assert_eq!(runtime.run(&bundle).ok(), "hello");
}

#[on(runsc, microvm)]
fn volumes_and_the_root_are_shared_with_the_host_while_it_runs(runtime: &Runtime) {
    let bundle = Bundle::idle().volume("out", &[]).volume("in", &["rro"]);
    let bundle = bundle.set("/root/readonly", false).without_mount("/tmp");
    let container = runtime.start(&bundle);
    container
        .sh("echo a >/out/file && ! cat /tmp/copied /in/file 2>/dev/null")
        .ok();
    assert_eq!(host::read(bundle.path("out/file")), "a");
    host::write(bundle.path("in/file"), "b\n", 0o666);
    host::write(bundle.in_image("/tmp/copied"), "c\n", 0o666);
    assert_eq!(container.sh("cat /in/file /tmp/copied").ok(), "b\nc");
    container.sh("echo d >/in/file").fails("Read-only");
    container.sh("echo e >/tmp/copied").ok();
    assert_eq!(host::read(bundle.in_image("/tmp/copied")), "e");
}

#[on(runsc, microvm)]
fn the_process_cap_counts_exec_and_follows_an_update(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().set("/linux/resources/pids/limit", 20));
    let forks = || {
        let report = container.exec(["probe", "fork", "600"]).report();
        report.has(&[("error", "EAGAIN")]).number("forked")
    };
    // gVisor may leave the exec itself out of the count.
    assert!((18..=19).contains(&forks()));
    container.call("update", &["--pids-limit", "30"]).ok();
    assert!((28..=29).contains(&forks()));
    assert_eq!(container.status(), "running");
}

#[on(runsc, microvm)]
fn a_lowered_process_cap_binds_what_runs_already_however_often_it_tries(runtime: &Runtime) {
    let script = "probe fork 600; echo ready; read line; for try in 1 2 3 4 5 6; do probe fork 600; done; exit";
    let mut container = runtime.start(&Bundle::sh(script).set("/linux/resources/pids/limit", 40));
    assert_eq!(
        container.wait_for("ready"),
        "forked=38\nerror=EAGAIN\nready\n"
    );
    container.call("update", &["--pids-limit", "10"]).ok();
    container.init.io.close_stdin();
    let output = container.wait().stdout;
    assert_eq!(output.matches("forked=8\n").count(), 6, "{output}");
}

#[on(runsc, microvm)]
fn the_whole_memory_limit_is_the_workloads_and_more_is_fatal(runtime: &Runtime) {
    let limited = |words| {
        let memory = json!({"limit": 128 * MIB, "swap": 128 * MIB});
        Bundle::probe(words).set("/linux/resources/memory", memory)
    };
    runtime
        .run(&limited("hog 110"))
        .report()
        .has(&[("held", "110")]);
    let container = runtime.start(&limited("hog 600"));
    container.wait().exits(137);
    container.call("delete", &[]).ok();
    assert_eq!(runtime.audit().last().unwrap()["oom_killed"], true);
}

#[on(runsc, microvm)]
fn a_paused_guest_stands_still_and_can_be_killed(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ready; while :; do echo >>/out/ticks; sleep 0.01; done")
        .volume("out", &[]);
    let container = runtime.start(&bundle);
    let ticks = || fs::metadata(bundle.path("out/ticks")).map_or(0, |file| file.len());
    wait_until("it ticks", || ticks() > 0);
    container.call("pause", &[]).ok();
    let before = ticks();
    // Another container's whole life is time enough for many ticks.
    runtime.run(&Bundle::new(["true"])).ok();
    assert_eq!((ticks(), &*container.status()), (before, "paused"));
    container.call("resume", &[]).ok();
    wait_until("it ticks again", || ticks() > before);
    container.call("pause", &[]).ok();
    container.kill("KILL").ok();
    container.wait().exits(137);
}

#[on(runsc, microvm)]
fn statistics_count_the_guests_processes(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("sleep 3600 & sleep 3600 & echo ready; wait"));
    container.wait_for("ready");
    let pids = || container.call("events", &["--stats"]).json()["data"]["pids"].clone();
    wait_until("three are counted", || {
        pids() == json!({"current": 3, "limit": 256})
    });
}

#[on(runsc, microvm)]
fn a_hundred_mebibytes_pass_through_stdio_unchanged(runtime: &Runtime) {
    let line = |index: u64| format!("{:063x}\n", index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let input: String = (0..100 * MIB / 64).map(line).collect();
    let output = runtime
        .run_cmd(&Bundle::new(["cat"]), &[])
        .input(input.clone())
        .run();
    assert_eq!(
        (output.code, &*output.stderr, output.stdout.len()),
        (0, "", input.len())
    );
    assert!(output.stdout == input, "the bytes differ");
}

#[on(runsc, microvm)]
fn output_that_is_lost_is_a_failure(runtime: &Runtime) {
    let run = runtime.run_cmd(&Bundle::new(["echo", "result"]), &[]);
    run.after("exec >/dev/full")
        .run()
        .exits(255)
        .fails("no space left");
}

#[on(runsc, microvm)]
fn a_label_of_the_hosts_is_dropped_on_the_record(runtime: &Runtime) {
    runtime
        .run(&Bundle::new(["true"]).set("/process/apparmorProfile", "docker-default"))
        .ok();
    assert_contains(
        &runtime.audit()[0]["changes"].to_string(),
        "docker-default removed",
    );
}

#[on(runsc, microvm)]
fn a_terminal_carries_keys_size_and_interrupts(runtime: &Runtime) {
    let (first, second) = (ConsoleSocket::listen(), ConsoleSocket::listen());
    let create = runtime.cmd(["create", "--console-socket", first.path()]);
    let container = runtime.launch(create, &Bundle::new(["sh"]).set("/process/terminal", true));
    let terminal = first.terminal();
    container.call("start", &[]).ok();
    let exec = container.exec_detached(&["--tty", "--console-socket", second.path()], &["sh"]);
    for (terminal, process) in [(second.terminal(), &exec), (terminal, &container.init)] {
        drive_shell(&terminal);
        process.wait().exits(5);
    }
}

#[on(runsc, microvm)]
fn a_killed_monitor_takes_its_guest_with_it(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let helpers = helpers(container.pid);
    assert!(!helpers.is_empty());
    host::kill(container.pid, Signal::SIGKILL);
    wait_until("the guest is gone", || {
        !helpers.iter().any(|&pid| host::is_alive(pid))
    });
    // The first process of a pid namespace ends last.
    wait_until("it has stopped", || container.status() == "stopped");
}

#[on(runsc, microvm)]
fn a_guest_dies_with_its_monitor_though_no_helper_can_act(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let helpers = helpers(container.pid);
    let is_ours =
        |pid: &&u32| host::status_field(**pid, "Name").is_some_and(|it| it.starts_with("stockade"));
    let ours = Vec::from_iter(helpers.iter().filter(is_ours));
    // Under gVisor the monitor needs none, since it is the first process of the pid namespace.
    assert_eq!(ours.is_empty(), runtime.target == Target::Runsc);
    ours.iter()
        .for_each(|&&pid| host::kill(pid, Signal::SIGSTOP));
    host::kill(container.pid, Signal::SIGKILL);
    wait_until("the guest is gone", || {
        !helpers.iter().any(|&pid| host::is_alive(pid))
    });
}

#[on(runsc, microvm)]
fn an_exec_dies_with_its_monitor(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.exec_detached(&[], &["tail", "-f", "/dev/null"]);
    assert_eq!(count(&container, "tail"), 1);
    host::kill(exec.pid, Signal::SIGKILL);
    wait_until("the exec is gone", || count(&container, "tail") == 0);
    assert_eq!(count(&container, "sleep"), 1);
}

#[on(runsc, microvm)]
fn a_guest_that_dies_ends_its_container_and_execs_with_a_failure(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let helpers = helpers(container.pid);
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    for pid in helpers {
        // Killing one may have ended another.
        Cmd::new("sh")
            .args(["-c", &format!("kill -KILL {pid}")])
            .run();
    }
    assert_ne!(container.wait().code, 0);
    assert_ne!(exec.wait().code, 0);
    container.kill("TERM").fails("container not running");
}

#[on(runsc, microvm)]
fn no_descriptor_but_stdio_can_be_passed_in(runtime: &Runtime) {
    let run = runtime.run_cmd(&Bundle::new(["true"]), &["--preserve-fds", "1"]);
    run.after("exec 3</dev/null")
        .run()
        .refused("untrusted", "descriptor");
}

/// Checks a shell's terminal, and makes the shell exit with status 5.
pub fn drive_shell(terminal: &Terminal) {
    terminal.resize(31, 97);
    terminal.send("until [ \"$(stty size)\" = '31 97' ]; do sleep 0.1; done; echo si''zed\n");
    terminal.screen.wait_for("sized");
    terminal.send("sh -c 'trap \"echo inter\"\"rupted; exit\" INT; echo wai\"\"ting; while :; do sleep 0.1; done'\n");
    terminal.screen.wait_for("waiting");
    terminal.send("\x03");
    terminal.screen.wait_for("interrupted");
    terminal.send("exit 5\n");
}
