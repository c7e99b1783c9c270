//! A command's failure is its own: the sandbox, its files and its other jobs live on.

use super::*;

/// One with a file and a background job, which [`assert_whole`] looks for.
fn inhabited(runtime: &Runtime, options: &str) -> Sandbox {
    let sandbox = runtime.sandbox(options);
    sandbox.sh("echo kept >/tmp/file; tail -f /dev/null &").ok();
    sandbox
}

/// Takes pieces of 4 MiB, and holds them for some seconds.
fn hog(pieces: u32, seconds: u32) -> String {
    format!(
        "exec python3 -c 'import time; all = [b\"x\" * (4 << 20) for _ in range({pieces})]; time.sleep({seconds})'"
    )
}

#[track_caller]
fn assert_whole(sandbox: &Sandbox) {
    assert_eq!(
        (&*sandbox.sh("cat /tmp/file").ok(), sandbox.count("tail")),
        ("kept", 1)
    );
}

#[on(standard, runsc, microvm)]
fn a_timeout_ends_all_that_its_command_started_and_nothing_else(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "");
    let script = "trap '' TERM; (setsid sleep 600 &); nohup sleep 600 >/dev/null 2>&1 & echo started; sleep 600";
    let (output, result) = in_time(2, |seconds| {
        let ended = sandbox.result(&format!("--timeout {seconds}s"), script);
        Some(ended).filter(|(output, _)| !output.stdout.is_empty())
    });
    assert_eq!(
        (&*output.exits(124).stdout, &result["ended"]),
        ("started\n", &json!("timeout"))
    );
    assert_eq!(sandbox.count("sleep"), 0);
    assert_whole(&sandbox);
}

#[on(standard, runsc, microvm)]
fn a_command_that_stops_or_kills_its_session_ends_with_it(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "");
    for signal in ["STOP", "KILL"] {
        let (_, result) = sandbox.result(
            "",
            &format!("setsid sleep 600 & kill -{signal} $PPID; sleep 600"),
        );
        assert_eq!(result["ended"], "signaled");
        wait_until("its processes are gone", || sandbox.count("sleep") == 0);
    }
    assert_whole(&sandbox);
}

#[on(standard, runsc, microvm)]
fn a_command_ends_when_its_caller_is_killed(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "");
    let caller = sandbox
        .cmd("exec", ["--", "sh", "-c", "echo ready; sleep 600"])
        .spawn();
    caller.stdout.wait_for("ready");
    drop(caller);
    wait_until("its processes are gone", || sandbox.count("sleep") == 0);
    assert_whole(&sandbox);
}

#[on(standard, runsc, microvm)]
fn a_fork_bomb_ends_alone(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "--pids 48");
    let (_, result) = sandbox.result(
        "",
        "exec 2>/dev/null; f() { f | f & }; f; while :; do read -t 1 <>/dev/ptmx; done",
    );
    assert_contains(&result["reason"].to_string(), "--pids");
    assert_eq!(sandbox.count("bash"), 1);
    assert_whole(&sandbox);
}

/// busybox's shell exits when it can't fork, so none of these processes lives for long.
#[on(standard, runsc, microvm)]
fn a_fork_bomb_that_outlives_its_command_keeps_no_other_from_running(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "--pids 64");
    sandbox.sh("busybox sh -c 'f() { f | f & }; f' 2>/dev/null");
    // A list misses a bomb's processes, which come and go. And while one lives, counting may fail.
    let is_quiet = || {
        sandbox
            .sh("sleep 1; set -- /proc/[0-9]*; echo $#")
            .stdout
            .trim()
            .parse()
            .is_ok_and(|it: u32| it < 9)
    };
    wait_until("it has ended, and the other job has not", || {
        is_quiet() && sandbox.count("tail") == 1 && is_quiet()
    });
    assert_whole(&sandbox);
}

#[on(standard, runsc, microvm)]
fn a_memory_hog_ends_alone(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "--memory 256m");
    assert_eq!(sandbox.result("", &hog(10, 0)).1["ended"], "exited");
    // Under gVisor it stops short of the host's limit, and waits to be noticed.
    let pieces = if runtime.target == Target::Runsc {
        48
    } else {
        200
    };
    let (output, result) = sandbox.result("", &hog(pieces, 600));
    assert_eq!(
        (output.code, &result["ended"]),
        (137, &json!("out_of_memory"))
    );
    assert_whole(&sandbox);
}

#[on(runsc)]
fn a_hog_that_may_outrun_the_watchdog_costs_no_file_and_says_what_it_cost(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "--memory 256m");
    let (output, result) = sandbox.result("", &hog(200, 600));
    assert_eq!(
        (output.code, &result["ended"]),
        (137, &json!("out_of_memory"))
    );
    assert_eq!(sandbox.sh("cat /tmp/file").ok(), "kept");
    let has_lost_jobs = result["reason"].to_string().contains("processes are gone");
    assert_eq!(sandbox.count("tail") == 0, has_lost_jobs);
}

#[on(standard, runsc, microvm)]
fn a_full_disk_is_full_only_inside(runtime: &Runtime) {
    runtime.tier_policy("disk_max = '64m'");
    let sandbox = inhabited(runtime, "--disk 1g");
    sandbox.sh("head -c 30M /dev/zero >/tmp/fits").ok();
    sandbox
        .sh("head -c 50M /dev/zero >more")
        .fails("No space left");
    sandbox
        .cmd("put", ["-", "/tmp/file"])
        .input(vec![1; 8 << 20])
        .run()
        .fails("no space left");
    sandbox.sh("rm more; head -c 10M /dev/zero >more").ok();
    assert_whole(&sandbox);
}

#[on(standard)]
fn an_earlier_oom_kill_is_blamed_for_nothing_else(runtime: &Runtime) {
    let sandbox = runtime.sandbox("--memory 64m");
    let hog = "python3 -c 'b\"x\" * (500 << 20)'";
    let (_, result) = sandbox.result("", &format!("{hog}; exit 3"));
    assert_eq!(
        (&result["ended"], &result["exit_status"]),
        (&json!("exited"), &json!(3))
    );
    assert_contains(&result["reason"].to_string(), "out of memory");
    runtime.cmd(["kill", &sandbox.name, "KILL"]).run().ok();
    wait_for_empty_state(runtime);
}

#[on(runsc)]
fn a_root_that_gvisor_holds_is_bounded_outlives_a_hog_and_is_not_lost_unsaid(runtime: &Runtime) {
    runtime.policy("[runsc]\nholds_root = true");
    let sandbox = inhabited(runtime, "--memory 256m --disk 64m");
    sandbox
        .sh("head -c 100M /dev/zero >more")
        .fails("No space left");
    sandbox.sh("rm more; head -c 10M /dev/zero >more").ok();
    runtime.cmd(["verify", &sandbox.name]).run().ok();
    let slow_hog = "exec python3 -c 'import time; all = [(b\"x\" * (2 << 20), time.sleep(0.02)) for _ in range(400)]'";
    assert_eq!(sandbox.result("", slow_hog).1["ended"], "out_of_memory");
    assert_whole(&sandbox);
    let mut caller = sandbox
        .cmd("exec", ["--", "sh", "-c", "echo ready; sleep 600"])
        .spawn();
    caller.stdout.wait_for("ready");
    // As a command does when the init leaves it unanswered.
    let supervisor =
        base::process::Channel::connect(&runtime.home_of(&sandbox).join("supervisor.sock"))
            .unwrap();
    supervisor.send(&"Restart").unwrap();
    caller
        .wait()
        .fails("changes since it was last saved are lost");
    sandbox.sh("test ! -e more").ok();
}

#[on(runsc)]
fn a_job_that_harms_the_processes_that_wait_for_the_next_command_does_not_harm_that(
    runtime: &Runtime,
) {
    let shown = folder(runtime, "shown");
    host::set_mode(&shown, 0o777);
    let sandbox = inhabited(runtime, &format!("-v {}:/shown", shown.display()));
    for (signal, nth) in [("KILL", 1), ("STOP", 1), ("KILL", 2), ("STOP", 2)] {
        let waiting = "pgrep -x init | awk -v job=$$ '$1 > job'";
        let job = format!(
            "until [ $({waiting} | wc -l) = 2 ]; do sleep 0.1; done; kill -{signal} $({waiting} | tail -{nth} | head -1)"
        );
        sandbox
            .sh(&format!("({job}; sleep 0.3; touch /shown/{signal}{nth}) &"))
            .ok();
        wait_until("the job has done it", || {
            shown.join(format!("{signal}{nth}")).exists()
        });
        assert_eq!(sandbox.sh("echo ran").ok(), "ran");
    }
    assert_whole(&sandbox);
}

#[on(runsc)]
fn when_the_host_kills_gvisor_for_memory_the_files_are_kept(runtime: &Runtime) {
    let sandbox = inhabited(runtime, "--memory 128m");
    // No process holds these pages, so there is no command to blame.
    let (_, result) = sandbox.result("", "exec python3 -c 'import os\nfile = os.memfd_create(\"it\")\nfor _ in range(1000): os.write(file, bytes(1 << 20))'");
    assert_eq!(result["ended"], "out_of_memory");
    assert_eq!(sandbox.sh("cat /tmp/file").ok(), "kept");
    assert_eq!(
        sandbox.count("tail") == 0,
        result["reason"].to_string().contains("processes are gone")
    );
}

#[on(standard, runsc)]
fn output_that_dies_with_the_relay_is_no_success(runtime: &Runtime) {
    let shown = folder(runtime, "shown");
    host::set_mode(&shown, 0o777);
    let sandbox = runtime.sandbox(&format!("-v {}:/shown", shown.display()));
    // The reader takes nothing until it is told to, and the job shows when the command has been reaped.
    let script = "head -c 250000 /dev/zero; (while kill -0 $$; do sleep 0.05; done; sleep 1; touch /shown/ended) >/dev/null 2>&1 &";
    let reader = format!(
        "set -o pipefail; \"$@\" | (until test -e {shown:?}/read; do sleep 0.05; done; wc -c)"
    );
    let exec = sandbox.cmd("exec", ["--", "sh", "-c", script]);
    let mut caller = exec
        .under(Cmd::new("bash").args(["-c", &reader, "bash"]))
        .spawn();
    wait_until("the command has ended", || shown.join("ended").exists());
    host::kill(runtime.supervisor_of(&sandbox), host::Signal::SIGKILL);
    wait_until("the sandbox has stopped", || {
        sandbox.row()["status"] == "stopped"
    });
    host::write(shown.join("read"), "", 0o644);
    let output = caller.wait();
    assert_ne!(output.stdout.trim(), "250000", "nothing was lost");
    output.exits(125).fails("the sandbox has stopped");
}
