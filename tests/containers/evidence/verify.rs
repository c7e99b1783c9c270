use std::fs;

use super::*;

/// Asserts that `verify` fails for this check, and returns what it found.
#[track_caller]
fn drift(container: &Container, check: &str) -> String {
    let report = findings(container.cmd("verify", &[]), 1);
    let check = item(&report["checks"], "name", check);
    assert_eq!(
        (&report["result"], &check["result"]),
        (&json!("drifted"), &json!("drifted")),
        "{report:#}"
    );
    check["found"].as_str().unwrap().into()
}

/// Moves a process to the test's own cgroup.
fn move_out(pid: u32) {
    let own = host::cgroup_of(std::process::id(), "pids");
    fs::write(own.join("cgroup.procs"), pid.to_string()).unwrap();
}

/// Runs a shell as the host's root, with the container's mounts.
fn as_root_inside(container: &Container, script: &str) -> Cmd {
    let enter = Cmd::new("nsenter").args(["--mount", "--target", &container.pid.to_string()]);
    enter
        .args(["/bin/sh", "-c", script])
        .env("PATH", "/bin:/usr/bin")
}

#[on(trusted, standard, runsc, microvm)]
fn an_untouched_container_verifies_all_through_its_life(runtime: &Runtime) {
    let limits =
        json!({"pids": {"limit": 50}, "memory": {"limit": 200_000_000}, "cpu": {"quota": 90_000}});
    let bundle = Bundle::idle()
        .set("/linux/resources", limits)
        .engine_seccomp()
        .volume("data", &["ro"]);
    let container = runtime.create(&bundle);
    let verify = || findings(container.cmd("verify", &[]), 0);
    assert_eq!(verify()["status"], "created");
    container.call("start", &[]).ok();
    let _exec = container.exec_detached(&["--user", "1000:1000"], &["sleep", "3600"]);
    container
        .call("update", &["--pids-limit", "60", "--cpu-quota", "80000"])
        .ok();
    let report = verify();
    assert_eq!(report["tier"], runtime.target.tier());
    assert_eq!(report["backend"], runtime.target.backend());
    let own = if runtime.target.has_guest() {
        "guest"
    } else {
        "seccomp"
    };
    for name in [
        own,
        "namespaces",
        "cgroup",
        "pids.max",
        "memory.max",
        "cpu.max",
    ] {
        assert_eq!(item(&report["checks"], "name", name)["result"], "verified");
    }
    container.call("pause", &[]).ok();
    assert_eq!(verify()["status"], "paused");
    container.kill("KILL").ok();
    container.wait();
    assert_eq!(
        findings(container.cmd("verify", &[]), 1)["result"],
        "inactive"
    );
}

#[on(standard, runsc)]
fn a_raised_process_limit_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    fs::write(
        host::cgroup_of(container.pid, "pids").join("pids.max"),
        "9999",
    )
    .unwrap();
    assert_eq!(drift(&container, "pids.max"), "9999");
    assert_contains(&container.call("verify", &[]).exits(1).stdout, "found 9999");
}

#[on(standard, runsc)]
fn a_first_process_moved_out_of_its_cgroup_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    move_out(container.pid);
    assert_contains(
        &drift(&container, "cgroup"),
        &format!("pid {} is outside", container.pid),
    );
}

#[on(runsc, microvm)]
fn a_guests_kernel_moved_out_of_its_cgroup_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let report = findings(container.cmd("verify", &[]), 0);
    let recorded = item(&report["checks"], "name", "guest")["recorded"]
        .as_str()
        .unwrap();
    let (_, pid) = recorded.split_once("(pid ").unwrap();
    move_out(pid.split(')').next().unwrap().parse().unwrap());
    assert_contains(&drift(&container, "guest"), "outside the cgroup");
}

#[on(runsc)]
fn a_container_in_anothers_guest_verifies(runtime: &Runtime) {
    let pod = runtime.start(&Bundle::idle());
    let member = Bundle::idle()
        .join("network", pod.namespace("net"))
        .join("ipc", pod.namespace("ipc"));
    let member = runtime.start(&member);
    member.call("verify", &[]).ok();
    pod.call("verify", &[]).ok();
}

#[on(standard)]
fn what_the_kernel_does_not_report_is_shown_as_recorded(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let report = findings(container.cmd("verify", &[]), 0);
    assert_eq!(
        item(&report["checks"], "name", "landlock")["result"],
        "recorded"
    );
}

#[on(standard)]
fn links_in_the_image_a_user_namespace_and_nested_mounts_are_no_drift(runtime: &Runtime) {
    let bundle = Bundle::idle()
        .link("/var/run", "/tmp")
        .volume("data", &["ro"]);
    let _nested = host::Mount::tmpfs(bundle.path("data/nested"));
    let bundle = bundle
        .mount("tmpfs", "/var/run/a b", &[])
        .mount("tmpfs", "/dev/shm", &[])
        .mount("cgroup", "/sys/fs/cgroup", &["ro"])
        .user_namespace(100_000);
    runtime.start(&bundle).call("verify", &[]).ok();
}

#[on(standard)]
fn any_other_process_moved_out_of_the_cgroup_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    move_out(exec.pid);
    assert_contains(
        &drift(&container, "cgroup"),
        &format!("pid {} is outside", exec.pid),
    );
}

#[on(standard)]
fn an_unconfined_process_in_the_container_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let mut intruder = as_root_inside(&container, "echo in; read line").spawn();
    intruder.stdout.wait_for("in");
    let report = findings(container.cmd("verify", &[]), 1);
    for name in [
        "user",
        "capabilities",
        "no_new_privs",
        "seccomp",
        "namespaces",
        "cgroup",
    ] {
        assert_mentions(
            &item(&report["checks"], "name", name)["found"],
            &format!("pid {} ", intruder.pid()),
        );
    }
    intruder.close_stdin();
    intruder.wait();
}

#[on(standard)]
fn a_mount_that_is_added_removed_or_made_writable_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().volume("data", &["ro"]));
    let script = "mount -t tmpfs none /var && umount /proc/keys /dev/shm && mount -o remount,bind,rw none /data";
    as_root_inside(&container, script).run().ok();
    let found = drift(&container, "mounts");
    for part in [
        "/var has a mount",
        "/proc/keys is not masked",
        "/dev/shm is not mounted",
        "/data is writable",
    ] {
        assert_contains(&found, part);
    }
}

#[on(standard)]
fn a_lifted_mount_restriction_is_drift(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle().volume("data", &["nosuid", "noexec"]));
    as_root_inside(&container, "mount -o remount,bind,nosuid,exec none /data")
        .run()
        .ok();
    assert_eq!(drift(&container, "mounts"), "/data has lost noexec");
}

#[on(standard)]
fn a_device_granted_later_is_drift_where_the_kernel_lists_devices(runtime: &Runtime) {
    let container = runtime.start(&Bundle::idle());
    let report = findings(container.cmd("verify", &[]), 0);
    let expected = if host::has_cgroup_v2() {
        "recorded"
    } else {
        "verified"
    };
    assert_eq!(
        item(&report["checks"], "name", "devices")["result"],
        expected
    );
    if !host::has_cgroup_v2() {
        fs::write(
            host::cgroup_of(container.pid, "devices").join("devices.allow"),
            "c 60:9 r",
        )
        .unwrap();
        assert_eq!(drift(&container, "devices"), "c 60:9 r");
    }
}

#[on(standard)]
fn a_dead_reclaimer_is_drift_and_ends_exec(runtime: &Runtime) {
    runtime.tier_policy("max_lifetime = \"1h\"");
    let container = runtime.start(&Bundle::idle());
    container.call("verify", &[]).ok();
    host::kill(runtime.reclaimers()[0], host::Signal::SIGKILL);
    assert_contains(&drift(&container, "max_lifetime"), "gone");
    container
        .exec(["true"])
        .refused("standard", "reclaimer is gone");
}

#[on(standard)]
fn verify_finds_the_engines_folders_and_tells_runcs_containers_apart(runtime: &Runtime) {
    require!(
        Target::Runc.obstacle().is_none(),
        "no runc: run scripts/setup"
    );
    let runc = Runtime::new(Target::Runc);
    let theirs = runc.start(&Bundle::idle());
    let ours = runtime.start(&in_pod(Bundle::idle(), HOSTILE_NAME));
    let verify = |what: &str| {
        let (docker, containerd) = (
            "/run/docker/runtime-runc/moby",
            "/run/containerd/runc/k8s.io",
        );
        let (theirs, ours) = (runc.root(), runtime.root());
        let script = format!(
            "mount -t tmpfs none /run && mkdir -p {docker} {containerd} && \
                 mount --bind {theirs:?} {docker} && mount --bind {ours:?} {containerd}"
        );
        with_mounts(
            Cmd::new(programs::stockade()).args(["verify", what]),
            &script,
        )
    };
    let all = &findings(verify("--all"), 0)["containers"];
    assert_eq!(item(all, "id", &theirs.id)["result"], "foreign");
    assert_eq!(item(all, "id", &ours.id)["result"], "verified");
    let table = verify("--all").run().ok();
    assert_harmless(&table);
    assert_contains(&table, "agents/a");
    assert_contains(&table, "not Stockade's");
    verify(ours.id.trim_end_matches('x')).run().ok();
    verify(&theirs.id).run().exits(1);
    verify("absent").run().fails("does not exist");

    fs::write(host::cgroup_of(ours.pid, "pids").join("pids.max"), "max").unwrap();
    assert_contains(&verify("--all").run().exits(1).stdout, "found no limit");
}
