//! Many containers in one state folder, side by side, with no failure and no leak.

use std::thread;

use crate::support::cgroups::MIB;
use crate::support::*;

/// Every fourth container is driven as an engine would, and the others by `run`.
fn live(stockade: &Cmd, bundle: &Bundle, id: &str, index: usize) {
    let folder = bundle.write(id);
    let call = |words: &[&str]| stockade.clone().args(words).in_folder(folder);
    if !index.is_multiple_of(4) {
        let output = call(&["run", id]).input(format!("{id}\n")).run();
        return assert_eq!(output.exits(7).stdout.trim_end(), id);
    }
    let mut init = call(&["create", id]).spawn();
    init.wait().ok();
    call(&["start", id]).run().ok();
    assert_eq!(call(&["exec", id, "echo", id]).run().ok(), id);
    call(&["kill", id, "KILL"]).run().ok();
    wait_until("it has stopped", || {
        call(&["state", id]).run().json()["status"] == "stopped"
    });
    call(&["delete", id]).run().ok();
}

#[on(standard, runsc)]
fn containers_side_by_side_all_succeed_and_leave_nothing(runtime: &Runtime) {
    let (count, at_once) = match (runtime.target, crate::is_exhaustive()) {
        (Target::Runsc, false) => (8, 4),
        (Target::Runsc, true) => (300, 4),
        (_, false) => (160, 16),
        (_, true) => (10_000, 16),
    };
    let ids: Vec<String> = (0..count).map(|_| runtime.new_id()).collect();
    let stockade = runtime.cmd([""; 0]);
    thread::scope(|scope| {
        for share in ids.chunks(count / at_once) {
            scope.spawn(|| {
                let bundle = Bundle::sh("read word; echo $word; exit 7").engine_seccomp();
                for (index, id) in share.iter().enumerate() {
                    live(&stockade, &bundle, id, index);
                }
                assert_eq!(
                    host::mounts_named(bundle.folder().to_str().unwrap()),
                    [""; 0]
                );
            });
        }
    });
    let audit = runtime.audit();
    for event in ["create", "delete"] {
        assert_eq!(
            audit.iter().filter(|line| line["event"] == event).count(),
            count
        );
    }
    println!(
        "{:?}: {count} containers, {at_once} at a time",
        runtime.target
    );
}

/// With the `/proc` that runsc mounts, each would leave about 145 KiB behind.
#[on(runsc)]
fn a_health_check_can_run_for_ever(runtime: &Runtime) {
    let (count, limit) = if crate::is_exhaustive() {
        (10_000, 128 * MIB)
    } else {
        (400, 16 * MIB)
    };
    let container = runtime.start(&Bundle::idle().set("/linux/resources/memory/limit", limit));
    let used = || {
        container.call("events", &["--stats"]).json()["data"]["memory"]["usage"]["usage"].clone()
    };
    for round in 0..count {
        container.exec(["true"]).ok();
        if round % (count / 5) == 20 {
            println!("{} bytes after {round} execs", used());
        }
    }
}
