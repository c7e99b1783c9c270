//! The same bundles under runc and `stockade-trusted`: the prober must find the same things, but
//! for the differences that docs/compatibility.md lists.

use std::collections::BTreeSet;

use crate::support::*;

const BASE: u32 = 100_000;

/// Whether a difference in this finding is one that docs/compatibility.md lists.
fn is_documented(key: &str, ours: Option<&str>, theirs: Option<&str>) -> bool {
    match key {
        // runc leaves ignored what its caller ignored.
        "signals.ignored" => ours == Some("0"),
        // runc makes the mqueue filesystem before it has a mapped group.
        "dev.mqueue" => {
            ours.map(|text| text.replace("1777 0:0", "1777 0:65534"))
                .as_deref()
                == theirs
        }
        // On cgroup v1, runc leaves the folder of hierarchies writable, and v2 out of it.
        "mount./sys/fs/cgroup" => [ours, theirs]
            .iter()
            .all(|it| it.is_some_and(|it| it.starts_with("tmpfs"))),
        "mount./sys/fs/cgroup/unified" => theirs.is_none(),
        // runc mounts each hierarchy anew in a cgroup namespace, where Stockade binds the host's.
        _ if key.starts_with("mount./sys/fs/cgroup/") => {
            ours.map(|text| text.replace("slave", "private")).as_deref() == theirs
        }
        _ => false,
    }
}

#[track_caller]
fn assert_same(what: &str, [ours, theirs]: [Report; 2]) {
    assert!(ours.0.len() > 50, "{ours:?}");
    let keys: BTreeSet<_> = ours.0.keys().chain(theirs.0.keys()).collect();
    let differences: Vec<_> = keys
        .into_iter()
        .map(|key| {
            (
                key,
                ours.0.get(key).map(String::as_str),
                theirs.0.get(key).map(String::as_str),
            )
        })
        .filter(|&(key, ours, theirs)| ours != theirs && !is_documented(key, ours, theirs))
        .map(|(key, ours, theirs)| format!("{key}\n  stockade: {ours:?}\n  runc:     {theirs:?}"))
        .collect();
    assert!(
        differences.is_empty(),
        "{what} differs:\n{}",
        differences.join("\n")
    );
}

/// Compares the first process, and then an `exec`.
fn compare(configure: impl Fn(Bundle) -> Bundle) {
    require!(Target::Runc.obstacle().is_none(), "runc is missing");
    let runtimes = [Target::Trusted, Target::Runc].map(Runtime::new);
    let first = |runtime: &Runtime| runtime.run(&configure(Bundle::probe("report"))).report();
    assert_same("the first process", runtimes.each_ref().map(first));
    let exec = |runtime: &Runtime| {
        let container = runtime.start(&configure(Bundle::idle()));
        let mut report = container.exec(["probe", "report"]).report();
        // runc's threads use up pids.
        report.0.remove("pid");
        report
    };
    assert_same("exec", runtimes.each_ref().map(exec));
}

macro_rules! agree {
    ($($name:ident: $configure:expr,)+) => {$(
        #[test]
        fn $name() {
            compare($configure);
        }
    )+};
}

fn like_docker(bundle: Bundle) -> Bundle {
    let masked = [
        "/proc/acpi",
        "/proc/kcore",
        "/proc/keys",
        "/proc/timer_list",
        "/sys/firmware",
    ];
    bundle
        .engine_seccomp()
        .mount(
            "cgroup",
            "/sys/fs/cgroup",
            &["ro", "nosuid", "noexec", "nodev"],
        )
        .bind("rootfs/etc/group", "/etc/hosts", &["rprivate"])
        .set("/hostname", "box")
        .set("/process/user/additionalGids", json!([0, 10]))
        .set("/linux/maskedPaths", json!(masked))
        .set(
            "/linux/readonlyPaths",
            json!(["/proc/bus", "/proc/sys", "/proc/sysrq-trigger"]),
        )
}

/// Binds a folder from another filesystem than the bundle's, whose mount runc makes private.
fn with_volume(bundle: Bundle, place: &str, options: &[&str]) -> Bundle {
    std::fs::create_dir_all("/var/tmp/volume").unwrap();
    bundle.bind("/var/tmp/volume", place, options)
}

fn with_volumes(bundle: Bundle) -> Bundle {
    let bundle = with_volume(bundle, "/a", &[]);
    let bundle = with_volume(bundle, "/b", &["ro", "nosuid", "rslave"]);
    let bundle = with_volume(bundle, "/c", &["rro", "noatime", "rprivate"]);
    with_volume(bundle, "/d", &["rw", "rshared"])
}

fn with_devices(bundle: Bundle) -> Bundle {
    let devices = json!([
        {"path": "/dev/fuse", "type": "c", "major": 10, "minor": 229, "fileMode": 0o20660, "gid": 7},
        {"path": "/dev/zero", "type": "c", "major": 1, "minor": 5, "uid": 3},
    ]);
    bundle.set("/linux/devices", devices)
}

agree! {
    on_a_plain_bundle: |bundle| bundle,
    on_a_docker_container: like_docker,
    on_a_docker_container_with_a_cgroup_namespace: |bundle| like_docker(bundle).new_namespace("cgroup"),
    on_a_docker_container_in_a_user_namespace: |bundle| like_docker(bundle).user_namespace(BASE),
    on_a_read_only_root: |bundle| like_docker(bundle).set("/root/readonly", true),
    on_a_privileged_container: |bundle| bundle
        .grant(&["CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_SYS_PTRACE", "CAP_CHECKPOINT_RESTORE"])
        .without_mount("/sys")
        .mount("sysfs", "/sys", &["nosuid", "noexec", "nodev"])
        .mount("cgroup", "/sys/fs/cgroup", &["rw"]),
    on_an_ordinary_user: |bundle| bundle.user(1000, 1000).set("/process/noNewPrivileges", true),
    on_a_user_that_the_image_lacks: |bundle| bundle.user(7, 8).engine_seccomp(),
    on_a_process_with_no_user: |bundle| bundle.unset("/process/user"),
    on_a_process_with_no_capabilities: |bundle| bundle.set("/process/capabilities", json!({})),
    on_ambient_capabilities: |bundle| bundle
        .user(1000, 1000)
        .push("/process/capabilities/inheritable", "CAP_KILL")
        .push("/process/capabilities/ambient", "CAP_KILL"),
    on_an_odd_environment: |bundle| bundle
        .set("/process/env", json!(["A=1", "PATH=/bin", "A=2", "EMPTY=", "B=c=d", "HOME=", "É=ü"])),
    on_process_settings: |bundle| bundle
        .set("/process/cwd", "/var/tmp")
        .set("/process/user/umask", 0o77)
        .set("/process/oomScoreAdj", 500)
        .set("/process/scheduler", json!({"policy": "SCHED_OTHER", "nice": 3}))
        .set("/process/ioPriority", json!({"class": "IOPRIO_CLASS_IDLE", "priority": 0}))
        .push("/process/rlimits", json!({"type": "RLIMIT_CORE", "soft": 1, "hard": 2}))
        .push("/process/rlimits", json!({"type": "RLIMIT_NOFILE", "soft": 99, "hard": 999}))
        .set("/domainname", "example.com"),
    on_the_hosts_namespaces: |bundle| bundle
        .without_namespace("network")
        .without_namespace("ipc")
        .without_namespace("uts"),
    on_a_time_namespace: |bundle| bundle
        .new_namespace("time")
        .set("/linux/timeOffsets", json!({"boottime": {"secs": 5, "nanosecs": 6}})),
    on_devices: with_devices,
    on_devices_in_a_user_namespace: |bundle| with_devices(bundle).user_namespace(BASE),
    on_tmpfs_options: |bundle| bundle
        .mount("tmpfs", "/a", &[])
        .mount("tmpfs", "/tmp", &["noatime", "nodiratime", "sync", "size=1m", "nr_inodes=99"])
        .mount("tmpfs", "/b", &["ro", "rw", "nosuid", "suid", "uid=3", "shared"])
        .mount("tmpfs", "/c", &["ro", "strictatime", "nosymfollow", "unbindable"])
        .mount("tmpfs", "/etc", &["tmpcopyup", "noexec"]),
    on_bind_options: with_volumes,
    on_a_private_root: |bundle| with_volumes(bundle).set("/linux/rootfsPropagation", "rprivate"),
    on_a_shared_root: |bundle| with_volumes(bundle).set("/linux/rootfsPropagation", "shared"),
    on_only_proc: |bundle| bundle.set("/mounts", json!([{"type": "proc", "source": "proc", "destination": "/proc"}])),
}
