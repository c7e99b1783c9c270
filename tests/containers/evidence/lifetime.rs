//! `max_lifetime`. No test races its clock: the reclaimer is held until the scene is set.

use std::fs;
use std::time::{Duration, Instant};

use super::*;
use crate::support::host::Signal;

const SHORTEST: Duration = Duration::from_secs(1);

/// Ignores SIGTERM, and keeps making processes. The limit on them bounds it.
fn stubborn() -> Bundle {
    let script = "trap '' TERM; echo up; while :; do sh -c 'for n in 1 2 3 4; do sleep 0.2 & done; wait'; done 2>/dev/null";
    Bundle::sh(script).set("/linux/resources/pids/limit", 40)
}

fn limit(runtime: &Runtime, lifetime: Duration) {
    runtime.tier_policy(&format!("max_lifetime = \"{}ms\"", lifetime.as_millis()));
}

/// A stopped reclaimer. It goes on when this is dropped.
struct Hold(u32);

impl Hold {
    /// Stops the runtime's one reclaimer, unless that has already struck.
    fn on(runtime: &Runtime) -> Option<Self> {
        let hold = Self(*runtime.reclaimers().first()?);
        hold.signal(Signal::SIGSTOP);
        let is_stopped =
            || host::status_field(hold.0, "State").is_some_and(|it| it.starts_with('T'));
        wait_until("the reclaimer has stopped", || {
            is_stopped() || !host::is_alive(hold.0)
        });
        // It makes this file before it kills anything.
        let has_struck = host::entries(&runtime.root())
            .iter()
            .any(|folder| folder.join("reclaimed").exists());
        (is_stopped() && !has_struck).then_some(hold)
    }

    fn signal(&self, signal: Signal) {
        // One that has struck may be gone.
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0 as i32), signal);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.signal(Signal::SIGCONT);
    }
}

/// Repeats an attempt to get a `Hold`, each time with twice the lifetime and an empty audit log.
/// Only a very busy machine needs a second one.
fn in_time<T>(runtime: &Runtime, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut lifetime = SHORTEST;
    while lifetime < patience() {
        limit(runtime, lifetime);
        fs::write(runtime.path("audit.jsonl"), "").unwrap();
        match attempt() {
            Some(held) => return held,
            None => lifetime *= 2,
        }
    }
    panic!("no reclaimer could be stopped before it struck");
}

fn create_held<'a>(runtime: &'a Runtime, bundle: &Bundle) -> (Container<'a>, Hold) {
    in_time(runtime, || {
        let container = runtime.create(bundle);
        let hold = Hold::on(runtime)?;
        Some((container, hold))
    })
}

/// Starts a `run` or a `do` whose workload prints "up".
fn spawn_held(runtime: &Runtime, command: impl Fn() -> Cmd) -> (Running, Hold) {
    in_time(runtime, || {
        let mut running = command().spawn();
        wait_until("it is up or over", || {
            running.stdout.text().contains("up") || running.has_ended()
        });
        let hold = Hold::on(runtime);
        if hold.is_none() {
            running.wait();
        }
        Some((running, hold?))
    })
}

#[on(standard, runsc, microvm)]
fn a_forking_workload_is_gone_at_the_end_of_its_lifetime(runtime: &Runtime) {
    let (container, hold) = create_held(runtime, &stubborn());
    let cgroup = container.cgroup("pids");
    container.call("start", &[]).ok();
    container.wait_for("up");
    container.kill("TERM").ok();
    assert_eq!(container.status(), "running");
    drop(hold);
    container.wait().exits(137);
    let processes = || fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    wait_until("the cgroup is empty", || processes().is_empty());
    drop(container);
    assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
    assert_mentions(&runtime.audit()[1]["reason"], "max_lifetime");
    assert_eq!(runtime.audit()[2]["exit_status"], 137);
}

#[on(standard, runsc, microvm)]
fn a_lifetime_outlasts_the_reclaimer(runtime: &Runtime) {
    let (container, hold) = create_held(runtime, &Bundle::idle());
    container.call("start", &[]).ok();
    hold.signal(Signal::SIGKILL);
    container.wait().exits(137);
    drop(container);
    assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
}

#[on(standard, runsc, microvm)]
fn a_paused_container_is_reclaimed(runtime: &Runtime) {
    let (container, hold) = create_held(runtime, &Bundle::idle());
    container.call("start", &[]).ok();
    container.call("pause", &[]).ok();
    drop(hold);
    container.wait().exits(137);
    assert_eq!(container.status(), "stopped");
}

#[on(standard, runsc, microvm)]
fn do_exits_with_124_at_the_end_of_its_lifetime(runtime: &Runtime) {
    let (mut running, hold) = spawn_held(runtime, || {
        runtime.cmd(["do", "sh", "-c", "echo up; exec sleep 3600"])
    });
    drop(hold);
    running.wait().exits(124).fails("max_lifetime");
    assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
}

#[on(standard)]
fn the_lifetime_outlasts_the_death_of_the_callers_process_group(runtime: &Runtime) {
    let bundle = Bundle::sh("echo up; sleep 3600");
    let (mut run, hold) = spawn_held(runtime, || {
        runtime.run_cmd(&bundle, &[]).under(Cmd::new("setsid"))
    });
    Cmd::new("sh")
        .args(["-c", &format!("kill -KILL -{}", run.pid())])
        .run()
        .ok();
    wait_until("the caller is dead", || run.has_ended());
    drop(hold);
    wait_until("it is reclaimed", || !logged(runtime, "reclaim").is_empty());
    let id = runtime.cmd(["list", "-q"]).run().ok();
    wait_until("it has stopped", || {
        runtime.cmd(["state", &id]).run().json()["status"] == "stopped"
    });
    runtime.cmd(["delete", &id]).run().ok();
}

#[on(standard)]
fn nothing_that_keeps_the_time_stays_in_the_callers_cgroup(runtime: &Runtime) {
    runtime.tier_policy("max_lifetime = \"1h\"");
    let callers = host::cgroup_of(std::process::id(), "pids").join(host::unique_name());
    fs::create_dir(&callers).unwrap();
    let create = runtime
        .cmd(["create"])
        .after(&format!("echo $$ >{callers:?}/cgroup.procs"));
    let _container = runtime.launch(create, &Bundle::idle());
    let left = host::read(callers.join("cgroup.procs"));
    assert!(left.is_empty() && runtime.reclaimers().len() == 1, "{left}");
    fs::remove_dir(callers).unwrap();
}

#[on(standard)]
fn the_reclaimer_holds_no_stream_is_out_of_reach_and_goes_with_the_container(runtime: &Runtime) {
    runtime.tier_policy("max_lifetime = \"1h\"");
    let container = runtime.start(&Bundle::sh("exec <&- >&- 2>&-; exec sleep 3600"));
    container.io.stdout.wait_for_end();
    container.io.stderr.wait_for_end();
    container.sh("kill -KILL -1; true").ok();
    let [reclaimer] = runtime.reclaimers()[..] else {
        panic!("there is not one reclaimer")
    };
    assert_eq!(
        host::namespace(reclaimer, "pid"),
        host::namespace("self", "pid")
    );
    container.kill("KILL").ok();
    wait_until("the reclaimer has ended", || !host::is_alive(reclaimer));
    assert!(logged(runtime, "reclaim").is_empty());
}

#[on(standard)]
fn a_container_without_a_lifetime_has_no_reclaimer(runtime: &Runtime) {
    let _container = runtime.start(&Bundle::idle());
    assert!(runtime.reclaimers().is_empty());
}

#[on(standard)]
fn a_container_that_is_never_started_is_reclaimed_and_not_early(runtime: &Runtime) {
    let (bundle, lifetime) = (Bundle::idle(), 3 * SHORTEST);
    limit(runtime, lifetime);
    let before = Instant::now();
    runtime.create(&bundle).wait().exits(137);
    // Load can only make this longer.
    assert!(before.elapsed() >= lifetime);
}

#[on(standard)]
fn processes_that_outlive_the_first_in_a_shared_pid_namespace_are_reclaimed(runtime: &Runtime) {
    let pod = runtime.start(&Bundle::idle());
    let (member, hold) = create_held(
        runtime,
        &Bundle::sh("sleep 3599 &").join("pid", pod.namespace("pid")),
    );
    member.call("start", &[]).ok();
    member.wait().exits(0);
    let has_child = || pod.sh("ps").ok().contains("sleep 3599");
    wait_until("its child is there", has_child);
    drop(hold);
    wait_until("it is reclaimed", || !logged(runtime, "reclaim").is_empty());
    wait_until("its child is gone", || !has_child());
    assert_eq!(pod.status(), "running");
}

#[on(standard)]
fn a_timeout_of_do_is_recorded_as_a_reclaim(runtime: &Runtime) {
    runtime
        .cmd(["do", "--timeout", "100ms", "sleep", "3600"])
        .run()
        .exits(124);
    assert_eq!(events(runtime), ["create", "reclaim", "delete"]);
    assert_eq!(runtime.audit()[2]["exit_status"], 137);
}
