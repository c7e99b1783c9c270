//! Docker's limits on memory and processes.

use super::{Container, run};
use crate::rig::{self, Handler};

crate::in_each_tier!(
    a_memory_hog_exits_137_and_is_marked_oom_killed,
    update_lowers_the_memory_limit_of_a_running_container,
    the_pids_limit_gives_eagain_and_no_crash,
);

/// Touches 400 MiB.
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=400M count=1";

fn a_memory_hog_exits_137_and_is_marked_oom_killed(handler: Handler) {
    // Docker misses an OOM kill that comes before the shim watches the cgroup.
    let script = format!("until test -e /tmp/go; do sleep 0.1; done; exec {HOG}");
    let container = Container::start(handler, "--memory 64m --memory-swap 64m", &script);
    container
        .docker("exec --detach")
        .words("touch /tmp/go")
        .ok();
    assert_eq!(container.docker("wait").ok(), "137");
    rig::await_text("true", || container.inspect("{{.State.OOMKilled}}"));
}

fn update_lowers_the_memory_limit_of_a_running_container(handler: Handler) {
    let container = Container::idle(handler, "");
    // Docker 20.10 sends 0 for every other limit, which must change none of them.
    container.docker("update --cpu-shares 512").ok();
    container.exec(HOG).ok();
    // gVisor takes a moment to give freed memory back, and cgroup v1 allows no limit below usage.
    let update = container.docker("update --memory 128m --memory-swap 128m");
    rig::await_text(&container.name, || update.run().stdout);
    container.exec(HOG).exits(137);
}

fn the_pids_limit_gives_eagain_and_no_crash(handler: Handler) {
    let output = run(handler, "--pids-limit 20").sh(rig::fork_bomb(40)).ok();
    let forks = rig::forks_before_eagain(&output);
    assert!((15..20).contains(&forks), "{output}");
}
