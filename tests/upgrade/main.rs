//! The last release makes containers, its binary is replaced, and this build takes them over.
//! See docs/robustness.md.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod lists;
mod local_access;
mod sandboxes;
mod volumes;

use std::path::{Path, PathBuf};
use std::{env, fs};

use support::{cgroups::MIB, *};

fn last_release(name: &str) -> PathBuf {
    let folder = env::var_os("STOCKADE_TEST_LAST_RELEASE");
    PathBuf::from(folder.expect("run these with `make test-upgrade`")).join(name)
}

/// With the gateway that lies beside it.
fn install<'a>(runtime: &'a Runtime, binary: &Path) -> &'a Runtime {
    runtime.install(binary, &last_release("guest"));
    let new = runtime.path("installed/new");
    programs::copy_program(&binary.with_file_name("stockade-gateway"), &new);
    fs::rename(new, runtime.path("installed/stockade-gateway")).unwrap();
    runtime
}

fn install_last_release(runtime: &Runtime) -> &Runtime {
    install(runtime, &last_release("stockade"))
}

/// Replaces the binaries, and leaves the last release's guest image.
fn upgrade(runtime: &Runtime) -> &Runtime {
    install(runtime, &programs::stockade())
}

/// Says that it is up, and ends with 7 on SIGTERM.
fn service() -> Bundle {
    let script = "trap 'exit 7' TERM; httpd -p 8080 -h /etc; echo up; sleep 3600 & wait";
    let limits = json!({"pids": {"limit": 50}, "memory": {"limit": 256 * MIB}});
    Bundle::sh(script).set("/linux/resources", limits)
}

#[track_caller]
fn serve<'a>(runtime: &'a Runtime, bundle: &Bundle) -> Container<'a> {
    let container = runtime.start(bundle);
    container.wait_for("up");
    container
}

/// Runs `state`, `exec`, `update` and `verify` on a running service.
#[track_caller]
fn manage(runtime: &Runtime, container: &Container) {
    let state = container.state();
    assert_eq!(
        [&state["status"], &state["pid"]],
        [&json!("running"), &json!(container.pid)]
    );
    assert_eq!(
        state["annotations"]["dev.stockade.backend"],
        runtime.target.backend()
    );
    container.call("verify", &[]).ok();

    let (uid, userns) = match runtime.target.is_confined() {
        true => ("65532", "EPERM"),
        false => ("0", "ok"),
    };
    let seen = container.sh("probe report ids; probe try userns").report();
    seen.has(&[("uid", uid), ("userns", userns)]);
    container.sh("exit 3").exits(3);

    container.call("update", &["--pids-limit", "30"]).ok();
    let bomb = container.exec(["probe", "fork", "100"]).report();
    assert!(
        (20..30).contains(&bomb.has(&[("error", "EAGAIN")]).number("forked")),
        "{bomb:?}"
    );
    container.call("verify", &[]).ok();
}

/// The audit log's lines for one `manage`.
const MANAGED: [&str; 4] = ["exec", "exec", "update", "exec"];

/// Runs `kill` and `delete` on a service, and checks all that the audit log has about it.
#[track_caller]
fn retire(runtime: &Runtime, container: &Container, between: &[&str]) {
    container.kill("TERM").ok();
    container.wait().exits(7);
    assert_eq!(container.status(), "stopped");
    container.call("delete", &[]).ok();
    container.call("state", &[]).fails("does not exist");
    assert_eq!(
        events(runtime, container),
        [&["create"], between, &["delete"]].concat()
    );
}

/// What the audit log has about a container. Each line has to be whole, and to name its backend.
#[track_caller]
fn events(runtime: &Runtime, container: &Container) -> Vec<String> {
    let event = |line: Value| {
        assert_eq!(line["version"], 1);
        assert_eq!(
            [&line["tier"], &line["backend"]],
            [runtime.target.tier(), runtime.target.backend()]
        );
        line["event"].as_str().unwrap().to_owned()
    };
    let lines = runtime.audit().into_iter();
    lines
        .filter(|line| line["id"] == container.id)
        .map(event)
        .collect()
}

fn pod_in(network: &Network) -> Bundle {
    service()
        .annotate("io.kubernetes.cri.container-type", "sandbox")
        .join("network", network.path())
}

fn member(pod: &Container) -> Bundle {
    let kinds = [("network", "net"), ("ipc", "ipc"), ("uts", "uts")];
    let join = |bundle: Bundle, (kind, name)| bundle.join(kind, pod.namespace(name));
    let script = "trap 'exit 7' TERM; echo up; sleep 3600 & wait";
    kinds
        .into_iter()
        .fold(service().args(["sh", "-c", script]), join)
        .annotate("io.kubernetes.cri.container-type", "container")
        .annotate("io.kubernetes.cri.sandbox-id", &pod.id)
}

/// Asserts that the world reaches a service in the network.
#[track_caller]
fn assert_serves(network: &Network) {
    let page = network.sh("ip netns exec $outer busybox wget -qO- http://10.7.0.2:8080/group");
    assert_contains(&page, "user:x:1000:");
}

/// Asserts that the host's kernel has the network again.
#[track_caller]
fn assert_given_back(network: &Network) {
    assert_eq!(
        network.sh("ip netns exec $inner ls /sys/class/net | xargs"),
        "eth0 lo side"
    );
    assert_eq!(network.sh("tc -n $inner filter show dev eth0 ingress"), "");
    assert_contains(&network.sh("ip -n $inner route"), "default via 10.7.0.1");
    network.sh("ip netns exec $outer busybox ping -c 1 10.7.0.2");
}

#[on(trusted, standard, runsc, microvm)]
fn a_running_container_is_managed_to_its_end(runtime: &Runtime) {
    let container = serve(install_last_release(runtime), &service());
    let exec = container.exec_detached(&[], &["sleep", "3600"]);
    let (state, log) = (
        container.state(),
        fs::read(runtime.path("audit.jsonl")).unwrap(),
    );
    upgrade(runtime);
    assert_eq!(container.state(), state);
    assert_eq!(runtime.cmd(["list", "--quiet"]).run().ok(), container.id);
    manage(runtime, &container);
    retire(runtime, &container, &[&["exec"], &MANAGED[..]].concat());
    exec.wait().exits(137);
    assert!(
        fs::read(runtime.path("audit.jsonl"))
            .unwrap()
            .starts_with(&log)
    );
}

#[on(trusted, standard, runsc, microvm)]
fn a_container_that_was_only_created_is_started(runtime: &Runtime) {
    let container = install_last_release(runtime).create(&service());
    upgrade(runtime);
    assert_eq!(container.status(), "created");
    container.call("start", &[]).ok();
    container.wait_for("up");
    manage(runtime, &container);
    retire(runtime, &container, &MANAGED);
}

#[on(standard, runsc, microvm)]
fn a_container_with_a_lifetime_keeps_its_reclaimer_until_it_is_deleted(runtime: &Runtime) {
    let container = serve(
        install_last_release(runtime).tier_policy("max_lifetime = '1h'"),
        &service(),
    );
    let [reclaimer] = runtime.reclaimers()[..] else {
        panic!("there is not one reclaimer")
    };
    upgrade(runtime);
    manage(runtime, &container);
    assert_eq!(runtime.reclaimers(), [reclaimer]);
    container.call("delete", &["--force"]).ok();
    assert!(!host::is_alive(reclaimer));
    container.wait().exits(137);
    assert_eq!(
        events(runtime, &container),
        [&["create"], &MANAGED[..], &["delete"]].concat()
    );
}

#[on(runsc, microvm)]
fn a_pod_keeps_its_member_and_takes_a_new_one(runtime: &Runtime) {
    let sandbox = service().annotate("io.kubernetes.cri.container-type", "sandbox");
    let pod = serve(install_last_release(runtime), &sandbox);
    let old = serve(runtime, &member(&pod));
    let new = serve(upgrade(runtime), &member(&pod));
    for app in [&old, &new] {
        assert_contains(
            &app.sh("wget -qO- 127.0.0.1:8080/group").ok(),
            "user:x:1000:",
        );
        app.call("verify", &[]).ok();
        retire(runtime, app, &["exec"]);
    }
    manage(runtime, &pod);
    retire(runtime, &pod, &MANAGED);
}

/// Outside a pod, the last release's guests took over their interfaces.
#[on(runsc, microvm)]
fn a_guests_network_is_given_back(runtime: &Runtime) {
    let network = Network::new();
    let container = serve(
        install_last_release(runtime),
        &service().join("network", network.path()),
    );
    upgrade(runtime);
    assert_serves(&network);
    retire(runtime, &container, &[]);
    assert_given_back(&network);
}

#[on(runsc, microvm)]
fn a_pods_network_is_given_back(runtime: &Runtime) {
    let network = Network::new();
    let container = serve(install_last_release(runtime), &pod_in(&network));
    upgrade(runtime);
    assert_serves(&network);
    retire(runtime, &container, &[]);
    assert_given_back(&network);
}

#[on(runsc, microvm)]
fn a_pod_that_was_only_created_serves_its_network_and_gives_it_back(runtime: &Runtime) {
    let network = Network::new();
    let container = install_last_release(runtime).create(&pod_in(&network));
    upgrade(runtime);
    container.call("start", &[]).ok();
    container.wait_for("up");
    assert_serves(&network);
    retire(runtime, &container, &[]);
    assert_given_back(&network);
}

#[on(microvm)]
fn this_build_boots_the_last_releases_guest_image_with_a_network(runtime: &Runtime) {
    let network = Network::new();
    let container = serve(upgrade(runtime), &service().join("network", network.path()));
    assert_serves(&network);
    manage(runtime, &container);
    retire(runtime, &container, &MANAGED);
    assert_given_back(&network);
}

#[on(microvm)]
fn a_pod_in_the_last_releases_guest_image_still_gets_forwarded_connections(runtime: &Runtime) {
    let network = Network::new();
    let pod = serve(upgrade(runtime), &pod_in(&network));
    let page = network.sh("ip netns exec $inner busybox wget -qO- http://127.0.0.1:8080/group");
    assert_contains(&page, "user:x:1000:");
    retire(runtime, &pod, &[]);
}
