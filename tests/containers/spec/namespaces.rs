//! `linux.namespaces`, and the settings that belong to one: names, sysctls, clocks and interfaces.

use crate::support::*;

/// Each type in a bundle, and its name under `/proc/PID/ns`.
const KINDS: [(&str, &str); 5] = [
    ("pid", "pid"),
    ("network", "net"),
    ("ipc", "ipc"),
    ("uts", "uts"),
    ("cgroup", "cgroup"),
];

fn ip(words: &str) -> Output {
    Cmd::new("ip").args(words.split(' ')).run()
}

#[on(trusted, runc)]
fn a_namespace_is_new_or_joined_or_inherited_as_the_bundle_says(runtime: &Runtime) {
    let first = runtime.start(&Bundle::idle().new_namespace("cgroup"));
    for (kind, file) in KINDS {
        let (ours, theirs) = (
            host::namespace("self", file),
            host::namespace(first.pid, file),
        );
        assert_ne!(ours, theirs);
        let bundle = || Bundle::new(["readlink", &format!("/proc/self/ns/{file}")]);
        assert_eq!(
            runtime
                .run(&bundle().join(kind, first.namespace(file)))
                .ok(),
            theirs
        );
        assert_eq!(runtime.run(&bundle().without_namespace(kind)).ok(), ours);
    }
}

#[on(trusted, runc)]
fn a_wrong_list_of_namespaces_is_an_error(runtime: &Runtime) {
    let bundle = || Bundle::sh("true");
    runtime
        .run(&bundle().join("network", "/proc/self/ns/ipc"))
        .exits(1);
    runtime
        .run(&bundle().join("network", "/absent"))
        .fails("no such file or directory");
    runtime.run(&bundle().new_namespace("pid")).fails("pid");
    runtime.run(&bundle().new_namespace("novel")).fails("novel");
}

#[on(trusted, runc)]
fn without_a_mount_namespace_the_root_is_still_the_image(runtime: &Runtime) {
    let bundle = Bundle::sh("ls /usr 2>/dev/null; head -n1 /etc/group").without_namespace("mount");
    // The mounts stay in the caller's namespace, so the caller gets one to throw away.
    let run = runtime
        .run_cmd(&bundle, &[])
        .under(Cmd::new("unshare").arg("--mount"));
    assert_eq!(run.run().ok(), "root:x:0:");
}

#[on(trusted, runc)]
fn a_mount_namespace_can_be_joined(runtime: &Runtime) {
    let holder = Cmd::new("unshare")
        .args(["--mount", "sh", "-c", "echo up; read line"])
        .spawn();
    holder.stdout.wait_for("up");
    let expected = host::namespace(holder.pid(), "mnt");
    let bundle = Bundle::new(["readlink", "/proc/self/ns/mnt"]);
    let path = format!("/proc/{}/ns/mnt", holder.pid());
    assert_eq!(runtime.run(&bundle.join("mount", path)).ok(), expected);
}

#[on(trusted, runc)]
fn a_cgroup_namespace_is_rooted_at_the_containers_cgroup(runtime: &Runtime) {
    let bundle = Bundle::sh("cut -d: -f3 /proc/self/cgroup | sort -u").new_namespace("cgroup");
    assert_eq!(runtime.run(&bundle).ok(), "/");
}

#[on(trusted, runc)]
fn names_and_sysctls_are_set_in_the_containers_namespaces(runtime: &Runtime) {
    let sysctls = json!({"net.ipv4.ip_forward": "1", "kernel/msgmax": "4321"});
    let bundle = Bundle::sh(
        "cd /proc/sys; cat kernel/hostname kernel/domainname kernel/msgmax net/ipv4/ip_forward",
    )
    .set("/hostname", "box")
    .set("/domainname", "example.com")
    .set("/linux/sysctl", sysctls)
    .set("/linux/readonlyPaths", json!(["/proc/sys"]));
    assert_eq!(runtime.run(&bundle).ok(), "box\nexample.com\n4321\n1");
    assert_ne!(host::read("/proc/sys/kernel/msgmax"), "4321");
}

/// Each value is the one already in force, so a failure here changes nothing.
#[on(trusted, runc)]
fn a_setting_that_would_reach_the_host_is_an_error(runtime: &Runtime) {
    let sysctl = |bundle: Bundle, key: &str| {
        let value = host::read(format!("/proc/sys/{}", key.replace('.', "/")));
        runtime
            .run(&bundle.set("/linux/sysctl", json!({key: value})))
            .fails(key);
    };
    let bundle = || Bundle::sh("true");
    sysctl(bundle(), "kernel.panic");
    sysctl(bundle().without_namespace("ipc"), "kernel.msgmax");
    sysctl(bundle().without_namespace("network"), "net.ipv4.ip_forward");
    sysctl(
        bundle().join("network", "/proc/self/ns/net"),
        "net.ipv4.ip_forward",
    );
    let name = host::read("/proc/sys/kernel/hostname");
    runtime
        .run(&bundle().without_namespace("uts").set("/hostname", name))
        .fails("hostname");
}

#[on(trusted, runc)]
fn a_time_namespace_has_the_bundles_offsets_for_every_process(runtime: &Runtime) {
    let offsets = json!({"monotonic": {"secs": 70, "nanosecs": 8}, "boottime": {"secs": 900}});
    let bundle = || {
        Bundle::sh("probe report; echo up; sleep 3600").set("/linux/timeOffsets", offsets.clone())
    };
    runtime.run(&bundle()).fails("time namespace");
    for bundle in [bundle(), bundle().user_namespace(100_000)] {
        let container = runtime.start(&bundle.new_namespace("time"));
        let expected = "monotonic 70 8 boottime 900 0";
        assert_contains(&container.wait_for("\nup\n"), expected);
        assert_ne!(
            host::namespace(container.pid, "time"),
            host::namespace("self", "time")
        );
        container
            .exec(["probe", "report"])
            .report()
            .has(&[("time_offsets", expected)]);
        let joiner = Bundle::probe("report").join("time", container.namespace("time"));
        runtime
            .run(&joiner)
            .report()
            .has(&[("time_offsets", expected)]);
    }
}

#[on(trusted, runc)]
fn a_network_device_moves_in_with_its_address(runtime: &Runtime) {
    for bundle in [Bundle::idle(), Bundle::idle().user_namespace(100_000)] {
        let name = host::unique_name().replace('n', "");
        let name = &name[..name.len().min(14)];
        ip(&format!("link add {name} mtu 1400 type veth")).ok();
        ip(&format!("address add 192.0.2.7/32 dev {name}")).ok();
        let bundle = bundle.set("/linux/netDevices", json!({name: {"name": "inner0"}}));
        let shown = runtime
            .run(&bundle.args(["ip", "address", "show", "inner0"]))
            .ok();
        for part in ["192.0.2.7/32", "mtu 1400", ",UP"] {
            assert_contains(&shown, part);
        }
        ip(&format!("link show {name}")).fails("does not exist");
    }
}

#[on(trusted, runc)]
fn a_network_device_needs_to_exist_and_to_have_a_namespace_to_go_to(runtime: &Runtime) {
    let bundle = || Bundle::sh("true").set("/linux/netDevices", json!({"absent0": {}}));
    runtime.run(&bundle()).fails("absent0");
    let output = runtime.run(&bundle().without_namespace("network"));
    output.fails("unable to move network devices without a NET namespace");
}

#[on(trusted, standard, runsc, runc)]
fn a_new_network_namespace_has_a_working_loopback(runtime: &Runtime) {
    let script = "nc -l -p 7000 -e echo answer & until nc 127.0.0.1 7000 </dev/null; do :; done";
    assert_eq!(runtime.run(&Bundle::sh(script)).ok(), "answer");
}
