//! Scopes of the system's manager, and of a user's.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::support::{cgroups::*, user::User, *};

fn systemctl(args: &[&str]) -> String {
    Cmd::new("systemctl").args(args).run().ok()
}

/// Held by a test that no reload may disturb.
fn without_reloads() -> MutexGuard<'static, ()> {
    static RELOADS: Mutex<()> = Mutex::new(());
    RELOADS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn reload() {
    let _alone = without_reloads();
    systemctl(&["daemon-reload"]);
}

fn property(id: &str, name: &str) -> String {
    systemctl(&["show", "--value", "-p", name, &format!("test-{id}.scope")])
}

#[on(trusted)]
fn the_container_is_in_a_delegated_scope_that_delete_removes(runtime: &Runtime) {
    let id = runtime.new_id();
    let bundle = Bundle::idle().annotate("org.systemd.property.TimeoutStopUSec", "uint64 7000000");
    let container =
        runtime.start(&bundle.set("/linux/cgroupsPath", format!("pods-a.slice:test:{id}")));
    assert!(
        container
            .cgroup("")
            .ends_with(format!("pods.slice/pods-a.slice/test-{id}.scope"))
    );
    assert_eq!(property(&id, "Delegate"), "yes");
    assert_eq!(property(&id, "TimeoutStopUSec"), "7s");
    drop(container);
    assert_eq!(property(&id, "LoadState"), "not-found");
}

#[on(trusted)]
fn limits_and_device_rules_survive_an_update_and_a_reload_with_no_gap(runtime: &Runtime) {
    let watcher = "while :; do echo >/dev/null || echo lost; cat /c2 2>&1 | grep -v permitted; sleep 0.2; done";
    let resources = json!({
        "pids": {"limit": 30}, "memory": memory(64),
        "cpu": {"quota": 150_000, "period": 200_000, "shares": 512, "cpus": "0"},
        "blockIO": {"throttleReadBpsDevice": [{"major": 7, "minor": 0, "rate": MIB}]},
        "unified": {"memory.high": "60M"},
        "devices": [{"allow": true, "type": "c", "major": UNUSED_MAJOR, "minor": 1, "access": "r"}],
    });
    let container = runtime.start(&limited(with_device_nodes(Bundle::sh(watcher)), resources));
    container.update(json!({"pids": {"limit": 25}})).ok();
    let files = [
        "pids.max",
        "memory.max",
        "memory.swap.max",
        "memory.high",
        "cpu.max",
        "cpu.weight",
        "cpuset.cpus",
        "io.max",
    ];
    let values = || files.map(|file| container.cgroup_value(file, file));
    let before = values();
    reload();
    assert_eq!(property(&container.id, "TasksMax"), "25");
    assert_eq!(values(), before);
    assert_eq!(before[..3], ["25", "67108864", "0"]);
    let report = container
        .sh("probe try read:/c1 write:/c1 read:/c2")
        .report();
    report.has(&[
        ("read:/c1", "ENXIO"),
        ("write:/c1", "EPERM"),
        ("read:/c2", "EPERM"),
    ]);
    assert_eq!(container.io.stdout.text(), "");
}

#[on(trusted)]
fn an_id_can_be_used_again_after_an_oom_kill_has_failed_its_unit(runtime: &Runtime) {
    let hog = limited(
        Bundle::sh("read line; exec probe hog 64"),
        json!({"memory": memory(24)}),
    );
    let container = runtime.start(&hog.annotate("org.systemd.property.OOMPolicy", "'stop'"));
    let id = container.id.clone();
    container.io.send("\n");
    container.wait().exits(137);
    // The unit stays as evidence until the container is deleted.
    wait_until("the unit has failed", || {
        property(&id, "ActiveState") == "failed"
    });
    assert_eq!(property(&id, "Result"), "oom-kill");
    drop(container);
    assert_eq!(property(&id, "LoadState"), "not-found");
    let again = runtime
        .cmd(["run", "--bundle"])
        .arg(Bundle::sh("echo again").write(&id));
    assert_eq!(again.arg(&id).run().ok(), "again");
}

#[on(trusted)]
fn run_leaves_no_unit_and_its_id_can_be_used_again_at_once(runtime: &Runtime) {
    let id = runtime.new_id();
    let run = |bundle: Bundle| {
        runtime
            .cmd(["run", "--bundle"])
            .arg(bundle.write(&id))
            .arg(&id)
    };
    for status in [0, 3, 0] {
        run(Bundle::sh(&format!(
            "grep -q {id}.scope /proc/self/cgroup && exit {status}"
        )))
        .run()
        .exits(status);
    }
    wait_until("the unit has gone", || {
        property(&id, "LoadState") == "not-found"
    });
    // Its unit fails, though the workload ends in good order.
    let hog = limited(
        Bundle::sh("trap 'exit 4' TERM; probe hog 64; while :; do sleep 0.2; done"),
        json!({"memory": memory(24)}),
    );
    run(hog.annotate("org.systemd.property.OOMPolicy", "'stop'"))
        .run()
        .exits(4);
    wait_until("the failed unit has gone", || {
        property(&id, "LoadState") == "not-found"
    });
    runtime.assert_nothing_left();
}

#[on(trusted)]
fn an_empty_scope_that_systemd_overlooked_does_not_block_its_id(runtime: &Runtime) {
    // A scope of a process that has already ended never becomes empty, so systemd is not told. A reload would find it.
    let _undisturbed = without_reloads();

    let overlooked = || {
        let (id, mut ended) = (
            runtime.new_id(),
            std::process::Command::new("true").spawn().unwrap(),
        );
        wait_until("it has ended", || !host::is_alive(ended.id()));
        let call = format!(
            "call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
                 StartTransientUnit ssa(sv)a(sa(sv)) test-{id}.scope fail 1 PIDs au 1 {} 0",
            ended.id()
        );
        Cmd::new("busctl").args(call.split(' ')).run().ok();
        wait_until("the unit is active", || {
            property(&id, "ActiveState") == "active"
        });
        ended.wait().unwrap();
        id
    };
    let run = |id: &str| {
        runtime
            .cmd(["run", "--bundle"])
            .arg(Bundle::sh("echo ran").write(id))
            .arg(id)
            .run()
    };
    let (ours, strangers) = (overlooked(), overlooked());
    let folder = format!("/sys/fs/cgroup/system.slice/test-{ours}.scope");
    rustix::fs::setxattr(
        folder,
        "user.stockade.owner",
        b"ended",
        rustix::fs::XattrFlags::CREATE,
    )
    .unwrap();
    assert_eq!(run(&ours).ok(), "ran");
    run(&strangers).fails("already");
    systemctl(&["stop", &format!("test-{strangers}.scope")]);
}

#[on(trusted)]
fn run_leaves_no_process_that_outlived_the_first(runtime: &Runtime) {
    runtime
        .run(&Bundle::sh("sleep 3600 <&- >&- 2>&- &").without_namespace("pid"))
        .ok();
    runtime.assert_nothing_left();
}

#[on(trusted)]
fn a_failed_unit_that_nobody_reset_does_not_block_its_name(runtime: &Runtime) {
    let bundle = Bundle::idle().annotate("org.systemd.property.RuntimeMaxSec", "1");
    let failed = runtime.create(&bundle.annotate("org.systemd.property.KillSignal", "9"));
    wait_until("the unit has failed", || {
        property(&failed.id, "ActiveState") == "failed"
    });
    let successor = Bundle::sh("echo ran").set("/linux/cgroupsPath", path_named(&failed.id));
    assert_eq!(runtime.run(&successor).ok(), "ran");
}

#[on(trusted)]
fn an_idle_cpu_weight_survives_a_reload(runtime: &Runtime) {
    let container = runtime.start(&limited(Bundle::idle(), json!({"cpu": {"idle": 1}})));
    reload();
    assert_eq!(container.cgroup_value("cpu.idle", "cpu.idle"), "1");
}

#[on(trusted)]
fn a_service_of_type_notify_is_started_once_its_container_is_ready(runtime: &Runtime) {
    for flags in [&[][..], &["--detach"]] {
        let (unit, bundle) = (
            host::unique_name(),
            Bundle::sh("sleep 1; touch /tmp/up; probe notify READY=1; exec sleep 3600"),
        );
        let id = runtime.new_id();
        let run = runtime
            .cmd(["run"])
            .args(flags)
            .arg("--bundle")
            .arg(bundle.write(&id))
            .arg(&id);
        run.under(Cmd::new("systemd-run").args([
            "--collect",
            "--service-type=notify",
            "--unit",
            &unit,
        ]))
        .run()
        .ok();
        assert!(bundle.in_image("/tmp/up").exists());
        assert_eq!(systemctl(&["is-active", &unit]), "active");
        runtime.cmd(["delete", "--force", &id]).run().ok();
    }
}

#[on(trusted)]
fn systemd_is_reached_through_the_broker_where_its_own_socket_is_not_shared(runtime: &Runtime) {
    let run = runtime.run_cmd(&Bundle::new(["cat", "/proc/self/cgroup"]), &[]);
    let hidden = run.after("mount --bind /dev/null /run/systemd/private");
    assert_contains(
        &hidden.under(Cmd::new("unshare").arg("--mount")).run().ok(),
        ".scope",
    );
}

#[on(standard)]
fn a_confined_workload_cannot_set_its_units_properties(runtime: &Runtime) {
    let bundle = Bundle::idle().annotate("org.systemd.property.TimeoutStopUSec", "uint64 7000000");
    let container = runtime.create(&bundle);
    assert_eq!(property(&container.id, "TasksMax"), "512");
    assert_ne!(property(&container.id, "TimeoutStopUSec"), "7s");
}

#[test]
fn an_ordinary_user_runs_do_with_its_limits_enforced() {
    let user = User::with_manager();
    let probe = format!("{}:/probe:ro", programs::probe().display());
    let script = "cat /proc/self/cgroup >&2; /probe fork 40; exec /probe hog 200";
    let command = user.cmd(["do", "--pids", "10", "--memory", "32M", "-v", &probe]);
    let output = command.args(["--", "sh", "-c", script]).run();
    assert_contains(&output.exits(137).stdout, "error=EAGAIN");
    assert_contains(
        &host::read(user.home.join("state/stockade/audit.jsonl")),
        "standard",
    );
    assert!(user.state_root().is_dir());
    user.assert_nothing_left();
}

#[test]
fn an_ordinary_users_confined_container_gets_a_scope_and_every_command_works() {
    let user = User::with_manager();
    let id = user.start("standard", &user.bundle(Bundle::idle()));
    let call = |args: &[&str]| user.cmd(args).run();
    let pid = call(&["state", &id]).json()["pid"].as_u64().unwrap();
    let cgroup = host::cgroup_of(pid.try_into().unwrap(), "");
    assert!(cgroup.starts_with("/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service"));
    assert_eq!(host::read(cgroup.join("pids.max")), "512");
    call(&["update", "--pids-limit", "5", &id]).ok();
    let report = call(&["exec", &id, "probe", "fork", "20"]).report();
    report.has(&[("forked", "3"), ("error", "EAGAIN")]);
    call(&["pause", &id]).ok();
    assert_eq!(host::read(cgroup.join("cgroup.freeze")), "1");
    call(&["delete", "--force", &id]).ok();
    user.assert_nothing_left();
}

#[test]
fn a_controller_that_is_not_delegated_to_the_user_is_an_error() {
    let user = User::with_manager();
    let pages = json!({"hugepageLimits": [{"pageSize": "2MB", "limit": 0}]});
    let bundle = limited(user.bundle(Bundle::sh("echo ran")), pages);
    let output = user.launch(["--tier", "trusted", "--systemd-cgroup", "run"], &bundle);
    assert_eq!(output.fails("hugetlb.2MB.max").stdout, "");
    user.assert_nothing_left();
}
