//! `kill`, and the signals that a foreground command passes on.

use crate::support::{host::Signal, *};

const TRAPS: &str = "trap 'echo usr1' USR1; trap 'exit 9' TERM; echo up; \
                     while :; do sleep 3600 & wait; done";

#[on(trusted, standard, runsc, runc)]
fn kill_takes_names_and_numbers_and_defaults_to_term(runtime: &Runtime) {
    let container = runtime.start(&Bundle::sh(TRAPS));
    container.wait_for("up");
    for (count, signal) in (1..).zip(["USR1", "SIGUSR1", "usr1", "10"]) {
        container.kill(signal).ok();
        container.wait_for(&"usr1\n".repeat(count));
    }
    container.kill("0").ok();
    container.kill("NOSUCH").fails("unknown signal");
    container.call("kill", &[]).ok();
    container.wait().exits(9);
}

#[on(trusted, standard, runsc, runc)]
fn a_stopped_container_is_not_running_but_kill_all_accepts_it(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    container.kill("KILL").ok();
    container.wait().exits(137);
    container.kill("0").exits(1).fails("container not running");
    container.cmd("kill", &["--all"]).arg("9").run().ok();
    assert_eq!(container.status(), "stopped");
}

#[on(trusted, standard, runsc, runc)]
fn a_signal_sent_straight_to_a_created_containers_pid_ends_it(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle());
    host::kill(container.pid, Signal::SIGTERM);
    assert_ne!(container.wait().code, 0);
}

#[on(trusted, standard, runsc, runc)]
fn kill_ends_a_created_or_paused_container(runtime: &Runtime) {
    let bundle = Bundle::idle();
    let paused = runtime.start(&bundle);
    paused.call("pause", &[]).ok();
    for container in [runtime.create(&bundle), paused] {
        container.kill("9").ok();
        container.wait().exits(137);
        container.wait_for_status("stopped");
    }
}

#[on(trusted, standard, runsc, runc)]
fn run_passes_signals_on(runtime: &Runtime) {
    let mut run = runtime.run_cmd(&Bundle::sh(TRAPS), &[]).spawn();
    run.stdout.wait_for("up");
    run.signal(Signal::SIGUSR1);
    run.stdout.wait_for("usr1");
    run.signal(Signal::SIGTERM);
    run.wait().exits(9);
}

#[on(trusted, standard, runsc, runc)]
fn exec_passes_signals_on_and_reports_death_by_one(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let mut exec = container.cmd("exec", &[]).args(["sh", "-c", TRAPS]).spawn();
    exec.stdout.wait_for("up");
    exec.signal(Signal::SIGUSR1);
    exec.stdout.wait_for("usr1");
    container.sh("kill -HUP $$").exits(129);
    container.kill("KILL").ok();
    assert_ne!(exec.wait().code, 0);
}

/// A shell can't trap a signal that was ignored when it started, and Rust ignores SIGPIPE.
#[on(trusted, standard, runsc)]
fn no_signal_is_left_ignored_or_blocked(runtime: &Runtime) {
    let careless = || Cmd::new("env").args(["--ignore-signal=HUP,PIPE", "--block-signal=USR2"]);
    let clean = [("signals.ignored", "0"), ("signals.blocked", "0")];
    let run = runtime.run_cmd(&Bundle::probe("report signals"), &[]);
    run.under(careless()).run().report().has(&clean);

    let container = runtime.start(&Bundle::idle());
    let exec = container
        .cmd("exec", &[])
        .args(["probe", "report", "signals"]);
    exec.under(careless()).run().report().has(&clean);
    assert_eq!(
        container.sh("trap 'echo caught' PIPE; kill -PIPE $$").ok(),
        "caught"
    );
}

/// Without a pid namespace of its own, nothing dies with the first process.
#[on(trusted, runc)]
fn kill_and_delete_reach_every_process_in_a_shared_pid_namespace(runtime: &Runtime) {
    let bundle = Bundle::idle().without_namespace("pid");
    for (init_dies_first, command) in [(false, "kill"), (true, "kill"), (true, "delete")] {
        let container = runtime.start(&bundle);
        let other = container.exec_detached(&[], &["sleep", "3600"]);
        if init_dies_first {
            host::kill(container.pid, Signal::SIGKILL);
            container.wait();
            assert!(host::is_alive(other.pid));
        }
        container
            .cmd(command, &[])
            .args((command == "kill").then_some("KILL"))
            .run()
            .ok();
        other.wait().exits(137);
    }
}

#[on(trusted, standard)]
fn kill_all_signals_more_than_the_first_process(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let other = container.exec_detached(&[], &["sh", "-c", TRAPS]);
    other.wait_for("up");
    container.cmd("kill", &["--all"]).arg("TERM").run().ok();
    other.wait().exits(9);
}
