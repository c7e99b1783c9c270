//! Commands that run at the same time, and pids that come round again.

use std::fs;

use crate::support::*;

/// Starts them all before it waits for any.
fn race(commands: impl IntoIterator<Item = Cmd>) -> Vec<Output> {
    let mut running: Vec<Running> = commands.into_iter().map(Cmd::spawn).collect();
    let outputs: Vec<Output> = running.iter_mut().map(Running::wait).collect();
    for output in &outputs {
        assert!(!output.stderr.contains("panicked"), "{output}");
    }
    outputs
}

fn winners(outputs: &[Output]) -> usize {
    outputs.iter().filter(|output| output.code == 0).count()
}

fn rounds(runtime: &Runtime) -> usize {
    match (runtime.target, crate::is_exhaustive()) {
        (Target::Microvm, _) => 1,
        (Target::Runsc, false) => 2,
        (Target::Runsc, true) | (_, false) => 10,
        (_, true) => 100,
    }
}

#[on(standard, runsc, microvm)]
fn of_several_creates_starts_or_deletes_exactly_one_wins(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ran >>/volume/log; exec sleep 3600").volume("volume", &[]);
    let id = runtime.new_id();
    let all = |words: &[&str]| {
        race(vec![
            runtime.cmd(words).arg(&id).in_folder(bundle.write(&id));
            4
        ])
    };
    for round in 1..=rounds(runtime) {
        assert_eq!(winners(&all(&["create"])), 1);
        assert_eq!(winners(&all(&["start"])), 1);
        let log = || fs::read_to_string(bundle.path("volume/log")).unwrap_or_default();
        wait_until("the workload has run", || log().lines().count() >= round);
        for deleted in all(&["delete", "--force"]) {
            deleted.ok();
        }
        assert_eq!(log().lines().count(), round);
        runtime.assert_nothing_left();
    }
    let deletes = runtime
        .audit()
        .into_iter()
        .filter(|line| line["event"] == "delete");
    assert_eq!(deletes.count(), rounds(runtime));
}

#[on(standard, runsc, microvm)]
fn any_commands_at_once_on_one_id_leave_nothing_behind(runtime: &Runtime) {
    let (bundle, id) = (Bundle::idle(), runtime.new_id());
    let folder = bundle.write(&id);
    let command = |line: &str| {
        runtime
            .cmd(line.replace("ID", &id).split(' '))
            .in_folder(folder)
    };
    let mut lines = [
        "create ID",
        "start ID",
        "pause ID",
        "exec --detach ID true",
        "delete --force ID",
        "resume ID",
        "run --detach ID",
        "update --pids-limit 99 ID",
        "kill ID KILL",
        "delete ID",
        "state ID",
        "ps ID",
    ];
    for round in 0..2 * rounds(runtime) {
        if round % 2 == 1 {
            command("run --detach ID").run().ok();
        }
        lines.rotate_left(5);
        let mut running: Vec<Running> = lines.map(|line| command(line).spawn()).into();
        // An `exec` that a `pause` overtook waits, as it should, until the container goes.
        wait_until("all but one have ended", || {
            running
                .iter_mut()
                .filter_map(|it| (!it.has_ended()).then_some(()))
                .count()
                <= 1
        });
        for it in &mut running {
            wait_until("the command ends", || {
                command("delete --force ID").run().ok();
                it.has_ended()
            });
            assert!(!it.stderr.text().contains("panicked"), "{}", it.wait());
        }
        command("delete --force ID").run().ok();
        runtime.assert_nothing_left();
    }
}

#[on(standard, runsc, microvm)]
fn a_process_that_takes_over_a_dead_containers_pid_is_left_alone(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    container.kill("KILL").ok();
    container.wait().exits(137);
    let mut heir = poll(|| {
        // The tests have a pid namespace of their own, and this counter is that namespace's.
        let counter = "/proc/sys/kernel/ns_last_pid";
        let last = host::read(counter);
        fs::write(counter, (container.pid - 1).to_string()).unwrap();
        let process = Cmd::new("cat").spawn();
        fs::write(counter, last).unwrap();
        (process.pid() == container.pid).then_some(process)
    })
    .expect("the pid was never free");
    assert_eq!(container.status(), "stopped");
    container.kill("KILL").fails("not running");
    container.exec(["true"]).fails("stopped");
    container.call("pause", &[]).fails("not running");
    container.cmd("kill", &["--all"]).arg("KILL").run().ok();
    container.call("delete", &["--force"]).ok();
    heir.close_stdin();
    heir.wait().exits(0);
}

#[on(standard)]
fn list_beside_deletes_always_shows_the_container_that_stays(runtime: &Runtime) {
    let (bundle, stays) = (Bundle::idle(), runtime.start(&Bundle::idle()));
    for _ in 0..rounds(runtime) / 2 {
        let leaving: Vec<Container> = (0..4).map(|_| runtime.create(&bundle)).collect();
        let pairs = leaving
            .iter()
            .flat_map(|it| [it.cmd("delete", &["--force"]), runtime.cmd(["list"])]);
        for pair in race(pairs).chunks(2) {
            pair[0].ok();
            assert_contains(&pair[1].ok(), &stays.id);
            assert_eq!(pair[1].stderr, "");
        }
    }
}
