//! What is particular to gVisor: the program that runs it, and what it does not do by itself.

use std::fs;

use crate::support::*;

fn use_as_runsc(runtime: &Runtime, script: &str) {
    let path = runtime.path("runsc");
    host::write(&path, format!("#!/bin/sh\n{script}\n"), 0o755);
    runtime.policy(&format!("[runsc]\npath = {path:?}"));
}

#[on(runsc)]
fn a_container_whose_output_nobody_reads_can_be_stopped(runtime: &Runtime) {
    let bundle = Bundle::sh("trap '' TERM; head -c 100000 /dev/zero; echo written >&2");
    let stuck = bundle.path("stuck");
    let run = runtime
        .cmd(["run", "--detach"])
        .after(&format!("mkfifo {stuck:?}; exec 1<>{stuck:?}"));
    let container = runtime.launch(run, &bundle);
    container.io.stderr.wait_for("written");
    wait_until("it has stopped", || container.kill("TERM").code != 0);
    container.wait().exits(255).fails("reader has stalled");
}

#[on(runsc)]
fn a_runsc_that_is_not_gvisor_never_gets_to_run_the_workload(runtime: &Runtime) {
    for script in [
        "exit 0",
        "exit 1",
        "sleep 60 >&- 2>&- & printf $! >sandbox.pid",
    ] {
        use_as_runsc(runtime, script);
        runtime
            .run(&Bundle::sh("echo ran"))
            .refused("untrusted", "");
    }
}

#[on(runsc)]
fn a_runsc_that_is_too_old_is_named(runtime: &Runtime) {
    use_as_runsc(
        runtime,
        "[ $1 = --version ] && echo runsc version 0.0~20221219.0 || exit 2",
    );
    runtime
        .run(&Bundle::sh("echo ran"))
        .refused("untrusted", "20240729 or newer");
}

#[on(runsc)]
fn runsc_is_given_no_path_through_a_link(runtime: &Runtime) {
    let (copy, runsc) = (runtime.path("given.json"), programs::runsc().unwrap());
    use_as_runsc(
        runtime,
        &format!("/bin/cp config.json {copy:?}; exec {runsc:?} \"$@\""),
    );
    std::os::unix::fs::symlink(".", runtime.path("link")).unwrap();
    let run = runtime
        .cmd(["--root"])
        .arg(runtime.path("link/state"))
        .arg("run");
    runtime
        .with_bundle(run, &Bundle::new(["true"]).volume("data", &[]))
        .run()
        .ok();
    let given = host::read(copy);
    assert!(
        given.contains("/state/") && !given.contains("/link/"),
        "{given}"
    );
}

#[on(runsc)]
fn a_sandbox_that_is_killed_while_it_boots_leaves_no_process(runtime: &Runtime) {
    let (booted, runsc) = (runtime.path("booted"), programs::runsc().unwrap());
    use_as_runsc(
        runtime,
        &format!("{runsc:?} \"$@\"; : >{booted:?}; exec /bin/sleep 3600"),
    );
    let mut running = runtime.cmd(["do", "true"]).spawn();
    wait_until("gVisor runs", || booted.exists());
    let id = runtime.cmd(["list", "--quiet"]).run().ok();
    running.signal(host::Signal::SIGKILL);
    running.wait();
    wait_until("it is gone", || host::processes_named(&id).is_empty());
    runtime.cmd(["delete", &id]).run().ok();
}

#[on(runsc)]
fn runsc_is_given_no_annotation_hook_or_variable_of_the_workloads(runtime: &Runtime) {
    let (copy, runsc) = (runtime.path("given.json"), programs::runsc().unwrap());
    use_as_runsc(
        runtime,
        &format!("/bin/cp config.json {copy:?}; exec {runsc:?} \"$@\""),
    );
    let bundle = Bundle::new(["true"])
        .annotate("dev.gvisor.flag.network", "marker")
        .annotate("io.kubernetes.cri-o.SandboxID", "marker")
        .push("/process/env", "SECRET=marker")
        .hook("prestart", ": marker");
    runtime.run(&bundle).ok();
    let given = host::read(copy);
    assert!(
        given.contains("ociVersion") && !given.contains("marker"),
        "{given}"
    );
}

#[on(runsc)]
fn the_sandbox_runs_as_nobody_and_leaves_the_callers_files_alone(runtime: &Runtime) {
    use std::os::unix::fs::MetadataExt;
    let log = runtime.path("log");
    let command = runtime
        .cmd(["run", "--detach"])
        .after(&format!("exec >{log:?}"));
    let bundle = Bundle::sh("echo ready; exec sleep 3600");
    let container = runtime.launch(command, &bundle);
    wait_until("it has written", || host::read(&log) == "ready");
    assert_eq!(fs::metadata(&log).unwrap().uid(), 0);
    let processes = host::processes_named(&container.id);
    let (sandbox, _) = processes
        .iter()
        .find(|(_, line)| line.starts_with("runsc-sandbox"))
        .unwrap();
    assert!(
        host::status_field(*sandbox, "Uid")
            .unwrap()
            .starts_with("65534")
    );
    assert!(host::entries(&bundle.in_image("/dev")).is_empty());
}

#[on(runsc)]
fn a_root_that_is_kept_cannot_lift_its_process_cap(runtime: &Runtime) {
    runtime.tier_policy("root_user = \"keep\"");
    let container = runtime.start(
        &Bundle::idle()
            .user(0, 0)
            .set("/linux/resources/pids/limit", 10),
    );
    container.call("update", &["--pids-limit", "12"]).ok();
    container
        .sh("echo 99 >/sys/fs/cgroup/pids/pids.max")
        .fails("Read-only");
    container.sh("ulimit -u 999").fails("not permitted");
    container
        .exec(["probe", "fork", "99"])
        .report()
        .has(&[("forked", "9")]);
}

#[on(runsc)]
fn an_image_cannot_choose_where_the_kernels_files_go(runtime: &Runtime) {
    let bundle = Bundle::new(["true"]).link("/dev", "/tmp");
    runtime
        .run(&bundle)
        .fails("/dev must be mounted on ordinary directory");
}

#[on(runsc)]
fn what_gvisor_cannot_do_is_refused(runtime: &Runtime) {
    runtime
        .run(&Bundle::new(["true"]).user_namespace(100_000))
        .refused("untrusted", "user namespace");
    let pod = runtime.start(&Bundle::idle());
    let half_joined = Bundle::new(["true"]).join("ipc", pod.namespace("ipc"));
    runtime
        .run(&half_joined)
        .refused("untrusted", "two networks");
    let capped = half_joined
        .join("network", pod.namespace("net"))
        .set("/linux/resources/pids/limit", 9);
    runtime
        .run(&capped)
        .refused("untrusted", "lower process cap");
}

#[on(runsc)]
fn a_member_cannot_be_paused_alone_nor_limited_while_its_guest_is(runtime: &Runtime) {
    let pod = runtime.start(&Bundle::idle());
    let app = runtime.start(&Bundle::idle().join("network", pod.namespace("net")));
    app.call("pause", &[]).fails("only a whole sandbox");

    let update = || {
        runtime
            .cmd(["update", "--memory", "33554432", &app.id])
            .run()
    };
    pod.call("pause", &[]).ok();
    update().fails("resume that first");
    pod.call("resume", &[]).ok();
    update().ok();
}

#[on(runsc)]
fn a_borrowed_network_is_given_back_and_never_taken_from_a_process(runtime: &Runtime) {
    let name = host::unique_name();
    let inside = |script: &str| Cmd::new("ip").args(["netns", "exec", &name, "sh", "-c", script]);
    Cmd::new("ip").args(["netns", "add", &name]).run().ok();
    let pair = "ip link add e0 type veth peer e1; ip address add 10.9.0.2/24 dev e0";
    inside(&format!(
        "{pair}; ip link set lo up; ip link set e0 up; ip route add default via 10.9.0.1"
    ))
    .run()
    .ok();
    let settings = || inside("ip -4 -brief address; ip route; ip rule").run().ok();
    let before = settings();
    host::write(
        runtime.path("resolv.conf"),
        "nameserver 127.0.0.11\n",
        0o644,
    );
    let bundle = Bundle::new(["ip", "address"]).join("network", format!("/run/netns/{name}"));
    let bundle = bundle.bind(runtime.path("resolv.conf"), "/etc/resolv.conf", &[]);
    assert_contains(&runtime.run(&bundle).ok(), "10.9.0.2");
    assert_eq!(settings(), before);

    let mut holder = inside("echo ready; exec cat").spawn();
    holder.stdout.wait_for("ready");
    let taker = Bundle::new(["true"]).join("network", format!("/proc/{}/ns/net", holder.pid()));
    runtime.tier_policy("local_access = ['0.0.0.0/0', '::/0']");
    runtime.run(&taker).refused("untrusted", "share a network");
    holder.close_stdin();
    holder.wait().ok();
    Cmd::new("ip").args(["netns", "delete", &name]).run().ok();
}

#[on(runsc)]
fn a_guest_that_is_refused_a_native_containers_network_leaves_its_rules_as_they_were(
    runtime: &Runtime,
) {
    let network = Network::new();
    let native = runtime
        .called("stockade-standard")
        .args(["run", "--detach"]);
    let owner = runtime.launch(native, &Bundle::idle().join("network", network.path()));
    let rules = || network.sh("ip netns exec $inner nft list ruleset");
    let before = rules();
    let guest = Bundle::new(["true"]).join("network", owner.namespace("net"));
    network
        .outside(runtime.run_cmd(&guest, &[]))
        .run()
        .refused("untrusted", "share a network");
    assert_eq!(rules(), before);
}

#[on(runsc)]
fn read_only_and_masked_paths_bind_the_file_server_too(runtime: &Runtime) {
    let bundle = Bundle::idle().volume("data", &[]);
    let bundle = bundle
        .push("/linux/readonlyPaths", "/data/kept")
        .push("/linux/maskedPaths", "/data/hidden");
    fs::create_dir(bundle.path("data/kept")).unwrap();
    host::set_mode(bundle.path("data/kept"), 0o777);
    for name in ["hidden", "shown"] {
        host::write(bundle.path("data").join(name), "canary", 0o644);
    }
    let container = runtime.start(&bundle);
    container.sh("touch /data/kept/file").fails("Read-only");
    assert_eq!(container.sh("cat /data/shown /data/hidden").ok(), "canary");

    let processes = host::processes_named(&container.id);
    let (server, _) = processes
        .iter()
        .find(|(_, line)| line.starts_with("runsc-gofer"))
        .unwrap();
    let shares = fs::read_dir(format!("/proc/{server}/root/shared/volumes")).unwrap();
    let data = shares
        .map(|it| it.unwrap().path())
        .find(|it| it.join("shown").exists())
        .unwrap();
    fs::write(data.join("file"), "").unwrap();
    let refused = fs::write(data.join("kept/file"), "").unwrap_err();
    assert_eq!(refused.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    assert_eq!(host::read(data.join("shown")), "canary");
    assert_ne!(
        fs::read_to_string(data.join("hidden")).unwrap_or_default(),
        "canary"
    );
}

#[on(runsc)]
fn exec_and_update_work_before_start(runtime: &Runtime) {
    let container = runtime.create(&Bundle::idle());
    container.exec(["true"]).ok();
    container.call("update", &["--pids-limit", "9"]).ok();
    container.call("start", &[]).ok();
    assert_eq!(container.sh("cat /sys/fs/cgroup/pids/pids.max").ok(), "9");
}

#[on(runsc)]
fn only_with_direct_files_does_the_kernel_hold_files_of_the_hosts(runtime: &Runtime) {
    let bundle = Bundle::sh("echo ready; exec sleep 3600").volume("data", &[]);
    for direct_files in [false, true] {
        runtime.policy(&format!("[runsc]\ndirect_files = {direct_files}"));
        let container = runtime.start(&bundle);
        container.sh("echo text >/data/file").ok();
        assert_eq!(host::read(bundle.path("data/file")), "text");
        let processes = host::processes_named(&container.id);
        let (kernel, _) = processes
            .iter()
            .find(|(_, line)| line.starts_with("runsc-sandbox"))
            .unwrap();
        let mut held = fs::read_dir(format!("/proc/{kernel}/fd"))
            .unwrap()
            .flatten();
        assert_eq!(held.any(|it| it.path().is_dir()), direct_files);
        let verified = container.call("verify", &[]).ok();
        assert_eq!(verified.contains("as root"), direct_files, "{verified}");
        let relaxations = runtime
            .audit()
            .into_iter()
            .rfind(|it| it["event"] == "create")
            .unwrap()["relaxations"]
            .to_string();
        assert_eq!(relaxations.contains("direct_files"), direct_files);
    }
}
