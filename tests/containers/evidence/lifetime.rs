use std::time::{Duration, Instant};

use super::*;

/// Ignores SIGTERM, and keeps making processes. The limit on them bounds it.
fn stubborn() -> Bundle {
    let script = "trap '' TERM; echo up; while :; do sh -c 'for n in 1 2 3 4; do sleep 0.2 & done; wait'; done 2>/dev/null";
    Bundle::sh(script).set("/linux/resources/pids/limit", 40)
}

/// Long enough for the test to get its container started on a busy machine.
fn limit(runtime: &Runtime) -> Duration {
    let seconds = if runtime.target.has_guest() { 15 } else { 4 };
    runtime.tier_policy(&format!("max_lifetime = \"{seconds}s\""));
    Duration::from_secs(seconds)
}

pub fn reclaimers(container: &Container) -> Vec<u32> {
    let named = host::processes_named(&container.id)
        .into_iter()
        .map(|(pid, _)| pid);
    named
        .filter(|&pid| host::status_field(pid, "Name").is_some_and(|name| name == "stockade-clock"))
        .collect()
}

on! { [standard, runsc, microvm]
    fn a_forking_workload_is_gone_within_a_second_of_its_lifetime(runtime) {
        let lifetime = limit(runtime);
        let before = Instant::now();
        let container = runtime.create(&stubborn());
        let (created, cgroup) = (Instant::now(), host::cgroup_of(container.pid, "pids"));
        container.call("start", &[]).ok();
        container.wait_for("up");
        container.kill("TERM").ok();
        container.wait().exits(137);
        let processes = || std::fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        wait_until("the cgroup is empty", || processes().is_empty());
        assert!(before.elapsed() >= lifetime);
        assert!(created.elapsed() < lifetime + Duration::from_secs(1), "{:?}", created.elapsed());
        drop(container);
        assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
        assert_mentions(&runtime.audit()[1]["reason"], "max_lifetime");
        assert_eq!(runtime.audit()[2]["exit_status"], 137);
    }

    fn a_paused_container_is_reclaimed(runtime) {
        limit(runtime);
        let container = runtime.start(&Bundle::idle());
        container.call("pause", &[]).ok();
        container.wait().exits(137);
        assert_eq!(container.status(), "stopped");
    }
}

on! { [standard, runsc]
    fn do_exits_with_124_at_the_end_of_its_lifetime(runtime) {
        limit(runtime);
        runtime.cmd(["do", "sleep", "3600"]).run().exits(124).fails("max_lifetime");
        assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
    }
}

on! { [standard]
    fn the_lifetime_outlasts_the_death_of_the_callers_process_group(runtime) {
        limit(runtime);
        let mut run = runtime.run_cmd(&Bundle::sh("echo up; sleep 3600"), &[]).under(Cmd::new("setsid")).spawn();
        run.stdout.wait_for("up");
        Cmd::new("sh").args(["-c", &format!("kill -KILL -{}", run.pid())]).run().ok();
        wait_until("the caller is dead", || run.has_ended());
        wait_until("it is reclaimed", || !logged(runtime, "reclaim").is_empty());
        let id = runtime.cmd(["list", "-q"]).run().ok();
        wait_until("it has stopped", || runtime.cmd(["state", &id]).run().json()["status"] == "stopped");
        runtime.cmd(["delete", &id]).run().ok();
    }

    fn the_reclaimer_holds_no_stream_is_out_of_reach_and_goes_with_the_container(runtime) {
        runtime.tier_policy("max_lifetime = \"1h\"");
        let container = runtime.start(&Bundle::sh("exec <&- >&- 2>&-; exec sleep 3600"));
        container.io.stdout.wait_for_end();
        container.io.stderr.wait_for_end();
        container.sh("kill -KILL -1; true").ok();
        let [reclaimer] = reclaimers(&container)[..] else { panic!("there is not one reclaimer") };
        assert_eq!(host::namespace(reclaimer, "pid"), host::namespace("self", "pid"));
        container.kill("KILL").ok();
        wait_until("the reclaimer has ended", || !host::is_alive(reclaimer));
        assert!(logged(runtime, "reclaim").is_empty());
    }

    fn a_container_without_a_lifetime_has_no_reclaimer(runtime) {
        assert!(reclaimers(&runtime.start(&Bundle::idle())).is_empty());
    }

    fn a_container_that_is_never_started_is_reclaimed(runtime) {
        limit(runtime);
        runtime.create(&Bundle::idle()).wait().exits(137);
    }

    fn processes_that_outlive_the_first_in_a_shared_pid_namespace_are_reclaimed(runtime) {
        let pod = runtime.start(&Bundle::idle());
        limit(runtime);
        let member = runtime.start(&Bundle::sh("sleep 3599 &").join("pid", pod.namespace("pid")));
        member.wait().exits(0);
        wait_until("it is reclaimed", || !logged(runtime, "reclaim").is_empty());
        wait_until("its child is gone", || !pod.sh("ps").ok().contains("sleep 3599"));
        assert_eq!(pod.status(), "running");
    }

    fn a_timeout_of_do_is_recorded_as_a_reclaim(runtime) {
        runtime.cmd(["do", "--timeout", "100ms", "sleep", "3600"]).run().exits(124);
        assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
    }
}
