//! What only cgroup v2 has, under either manager.

use std::os::unix::fs::MetadataExt;

use crate::support::{cgroups::*, *};

fn file(container: &Container, name: &str) -> String {
    container.cgroup_value(name, name)
}

#[on(trusted)]
fn unified_keys_override_the_other_resources_and_can_be_updated(runtime: &Runtime) {
    let unified = json!({"pids.max": "33", "memory.high": "48M", "memory.oom.group": "1"});
    let resources = json!({"pids": {"limit": 20}, "unified": unified});
    let container = runtime.create(&limited(Bundle::idle(), resources));
    assert_eq!(container.pids_limit(), "33");
    assert_eq!(file(&container, "memory.oom.group"), "1");
    container
        .update(json!({"unified": {"cpu.weight": "7"}}))
        .ok();
    assert_eq!(file(&container, "cpu.weight"), "7");
    assert_eq!(file(&container, "memory.high"), (48 * MIB).to_string());
    container
        .update(json!({"unified": {"memory.nonsense": "1"}}))
        .fails("memory.nonsense");
}

#[on(trusted)]
fn block_io_and_huge_pages_are_limited(runtime: &Runtime) {
    let throttle = |rate| json!([{"major": 7, "minor": 0, "rate": rate}]);
    let resources = json!({
        "blockIO": {"weight": 500, "throttleReadBpsDevice": throttle(MIB), "throttleWriteIOPSDevice": throttle(90)},
        "hugepageLimits": [{"pageSize": "2MB", "limit": 4 * MIB}],
    });
    let container = runtime.create(&limited(Bundle::idle(), resources));
    assert_eq!(
        file(&container, "io.max"),
        "7:0 rbps=1048576 wbps=max riops=max wiops=90"
    );
    assert_eq!(file(&container, "io.weight"), "default 4950");
    assert_eq!(file(&container, "hugetlb.2MB.max"), (4 * MIB).to_string());
    let stats = container.stats();
    assert_eq!(stats["hugetlb"]["2MB"]["usage"], 0);
    assert!(stats["memory"]["psi"]["some"]["total"].is_u64(), "{stats}");
}

#[on(trusted)]
fn a_user_namespace_gets_its_cgroup_only_with_a_writable_mount(runtime: &Runtime) {
    for (access, owner) in [("rw", 100_000), ("ro", 0)] {
        let bundle = Bundle::idle()
            .user_namespace(100_000)
            .new_namespace("cgroup");
        let container = runtime.start(&bundle.mount("cgroup", "/sys/fs/cgroup", &[access]));
        let owner_of = |name| container.cgroup("").join(name).metadata().unwrap().uid();
        assert_eq!(
            [".", "cgroup.procs", "pids.max"].map(owner_of),
            [owner, owner, 0]
        );
    }
}

/// As systemd does when it is a container's init.
#[on(trusted)]
fn exec_works_after_the_workload_has_closed_its_top_cgroup(runtime: &Runtime) {
    let script = "cd /sys/fs/cgroup && mkdir init && echo 0 >init/cgroup.procs \
            && echo +memory >cgroup.subtree_control && echo ready && exec sleep 3600";
    let bundle = Bundle::sh(script).new_namespace("cgroup");
    let container = runtime.start(&bundle.mount("cgroup", "/sys/fs/cgroup", &["rw"]));
    container.wait_for("ready");
    assert_eq!(
        container.exec(["cat", "/proc/self/cgroup"]).ok(),
        "0::/init"
    );
}

#[on(standard)]
fn unified_keys_cannot_lift_the_tiers_caps(runtime: &Runtime) {
    let unified = json!({"unified": {"pids.max": "max", "memory.max": "max"}});
    let container = runtime.create(&limited(Bundle::idle(), unified));
    assert_eq!(container.pids_limit(), "512");
    assert_eq!(container.memory_limit(), 2048 * MIB);
}
