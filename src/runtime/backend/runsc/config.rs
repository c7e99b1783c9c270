//! The `config.json` that runsc gets.
//!
//! It is written from nothing, not edited from the bundle's. So no annotation, hook or path of the
//! workload's can reach runsc unless it is named here.

use serde_json::{Value, json};

use super::served::Served;
use super::{OWNER, launcher};
use crate::plan::Plan;
use crate::store::Record;
use bundle::{IdMapping, Mount, NamespaceKind, lease};
use linux::enforce::credentials::capability_names;

/// `launcher` is the command line of the first process. There are no rlimits, since gVisor would
/// put them back for every first process whenever an exec starts.
pub fn of(record: &Record, plan: &Plan, served: &Served, launcher: &[String]) -> Value {
    let spec = record.spec();
    let capabilities = launcher::capabilities(plan.process.credentials.capabilities);
    let capabilities = capability_names(capabilities);
    let mut namespaces = Vec::new();
    if spec.creates(NamespaceKind::Pid) {
        namespaces.push(json!({"type": "pid"}));
    }
    let annotations = if record.is_member() {
        json!({"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": OWNER})
    } else {
        namespaces.push(json!({"type": "network", "path": "/proc/self/ns/net"}));
        json!({})
    };
    // Only the file server enters the user namespace, and so acts with the leased ids.
    namespaces.extend(plan.lease.map(|_| json!({"type": "user"})));
    let leased = |first| IdMapping::new([0, first, lease::COUNT]);
    let ids = Vec::from_iter(plan.lease.map(leased));
    // runsc adds `/proc` and `/dev/pts` by itself. The cgroup mount gives the container a cgroup in the guest,
    // which shows its limits.
    let kernel_mounts = [
        Mount::of("sysfs", "/sys", "ro,noexec"),
        Mount::of("cgroup", "/sys/fs/cgroup", "ro,noexec"),
    ];
    let devices = spec.linux.devices.iter().map(|device| {
        json!({
            "path": device.path, "type": device.kind, "major": device.major, "minor": device.minor,
            "fileMode": device.file_mode.unwrap_or(0o666), "uid": device.uid, "gid": device.gid,
        })
    });
    json!({
        "ociVersion": "1.0.2",
        "process": {
            "terminal": plan.process.terminal.is_some(),
            "user": {"uid": 0, "gid": 0},
            "args": launcher,
            "env": super::control::ENVIRONMENT,
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "noNewPrivileges": true,
        },
        "root": {"path": served.root(), "readonly": spec.root.readonly},
        "hostname": spec.hostname,
        "mounts": kernel_mounts.iter().chain(&served.mounts).collect::<Vec<_>>(),
        "annotations": annotations,
        "linux": {"namespaces": namespaces, "uidMappings": ids, "gidMappings": ids, "devices": devices.collect::<Vec<_>>()},
    })
}
