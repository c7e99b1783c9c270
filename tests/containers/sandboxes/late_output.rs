//! Output that comes from a process which outlives the command.

use super::*;

/// `tac` and `sort` can't write before the shell has ended.
const LATE: &str = "exec > >(tac) 2> >(sort >&2); echo important; echo trouble >&2";

#[track_caller]
fn assert_arrives(output: Output) {
    assert_eq!(
        (&*output.ok(), output.stderr.trim()),
        ("important", "trouble")
    );
}

#[on(standard, runsc)]
fn late_output_arrives_from_exec_and_a_lasting_job_does_not_hold_that_up(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    for _ in 0..3 {
        assert_arrives(sandbox.sh(LATE));
    }
    // One that sleeps, one that chatters and one that never rests.
    sandbox
        .sh("sleep 600 & (while echo chatter; do sleep 0.1; done) &")
        .ok();
    sandbox.sh("sha1sum /dev/zero &").ok();
    assert_eq!(sandbox.count("sha1sum"), 1);
}

#[on(standard, runsc)]
fn late_output_arrives_from_do(runtime: &Runtime) {
    assert_arrives(runtime.cmd(["do", "--", "bash", "-c", LATE]).run());
    assert_arrives(with_result(runtime.cmd(["do"]), &["bash", "-c", LATE]).0);
    assert_arrives(
        runtime
            .cmd(["do", "--", "bash", "-c", &format!("sleep 600 & {LATE}")])
            .run(),
    );
}

#[on(standard, runsc)]
fn do_waits_for_a_job_that_a_pipe_feeds_though_it_holds_neither_stream(runtime: &Runtime) {
    let shown = folder(runtime, "shown");
    host::set_mode(&shown, 0o777);
    let script =
        "exec > >(exec >/shown/log 2>&1; lines=$(cat); sleep 0.15; echo $lines); echo important";
    runtime
        .cmd([
            "do",
            "-v",
            &format!("{}:/shown", text(&shown)),
            "--",
            "bash",
            "-c",
            script,
        ])
        .run()
        .ok();
    assert_contains(&host::read(shown.join("log")), "important");
}

#[on(standard, runsc)]
fn late_output_waits_for_a_slow_reader(runtime: &Runtime) {
    let (sandbox, script) = (
        runtime.sandbox(""),
        [
            "--",
            "bash",
            "-c",
            "exec > >(tail -c 1500000); head -c 1500000 /dev/zero",
        ],
    );
    for start in [
        sandbox.cmd("exec", script),
        runtime.cmd(["do"]).args(script),
    ] {
        let slow = Cmd::new("bash").args([
            "-c",
            "\"$@\" | (head -c 1 >/dev/null; sleep 1; wc -c)",
            "bash",
        ]);
        assert_eq!(start.under(slow).run().ok(), "1499999");
    }
}

#[on(standard, runsc)]
fn a_command_that_obeys_its_timeouts_signal_leaves_no_job(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    let mut caller = sandbox
        .cmd(
            "exec",
            [
                "--timeout",
                "1h",
                "--grace",
                "1h",
                "--",
                "sh",
                "-c",
                "sleep 600 & echo ready; wait",
            ],
        )
        .spawn();
    caller.stdout.wait_for("ready");
    caller.signal(host::Signal::SIGALRM);
    caller.wait().exits(124);
    wait_until("its job is gone", || sandbox.count("sleep") == 0);
}

#[on(standard, runsc, microvm)]
fn late_output_arrives_from_an_exec_in_a_container(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let late = "(while kill -0 $$ 2>/dev/null; do :; done; read -t 0.1 <>/dev/ptmx; echo important; echo trouble >&2) &";
    assert_arrives(container.sh(late));
    container.sh("sleep 600 &").ok();
}
