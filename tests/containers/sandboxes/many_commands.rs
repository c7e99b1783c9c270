//! What it costs to end one command does not depend on how many others there are.

use super::*;

const BYSTANDERS: u64 = 400;

/// The kernel adds the reads of each session to its init's. gVisor, where each read is dear, does not show them.
#[on(standard)]
fn ending_a_command_reads_about_no_other_process(runtime: &Runtime) {
    let sandbox = runtime.sandbox("");
    sandbox
        .sh(&format!(
            "for _ in $(seq {BYSTANDERS}); do sleep 600 & done >/dev/null 2>&1"
        ))
        .ok();
    let init = runtime.cmd(["state", &sandbox.name]).run().json()["pid"]
        .as_u64()
        .unwrap();
    let children = || {
        host::read(format!("/proc/{init}/task/{init}/children"))
            .split_whitespace()
            .count()
    };
    let reads = || {
        let counts = host::read(format!("/proc/{init}/io"));
        counts
            .lines()
            .find_map(|it| it.strip_prefix("syscr: "))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    // A timeout, a killed caller, and a killed session.
    for signal in [
        Some(host::Signal::SIGALRM),
        Some(host::Signal::SIGKILL),
        None,
    ] {
        let mut caller = sandbox
            .cmd(
                "exec",
                [
                    "--",
                    "sh",
                    "-c",
                    "echo ready; read _; kill -9 $PPID; exec sleep 600",
                ],
            )
            .spawn();
        caller.stdout.wait_for("ready");
        let before = reads();
        signal.map_or_else(|| caller.send("\n"), |it| caller.signal(it));
        caller.wait();
        wait_until("only the bystanders' session is left", || children() == 1);
        // One look at a process takes two reads.
        let taken = reads() - before;
        assert!(taken < 2 * BYSTANDERS, "{signal:?} took {taken} reads");
    }
    assert_eq!(sandbox.count("sleep") as u64, BYSTANDERS);
}

#[on(runsc)]
fn a_hundred_commands_end_at_once_and_a_job_lives_on(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--memory 2g");
    sandbox.sh("tail -f /dev/null >/dev/null 2>&1 &").ok();
    let start = |_| {
        let caller = sandbox
            .cmd("exec", ["--", "sh", "-c", "echo ready; exec sleep 600"])
            .spawn();
        caller.stdout.wait_for("ready");
        caller
    };
    let mut callers = Vec::from_iter((0..100).map(start));
    callers
        .iter()
        .for_each(|it| it.signal(host::Signal::SIGALRM));
    for caller in &mut callers {
        caller.wait().exits(124);
    }
    assert_eq!((sandbox.count("sleep"), sandbox.count("tail")), (0, 1));
}
