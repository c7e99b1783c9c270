//! Guests that are booted before their containers are known.

use std::collections::BTreeSet;
use std::fs;

use super::pods::{member, sandbox};
use super::{MIB, helpers, layers};
use crate::support::{host::Signal, *};

/// Gives the runtime one spare guest, and takes it away again when it is dropped.
struct Reserve<'a>(&'a Runtime);

impl<'a> Reserve<'a> {
    fn fill(runtime: &'a Runtime, keys: &str) -> Self {
        runtime.tier_policy(&format!("spare_guests = 1\n{keys}"));
        runtime.cmd(["pool", "spare"]).run().ok();
        Self(runtime)
    }

    /// The monitor of the one that waits, and its other processes.
    fn waiting(&self) -> (u32, BTreeSet<u32>) {
        self.0.cmd(["pool", "spare"]).run().ok();
        let mut all = self.0.spares();
        all.retain(|it| it.join("spare.sock").exists());
        assert_eq!(all.len(), 1, "{all:?}");
        let monitor = host::read(all[0].join("init.json"))
            .parse::<Value>()
            .unwrap()["pid"]
            .as_u64();
        let monitor = monitor.unwrap() as u32;
        (monitor, helpers(monitor).into_iter().collect())
    }
}

impl Drop for Reserve<'_> {
    fn drop(&mut self) {
        self.0.policy("");
        self.0.cmd(["pool", "spare"]).run();
    }
}

fn is_warm(runtime: &Runtime, container: &Container) -> bool {
    runtime
        .root()
        .join(&container.id)
        .join("spare")
        .is_symlink()
}

#[on(runsc, microvm)]
fn a_spare_is_wholly_its_containers_before_the_start_and_is_used_once(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "");
    let (spare, processes) = reserve.waiting();
    let bundle = Bundle::idle()
        .volume("data", &[])
        .set("/process/oomScoreAdj", 321);
    let container = runtime.create(
        &bundle
            .clone()
            .set("/linux/resources/memory/limit", 128 * MIB),
    );
    let cgroups = |pid: u32| host::read(format!("/proc/{pid}/cgroup"));
    for &pid in processes
        .iter()
        .chain([&spare])
        .filter(|&&pid| host::is_alive(pid))
    {
        assert_eq!(cgroups(pid), cgroups(container.pid));
        assert_eq!(host::read(format!("/proc/{pid}/oom_score_adj")), "321");
    }
    assert!(helpers(container.pid).contains(&spare));
    container.call("start", &[]).ok();
    container.sh("echo text >/data/file").ok();
    assert_eq!(host::read(bundle.path("data/file")), "text");
    container.call("verify", &[]).ok();
    container.exec(["probe", "hog", "400"]).exits(137);

    wait_until("it is replaced", || runtime.spares().len() == 2);
    assert_ne!(reserve.waiting().0, spare);
    drop(container);
    assert_eq!(runtime.spares().len(), 1);
    assert!(
        !processes
            .iter()
            .chain([&spare])
            .any(|&pid| host::is_alive(pid))
    );
}

#[on(runsc, microvm)]
fn the_evidence_is_that_of_a_cold_start(runtime: &Runtime) {
    let bundle = Bundle::sh("id; cat /proc/net/dev | grep -o '^ *[a-z0-9-]*:'");
    let cold = runtime.run(&bundle).ok();
    let reserve = Reserve::fill(runtime, "");
    let (spare, _) = reserve.waiting();
    assert_eq!(runtime.run(&bundle).ok(), cold);
    assert!(!host::is_alive(spare));
    let mut lines = runtime.audit();
    for line in &mut lines {
        ["id", "time"]
            .into_iter()
            .for_each(|key| drop(line[key].take()));
    }
    assert_eq!(lines[..2], lines[2..]);
}

#[on(runsc, microvm)]
fn a_spare_waits_in_a_jail_and_dies_with_its_containers_monitor(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "");
    let (spare, processes) = reserve.waiting();
    wait_until("it is jailed", || {
        host::status_field(spare, "Seccomp").unwrap() == "2"
    });
    assert!(host::entries(format!("/proc/{spare}/root").as_ref()).is_empty());
    let container = runtime.start(&Bundle::idle());
    host::kill(container.pid, Signal::SIGKILL);
    wait_until("the guest is gone", || {
        !processes.iter().any(|&pid| host::is_alive(pid))
    });
}

#[on(runsc)]
fn a_spare_of_another_policy_or_one_that_has_died_is_thrown_away(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "");
    let (outdated, _) = reserve.waiting();
    runtime.tier_policy("spare_guests = 1\npids_max = 99");
    assert!(!is_warm(runtime, &runtime.start(&Bundle::idle())));
    wait_until("it is gone", || !host::is_alive(outdated));

    let (dying, processes) = reserve.waiting();
    let is_kernel =
        |pid: &&u32| host::read(format!("/proc/{pid}/cmdline")).starts_with("runsc-sandbox");
    host::kill(*processes.iter().find(is_kernel).unwrap(), Signal::SIGKILL);
    wait_until("its monitor has ended", || !host::is_alive(dying));
    runtime.run(&Bundle::new(["true"])).ok();

    let (unwanted, _) = reserve.waiting();
    runtime.policy("");
    runtime.run(&Bundle::new(["true"])).ok();
    wait_until("it is gone", || {
        !host::is_alive(unwanted) && runtime.spares().is_empty()
    });
}

#[on(runsc)]
fn a_spare_of_a_runsc_that_has_been_replaced_is_not_used(runtime: &Runtime) {
    let runsc = runtime.path("runsc");
    let install = || {
        host::write(
            &runsc,
            format!("#!/bin/sh\nexec {:?} \"$@\"", programs::runsc().unwrap()),
            0o755,
        )
    };
    install();
    let reserve = Reserve::fill(runtime, &format!("[runsc]\npath = {runsc:?}"));
    assert!(is_warm(runtime, &runtime.start(&Bundle::idle())));
    reserve.waiting();
    install();
    assert!(!is_warm(runtime, &runtime.start(&Bundle::idle())));
}

#[on(runsc)]
fn of_many_starts_at_once_each_gets_a_guest_of_its_own(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "");
    let starts = (0..4).map(|number| {
        runtime
            .run_cmd(&Bundle::sh(&format!("echo {number}")), &[])
            .spawn()
    });
    for (number, mut start) in Vec::from_iter(starts).into_iter().enumerate() {
        assert_eq!(start.wait().ok(), number.to_string());
    }
    reserve.waiting();
    assert_eq!(runtime.spares().len(), 1);
}

#[on(runsc, microvm)]
fn a_spare_has_its_containers_lease(runtime: &Runtime) {
    let _reserve = Reserve::fill(runtime, "root_user = 'contain'");
    let container = runtime.start(&Bundle::idle().user(0, 0).set("/root/readonly", false));
    assert!(is_warm(runtime, &container));
    assert_eq!(container.sh("touch /file; stat -c %u /file").ok(), "0");
    container.call("verify", &[]).ok();
    let lease = runtime.audit()[0]["layers"]["host_ids"]["first"].to_string();
    let holders = || host::entries(format!("/run/stockade-ids/{lease}").as_ref()).len();
    assert_eq!(holders(), 2);
    drop(container);
    assert_eq!(holders(), 0);
}

#[on(runsc, microvm)]
fn a_spare_gets_its_containers_network_and_list(runtime: &Runtime) {
    let internet = Internet::new();
    internet.policy(runtime, "spare_guests = 1\negress = ['example.com']");
    internet.network.sh("ip -n $inner link delete side");
    let reserve = Reserve(runtime);
    let (spare, _) = reserve.waiting();
    let container = runtime.start(&internet.connect(Bundle::idle()));
    assert!(helpers(container.pid).contains(&spare));
    container.sh("wget -qO- example.com").ok();
    container.sh("wget -qO- other.test").exits(1);
    container.call("verify", &[]).ok();
}

#[on(runsc)]
fn a_spare_with_too_few_cards_gives_way_to_a_new_guest(runtime: &Runtime) {
    let _reserve = Reserve::fill(runtime, "");
    let network = Network::new();
    let bundle = Bundle::new(["ip", "-o", "-4", "address"]).join("network", network.path());
    let addresses = runtime.run(&bundle).ok();
    assert_contains(&addresses, "10.7.0.2");
    assert_contains(&addresses, "10.8.0.2");
}

#[on(runsc)]
fn a_pod_in_a_spare_takes_members_and_keeps_their_files(runtime: &Runtime) {
    let (_reserve, logs) = (Reserve::fill(runtime, ""), layers::log_folder(runtime));
    let pod = runtime.start(&layers::kubelets_pod(&logs));
    assert!(is_warm(runtime, &pod));
    let app = runtime.start(&layers::writer(
        &pod,
        "head -c 9000000 /dev/zero >/tmp/big; echo ready; exec sleep 3600",
    ));
    app.wait_for("ready");
    assert!(!is_warm(runtime, &app) && layers::taken_in(&logs) >= 9_000_000);
}

#[on(runsc)]
fn in_a_spare_a_sandbox_loses_only_the_command_that_runs_out_of_memory(runtime: &Runtime) {
    let _reserve = Reserve::fill(runtime, "");
    let sandbox = runtime.sandbox("--memory 256m");
    assert!(
        runtime
            .root()
            .join(&sandbox.name)
            .join("spare")
            .is_symlink()
    );
    sandbox.sh("sleep 3600 >/dev/null 2>&1 &").ok();
    let grow = "python3 -c 'import time\nheld = []\nwhile True: held.append(bytearray(b\"x\") * 2**20); time.sleep(0.005)'";
    assert_eq!(sandbox.result("", grow).1["ended"], "out_of_memory");
    assert_eq!(sandbox.count("sleep"), 1);
}

#[on(microvm)]
fn a_container_that_no_spare_can_hold_starts_cold(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "memory_default = '128m'");
    let (spare, _) = reserve.waiting();
    let pod = runtime.start(&sandbox().set("/linux/resources/memory/limit", 256 * MIB));
    let hog =
        member(&pod, Bundle::probe("hog 200")).set("/linux/resources/memory/limit", 256 * MIB);
    runtime.run(&hog).ok();
    assert_eq!(reserve.waiting().0, spare);
    assert!(fs::read_link(runtime.root().join(&pod.id).join("spare")).is_err());
}

#[on(runsc, microvm)]
fn a_spare_has_neither_the_limits_nor_the_cgroup_of_whoever_had_it_booted(runtime: &Runtime) {
    runtime.tier_policy("spare_guests = 1");
    let reserve = Reserve(runtime);
    let limit = "ulimit -S -t 50; ulimit -S -f 2048; renice -n 5 $$ >/dev/null";
    runtime.cmd(["pool", "spare"]).after(limit).run().ok();
    let (spare, processes) = reserve.waiting();
    assert_contains(
        &host::read(format!("/proc/{spare}/cgroup")),
        ":/stockade-spare-",
    );
    for pid in processes {
        let limits = host::read(format!("/proc/{pid}/limits"));
        let lifted = limits
            .lines()
            .filter(|it| it.contains("cpu time") || it.starts_with("Max file size"));
        assert_eq!(
            Vec::from_iter(lifted.map(|it| it.matches("unlimited").count())),
            [2, 2]
        );
        let stat = host::read(format!("/proc/{pid}/stat"));
        let nice = stat.rsplit(") ").next().unwrap().split(' ').nth(16);
        // gVisor adds one for its stubs.
        assert!(matches!(nice, Some("0" | "1")), "{stat}");
    }
}

#[on(runsc)]
fn a_running_container_keeps_a_spare_whose_record_cannot_be_read(runtime: &Runtime) {
    let reserve = Reserve::fill(runtime, "");
    let container = runtime.start(&Bundle::idle());
    let record = runtime.root().join(&container.id).join("spare/state.json");
    reserve.waiting();
    let whole = host::read(&record);
    host::write(&record, "{", 0o600);
    runtime.cmd(["pool", "spare"]).run().ok();
    container.exec(["true"]).ok();
    host::write(&record, whole, 0o600);
}
