//! Standard streams and other descriptors, without a terminal.

use std::{fs, os::unix::fs::MetadataExt};

use crate::support::*;

#[on(trusted, standard, runsc, runc)]
fn more_than_a_pipe_holds_passes_through_unchanged(runtime: &Runtime) {
    let input: String = (0..200_000).map(|line| format!("{line}\n")).collect();
    let output = runtime
        .run_cmd(&Bundle::new(["cat"]), &[])
        .input(input.clone())
        .run();
    assert!(output.exits(0).stdout == input);
}

#[on(trusted, standard, runsc, runc)]
fn a_user_that_is_not_root_can_reopen_its_stdio(runtime: &Runtime) {
    let script = "cat /dev/stdin >/dev/stdout; echo err >/dev/stderr";
    let run = runtime.run_cmd(&Bundle::sh(script).user(1000, 1000), &[]);
    let container = runtime.start(&Bundle::idle());
    let exec = container
        .cmd("exec", &["-u", "1000"])
        .args(["sh", "-c", script]);
    for command in [run, exec] {
        let output = command.input("in\n").run();
        assert_eq!((&*output.ok(), &*output.stderr), ("in", "err\n"));
    }
}

#[on(trusted, standard, runsc, runc)]
fn the_output_ends_when_the_container_does(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh("sleep 3600 & echo last"));
    assert_eq!(container.io.stdout.wait_for_end(), "last\n");
}

#[on(trusted, standard, runsc, runc)]
fn the_hosts_null_device_keeps_its_owner(runtime: &Runtime) {
    let null = runtime.path("null");
    Cmd::new("mknod")
        .arg(&null)
        .args(["c", "1", "3"])
        .run()
        .ok();
    let run = runtime.run_cmd(&Bundle::sh("true").user(1000, 1000), &[]);
    run.after(&format!("exec <{null:?} >{null:?}")).run().ok();
    assert_eq!(fs::metadata(null).unwrap().uid(), 0);
}

#[on(standard, runsc, microvm)]
fn output_and_errors_that_go_to_one_place_keep_their_order(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.cmd("exec", &[]).args([
        "sh",
        "-c",
        "for n in $(seq 300); do echo $n; echo $n >&2; done",
    ]);
    let lines: String = (1..=300).map(|n| format!("{n}\n{n}\n")).collect();
    assert_eq!(exec.after("exec 2>&1").run().exits(0).stdout, lines);
}

/// Landlock needs a rule for each of these files, which lie outside the root.
#[on(trusted, standard, runsc)]
fn stdio_that_is_a_host_file_or_fifo_can_be_reopened(runtime: &Runtime) {
    let bundle = Bundle::sh("cat /dev/stdin >>/dev/stdout").user(1000, 1000);
    let [fifo, log] = ["fifo", "log"].map(|name| bundle.path(name));
    host::write(&log, "", 0o666);
    let redirect = format!("mkfifo {fifo:?}; exec 9<>{fifo:?} <{fifo:?} >>{log:?}; echo in >&9");
    let bundle = bundle.args(["sh", "-c", "head -n1 /dev/stdin >>/dev/stdout"]);
    runtime.run_cmd(&bundle, &[]).after(&redirect).run().ok();
    assert_eq!(host::read(log), "in");
}

#[on(trusted, standard, runsc)]
fn only_stdio_survives(runtime: &Runtime) {
    let leak = "exec 3</tmp 7</etc/hosts 200</tmp";
    let run = runtime.run_cmd(&Bundle::probe("report descriptors"), &[]);
    assert_eq!(run.after(leak).run().report().keys("fd."), ["0", "1", "2"]);
    let container = runtime.start(&Bundle::idle());
    let exec = container
        .cmd("exec", &[])
        .args(["probe", "report", "descriptors"]);
    assert_eq!(exec.after(leak).run().report().keys("fd."), ["0", "1", "2"]);
}

#[on(trusted, standard, runc)]
fn preserve_fds_passes_exactly_that_many_more(runtime: &Runtime) {
    let script = "cat <&3; cat <&4; probe report descriptors";
    let open = "exec 3< <(echo a=three) 4< <(echo b=four) 5</etc/hosts";
    let flags = ["--preserve-fds", "2"];
    let container = runtime.start(&Bundle::idle());
    let exec = container.cmd("exec", &flags).args(["sh", "-c", script]);
    for command in [runtime.run_cmd(&Bundle::sh(script), &flags), exec] {
        let report = command.after(open).run().report();
        report.has(&[("a", "three"), ("b", "four")]);
        assert_eq!(report.keys("fd."), ["0", "1", "2", "3", "4"]);
    }
}

#[on(trusted, standard, runc)]
fn socket_activation_reaches_the_workload(runtime: &Runtime) {
    let run = runtime.run_cmd(&Bundle::probe("report"), &[]);
    let report = run
        .after("exec 3</etc/hosts; export LISTEN_FDS=1 LISTEN_PID=$$")
        .run()
        .report();
    report.has(&[
        ("fd.3", "f"),
        ("env.LISTEN_FDS", "1"),
        ("env.LISTEN_PID", "1"),
    ]);
}
