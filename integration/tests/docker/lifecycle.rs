//! Starting, entering, stopping and watching a container.

use std::time::Duration;

use super::{Container, docker, run};
use crate::rig::{self, BUSYBOX, Handler};

crate::in_each_tier!(
    a_container_and_its_execs_are_in_the_runtimes_tier,
    stdin_both_outputs_and_the_status_pass_through,
    run_and_exec_get_a_terminal,
    exec_passes_stdin_options_and_status,
    stop_signals_the_workload_and_restart_runs_it_again,
    a_paused_container_makes_no_progress,
    top_and_stats_describe_the_container,
    init_runs_the_workload_as_its_child,
    a_program_that_cant_start_gives_126_or_127,
);

#[test]
fn the_plain_runtime_gives_the_default_tier() {
    let plain = docker(format!("run --rm --runtime stockade {BUSYBOX}"));
    Handler::Standard.assert_applied(&plain.sh(Handler::PROBE).ok());
}

fn a_container_and_its_execs_are_in_the_runtimes_tier(handler: Handler) {
    let container = Container::idle_after(handler, "", Handler::PROBE);
    handler.assert_applied(container.await_log("ready").lines().next().unwrap());
    handler.assert_applied(&container.exec(Handler::PROBE).ok());
    if handler.confines() {
        let escalation = container.docker("exec --user root --privileged");
        handler.assert_applied(&escalation.sh(Handler::PROBE).ok());
    }
}

fn stdin_both_outputs_and_the_status_pass_through(handler: Handler) {
    let script = "tr a-z A-Z; echo aside >/dev/stderr; exit 3";
    let outcome = run(handler, "-i").sh(script).input("one\ntwo\n").exits(3);
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("ONE\nTWO", "aside"));
}

fn run_and_exec_get_a_terminal(handler: Handler) {
    let container = Container::idle(handler, "");
    for client in [run(handler, "-it"), container.docker("exec -it")] {
        let script = "test -t 0 && test -t 1 && read word && echo got-$word && exit 4";
        let outcome = client.sh(script).input("typed\n").on_terminal().exits(4);
        assert!(outcome.stdout.contains("got-typed"), "{outcome}");
    }
}

fn exec_passes_stdin_options_and_status(handler: Handler) {
    let container = Container::idle_after(handler, "", "echo from-init >/tmp/note");
    let exec = container.docker("exec -i --user 1000 --workdir /tmp --env WORD=set");
    let script = "echo $(cat - note) $WORD $(id -u); exit 5";
    let outcome = exec.sh(script).input("piped\n").exits(5);
    assert_eq!(outcome.stdout, "piped from-init set 1000");

    let missing = container.docker("exec").arg("absent").run();
    assert!(matches!(missing.code, 126 | 127), "{missing}");
    assert_eq!(container.exec("echo alive").ok(), "alive");
}

fn stop_signals_the_workload_and_restart_runs_it_again(handler: Handler) {
    let container = Container::idle_after(handler, "", "echo run >>/tmp/runs");
    container.docker("restart -t 120").ok();
    container.await_log("ready\nready");
    assert_eq!(container.exec("cat /tmp/runs").ok(), "run\nrun");
    container.docker("stop -t 120").ok();
    assert_eq!(container.inspect("{{.State.ExitCode}}"), "7");
}

fn a_paused_container_makes_no_progress(handler: Handler) {
    let folder = rig::shared_folder();
    let script = "while sleep 0.05; do echo >>/work/ticks; done";
    let container = Container::start(handler, &format!("-v {folder}:/work"), script);
    let ticks = || std::fs::metadata(format!("{folder}/ticks")).map_or(0, |file| file.len());
    let await_more =
        |seen| rig::eventually(|| (ticks() > seen).then_some(()).ok_or("no tick".into()));
    await_more(0);

    container.docker("pause").ok();
    let at_pause = ticks();
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(ticks(), at_pause);
    container.docker("unpause").ok();
    await_more(at_pause);

    // Dropping it shows that a paused container can be removed.
    container.docker("pause").ok();
}

fn top_and_stats_describe_the_container(handler: Handler) {
    let fill = "dd if=/dev/zero of=/dev/shm/fill bs=1M count=48";
    let container = Container::idle_after(handler, "", fill);

    // Docker looks the pids up on the host, where a guest's processes don't exist.
    let expected = if handler.has_guest_kernel() {
        "stockade"
    } else {
        "sleep 3600"
    };
    rig::await_text(expected, || container.docker("top").ok());

    let stats = container
        .docker("stats --no-stream --format {{.MemUsage}}")
        .ok();
    let used = stats
        .split_once("MiB")
        .and_then(|(used, _)| used.parse().ok());
    assert!(used.is_some_and(|used: f64| used >= 48.0), "{stats}");
}

fn init_runs_the_workload_as_its_child(handler: Handler) {
    let script = "echo $PPID $(cat /proc/1/comm); exit 6";
    assert_eq!(
        run(handler, "--init").sh(script).exits(6).stdout,
        "1 docker-init"
    );
}

fn a_program_that_cant_start_gives_126_or_127(handler: Handler) {
    for (program, code) in [("absent", 127), ("/bin/absent", 127), ("/etc/group", 126)] {
        let outcome = run(handler, "").arg(program).exits(code);
        assert!(outcome.stderr.contains(program), "{outcome}");
    }
}
