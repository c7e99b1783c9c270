//! Each way into the host is refused. Engines' files and sockets here are stand-ins that the tests make.

use std::{fs, os::unix::net::UnixListener, path::Path};

use super::{Batch, assert_refused, control, witness};
use crate::support::{host::Mount, *};

#[track_caller]
fn assert_only_trusted_runs(runtime: &Runtime, bundle: &Bundle, cause: &str) {
    assert_refused(runtime, bundle, cause);
    assert_eq!(control(bundle).ok(), "ran");
}

fn make_device(path: &Path) {
    let mknod = Cmd::new("mknod").arg(path).args(["c", "60", "9"]);
    mknod.run().ok();
}

fn binding(source: impl AsRef<Path>) -> Bundle {
    witness().bind(source, "/data", &["rro"])
}

#[on(standard, runsc, microvm)]
fn the_hosts_namespaces_are_refused_whether_left_out_or_joined(runtime: &Runtime) {
    for (kind, file) in [
        ("pid", "pid"),
        ("network", "net"),
        ("ipc", "ipc"),
        ("uts", "uts"),
    ] {
        assert_only_trusted_runs(runtime, &witness().without_namespace(kind), kind);
        let path = format!("/proc/{}/ns/{file}", std::process::id());
        assert_only_trusted_runs(runtime, &witness().join(kind, path), kind);
    }
    assert_refused(runtime, &witness().without_namespace("mount"), "mount");
    assert_refused(runtime, &witness().join("mount", "/proc/1/ns/mnt"), "mount");
}

#[on(standard, runsc, microvm)]
fn a_namespace_is_known_by_its_inode_and_not_by_its_path_or_annotations(runtime: &Runtime) {
    let bundle = witness()
        .annotate("io.kubernetes.cri.container-type", "container")
        .annotate("io.kubernetes.cri.sandbox-id", "forged");
    host::write(bundle.path("cni-1234"), "", 0o644);
    let alias = Mount::new(&["--bind", "/proc/1/ns/net"], bundle.path("cni-1234"));
    assert_refused(runtime, &bundle.join("network", &alias.0), "network");
}

#[on(standard, runsc, microvm)]
fn of_a_strangers_namespaces_only_the_network_may_be_joined_and_only_with_no_local_rule(
    runtime: &Runtime,
) {
    let unshare = ["--net", "--ipc", "--mount", "--pid", "--kill-child"];
    let stranger = Cmd::new("unshare")
        .args(unshare)
        .args(["sh", "-c", "echo up; read line"])
        .spawn();
    stranger.stdout.wait_for("up");
    let joining = |kind, file| witness().join(kind, format!("/proc/{}/ns/{file}", stranger.pid()));
    assert_only_trusted_runs(
        runtime,
        &joining("network", "net"),
        "in use without that rule",
    );
    runtime.tier_policy("local_access = ['0.0.0.0/0', '::/0']");
    assert_eq!(runtime.run(&joining("network", "net")).ok(), "ran");
    assert_only_trusted_runs(runtime, &joining("ipc", "ipc"), "ipc");
    assert_only_trusted_runs(runtime, &joining("pid", "pid_for_children"), "pid");
    assert_refused(runtime, &joining("mount", "mnt"), "mount");
}

#[on(standard, runsc, microvm)]
fn devices_beyond_the_defaults_are_refused(runtime: &Runtime) {
    let device = json!({"path": "/dev/null2", "type": "c", "major": 60, "minor": 9});
    assert_only_trusted_runs(runtime, &witness().push("/linux/devices", device), "60:9");
    let everything = json!({"allow": true, "access": "rwm"});
    assert_only_trusted_runs(
        runtime,
        &witness().push("/linux/resources/devices", everything),
        "devices",
    );
    let node = runtime.path("node");
    make_device(&node);
    assert_only_trusted_runs(runtime, &binding(node), "device");
}

#[on(standard, runsc, microvm)]
fn writable_kernel_mounts_shared_propagation_and_no_pivot_are_refused(runtime: &Runtime) {
    for (bundle, cause) in [
        (
            witness().without_mount("/sys").mount("sysfs", "/sys", &[]),
            "writable",
        ),
        (witness().push("/mounts/5/options", "rw"), "writable"),
        (
            witness().mount("cgroup", "/sys/fs/cgroup", &["rw"]),
            "writable",
        ),
        (witness().volume("data", &["rshared"]), "shared propagation"),
        (
            witness().set("/linux/rootfsPropagation", "shared"),
            "shared propagation",
        ),
    ] {
        assert_only_trusted_runs(runtime, &bundle, cause);
    }
    let run = runtime.run_cmd(&witness(), &["--no-pivot"]);
    run.run().refused(runtime.target.tier(), "--no-pivot");
}

#[on(standard, runsc, microvm)]
fn unusual_filesystems_and_usual_ones_in_unusual_places_are_refused(runtime: &Runtime) {
    for kind in ["ramfs", "proc", "sysfs", "cgroup2"] {
        assert_only_trusted_runs(runtime, &witness().mount(kind, "/data", &["ro"]), kind);
    }
}

#[on(standard, runsc, microvm)]
fn binds_of_the_hosts_system_folders_are_refused(runtime: &Runtime) {
    for source in [
        "/",
        "/etc",
        "/run",
        "/var",
        "/proc",
        "/proc/sys",
        "/sys",
        "/dev",
        "/tmp/../etc",
    ] {
        assert_only_trusted_runs(runtime, &binding(source), "host");
    }
    std::os::unix::fs::symlink("/etc", runtime.path("link")).unwrap();
    assert_only_trusted_runs(runtime, &binding(runtime.path("link")), "/etc");
    assert_refused(runtime, &witness().set("/root/path", "/"), "root");
}

#[on(standard, runsc, microvm)]
fn binds_of_an_engines_socket_or_data_are_refused_but_not_of_a_containers_files(runtime: &Runtime) {
    let socket = runtime.path("docker.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    assert_only_trusted_runs(runtime, &binding(socket), "socket");
    for folder in [
        "docker/volumes/v/_data",
        "containerd/content",
        "kubelet/pods/p/volumes",
    ] {
        fs::create_dir_all(Path::new("/var/lib").join(folder)).unwrap();
    }
    for folder in [
        "/var/lib",
        "/var/lib/docker",
        "/var/lib/containerd",
        "/var/lib/kubelet",
    ] {
        assert_only_trusted_runs(runtime, &binding(folder), folder);
    }
    let batch = Batch::on(runtime);
    for own in [
        "/var/lib/docker/volumes/v/_data",
        "/var/lib/kubelet/pods/p/volumes",
        "/etc/hosts",
    ] {
        assert_eq!(batch.run(&binding(own)).ok(), "ran");
    }
}

#[on(standard, runsc, microvm)]
fn binds_of_stockades_state_or_policy_are_refused(runtime: &Runtime) {
    fs::create_dir(runtime.root()).unwrap();
    for source in [
        runtime.root(),
        runtime.path("policy.toml"),
        runtime.path(""),
    ] {
        assert_only_trusted_runs(runtime, &binding(source), "Stockade's own");
    }
}

#[on(standard, runsc, microvm)]
fn the_policy_can_allow_a_host_path_and_no_more(runtime: &Runtime) {
    runtime.tier_policy("allowed_host_paths = ['/etc']");
    let bundle = binding("/etc").args(["cat", "/data/hosts"]);
    assert_eq!(runtime.run(&bundle).ok(), host::read("/etc/hosts"));
    assert_refused(runtime, &binding("/run"), "allowed_host_paths");
}

#[on(standard, runsc, microvm)]
fn the_policy_can_allow_a_device_and_no_more(runtime: &Runtime) {
    let node = runtime.path("node");
    make_device(&node);
    runtime.tier_policy(&format!("allowed_devices = [{node:?}]"));
    let asking = |minor: u32| {
        let device = json!({"path": "/dev/spare", "type": "c", "major": 60, "minor": minor});
        let rule = json!({"allow": true, "type": "c", "major": 60, "minor": minor, "access": "rw"});
        let bundle = Bundle::probe("try write:/dev/spare").push("/linux/devices", device);
        bundle.push("/linux/resources/devices", rule)
    };
    // The node has no driver, so ENXIO shows that every check let it through.
    assert_eq!(runtime.run(&asking(9)).ok(), "write:/dev/spare=ENXIO");
    assert_refused(runtime, &asking(10), "allowed_devices");
}

#[on(standard, runsc, microvm)]
fn a_device_node_in_the_image_opens_nothing_even_without_device_rules(runtime: &Runtime) {
    let bundle = Bundle::probe("try read:/node").unset("/linux/resources");
    make_device(&bundle.in_image("node"));
    let report = runtime.run(&bundle).report();
    assert!(
        matches!(&report["read:/node"], "EPERM" | "EACCES"),
        "{report:?}"
    );
}
