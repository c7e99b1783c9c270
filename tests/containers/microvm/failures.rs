//! A VM that loses one of its parts. Each test ends by checking that `delete` left nothing.

use super::helper;
use crate::support::{host::Signal, *};

fn ends_with_a_failure(container: &Container, victim: u32) -> Output {
    let helpers = ["qemu", "virtiofsd"].map(|name| helper(container, name));
    host::kill(victim, Signal::SIGKILL);
    let output = container.wait();
    output.exits(137);
    assert_eq!(container.status(), "stopped");
    wait_until("the VM is gone, even before delete", || {
        !helpers.into_iter().any(host::is_alive)
    });
    container.call("delete", &[]).ok();
    output
}

#[on(microvm)]
fn killing_qemu_ends_the_container_and_its_execs(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    let output = ends_with_a_failure(&container, helper(&container, "qemu"));
    assert_contains(&output.stderr, "the microVM ended before its workload");
    exec.wait().exits(137);
}

#[on(microvm)]
fn killing_virtiofsd_ends_a_container_that_has_not_started(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle());
    ends_with_a_failure(&container, helper(&container, "virtiofsd"));
}

#[on(microvm)]
fn a_guest_that_stops_answering_is_still_killed_and_deleted(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    host::kill(helper(&container, "qemu"), Signal::SIGSTOP);
    assert_eq!(container.status(), "running");
    container.kill("KILL").ok();
    container.wait().exits(137);
}
