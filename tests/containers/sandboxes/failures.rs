//! A command's failure is its own: the sandbox, its files and its other jobs live on.

use super::*;

/// One with a file and a background job, which [`assert_whole`] looks for.
fn inhabited(runtime: &Runtime, options: &str) -> Sandbox {
    let sandbox = runtime.sandbox(options);
    sandbox.sh("echo kept >/tmp/file; tail -f /dev/null &").ok();
    sandbox
}

#[track_caller]
fn assert_whole(sandbox: &Sandbox) {
    assert_eq!(
        (&*sandbox.sh("cat /tmp/file").ok(), sandbox.count("tail")),
        ("kept", 1)
    );
}

on! { [standard, runsc, microvm]
    fn a_timeout_ends_all_that_its_command_started_and_nothing_else(runtime) {
        let sandbox = inhabited(runtime, "");
        let script = "trap '' TERM; (setsid sleep 600 &); nohup sleep 600 >/dev/null 2>&1 & echo started; sleep 600";
        let (output, result) = sandbox.result("--timeout 4s", script);
        assert_eq!((&*output.exits(124).stdout, &result["ended"]), ("started\n", &json!("timeout")));
        assert_eq!(sandbox.count("sleep"), 0);
        assert_whole(&sandbox);
    }

    fn a_command_that_stops_or_kills_its_session_ends_with_it(runtime) {
        let sandbox = inhabited(runtime, "");
        for signal in ["STOP", "KILL"] {
            let (_, result) = sandbox.result("", &format!("setsid sleep 600 & kill -{signal} $PPID; sleep 600"));
            assert_eq!(result["ended"], "signaled");
            wait_until("its processes are gone", || sandbox.count("sleep") == 0);
        }
        assert_whole(&sandbox);
    }

    fn a_command_ends_when_its_caller_is_killed(runtime) {
        let sandbox = inhabited(runtime, "");
        let caller = sandbox.cmd("exec", ["--", "sh", "-c", "echo ready; sleep 600"]).spawn();
        caller.stdout.wait_for("ready");
        drop(caller);
        wait_until("its processes are gone", || sandbox.count("sleep") == 0);
        assert_whole(&sandbox);
    }

    fn a_fork_bomb_ends_alone(runtime) {
        let sandbox = inhabited(runtime, "--pids 48");
        let (_, result) = sandbox.result("", "exec 2>/dev/null; f() { f | f & }; f; while :; do read -t 1 <>/dev/ptmx; done");
        assert_contains(&result["reason"].to_string(), "--pids");
        assert_eq!(sandbox.count("bash"), 1);
        assert_whole(&sandbox);
    }

    /// busybox's shell exits when it can't fork, so none of these processes lives for long.
    fn a_fork_bomb_that_outlives_its_command_keeps_no_other_from_running(runtime) {
        let sandbox = inhabited(runtime, "--pids 64");
        sandbox.sh("busybox sh -c 'f() { f | f & }; f' 2>/dev/null");
        wait_until("it has ended", || sandbox.sh("sleep 1; ls -d /proc/[0-9]*").stdout.lines().count().checked_sub(1).is_some_and(|it| it < 8));
        assert_whole(&sandbox);
    }

    fn a_memory_hog_ends_alone(runtime) {
        let sandbox = inhabited(runtime, "--memory 256m");
        let hog = |pieces: u32| format!("exec python3 -c 'all = [b\"x\" * (4 << 20) for _ in range({pieces})]'");
        assert_eq!(sandbox.result("", &hog(10)).1["ended"], "exited");
        let (output, result) = sandbox.result("", &hog(200));
        assert_eq!((output.code, &result["ended"]), (137, &json!("out_of_memory")));
        // gVisor may have been too late to save the jobs, and then has to say so.
        if result["reason"].to_string().contains("processes are gone") && runtime.target == Target::Runsc {
            return assert_eq!(sandbox.sh("cat /tmp/file").ok(), "kept");
        }
        assert_whole(&sandbox);
    }

    fn a_full_disk_is_full_only_inside(runtime) {
        runtime.tier_policy("disk_max = '64m'");
        let sandbox = inhabited(runtime, "--disk 1g");
        sandbox.sh("head -c 30M /dev/zero >/tmp/fits").ok();
        sandbox.sh("head -c 50M /dev/zero >more").fails("No space left");
        sandbox.cmd("put", ["-", "/tmp/file"]).input(vec![1; 8 << 20]).run().fails("no space left");
        sandbox.sh("rm more; head -c 10M /dev/zero >more").ok();
        assert_whole(&sandbox);
    }
}

on! { [standard]
    fn an_earlier_oom_kill_is_blamed_for_nothing_else(runtime) {
        let sandbox = runtime.sandbox("--memory 64m");
        let hog = "python3 -c 'b\"x\" * (500 << 20)'";
        let (_, result) = sandbox.result("", &format!("{hog}; exit 3"));
        assert_eq!((&result["ended"], &result["exit_status"]), (&json!("exited"), &json!(3)));
        assert_contains(&result["reason"].to_string(), "out of memory");
        runtime.cmd(["kill", &sandbox.name, "KILL"]).run().ok();
        wait_for_empty_state(runtime);
    }

    fn a_host_with_little_room_loses_nothing_unsaid(runtime) {
        let data = folder(runtime, "data");
        let _small = host::Mount::new(&["-t", "tmpfs", "-o", "size=64m", "tmpfs"], &data);
        let sandbox = Sandbox::create(with_own_data(runtime), runtime.new_id(), "");
        sandbox.sh("head -c 50M /dev/zero >large").exits(1).fails("No space left");
        assert!(fs::write(data.join("other"), vec![1; 64 << 20]).is_err());
        sandbox.sh("true").exits(125).fails("the host has no room");
    }
}

on! { [runsc]
    fn when_the_host_kills_gvisor_for_memory_the_files_are_kept(runtime) {
        let sandbox = inhabited(runtime, "--memory 128m");
        // No process holds these pages, so there is no command to blame.
        let (_, result) = sandbox.result("", "exec python3 -c 'import os\nfile = os.memfd_create(\"it\")\nfor _ in range(1000): os.write(file, bytes(1 << 20))'");
        assert_eq!(result["ended"], "out_of_memory");
        assert_eq!(sandbox.sh("cat /tmp/file").ok(), "kept");
        assert_eq!(sandbox.count("tail") == 0, result["reason"].to_string().contains("processes are gone"));
    }
}
