//! The `config.json` that runsc gets, which describes the init and no workload.
//!
//! So no annotation, hook, variable or path of a workload's can reach runsc.

use std::path::Path;

use caps::Capability::CAP_NET_RAW;
use serde_json::{Value, json};

use super::layers::{Hint, OF_POD, OF_SANDBOX};
use crate::backend::protocol::{GVISOR_INIT, SHARED};
use bundle::{IdMapping, Mount, lease};
use linux::enforce::credentials::capability_names;

/// runsc's name for the container that a guest is booted for.
pub const SANDBOX: &str = "sandbox";
/// In the export: Stockade's binary, and the mount points that the init has.
pub const BINARY: &str = "init";
pub const IMAGE: &str = "/image";
pub const FOLDERS: [&str; 8] = [
    "/dev", "/proc", "/run", "/sys", OF_SANDBOX, IMAGE, OF_POD, SHARED,
];

pub struct Config<'a> {
    /// The export, where the file server can reach it.
    pub export: &'a Path,
    pub lease: Option<u32>,
    pub hints: &'a [Hint],
    /// For an init in a guest that an earlier release booted: whether it has the first container's pid namespace.
    pub beside_earlier: Option<bool>,
}

impl Config<'_> {
    pub fn to_json(&self) -> Value {
        // runsc allows no raw sockets.
        let capabilities = capability_names(!CAP_NET_RAW.bitmask());
        let (mut namespaces, mut annotations) = (Vec::new(), json!({}));
        match self.beside_earlier {
            None => namespaces.push(json!({"type": "network", "path": "/proc/self/ns/net"})),
            Some(_) => {
                annotations = json!({"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": SANDBOX})
            }
        }
        namespaces.extend((self.beside_earlier != Some(true)).then(|| json!({"type": "pid"})));
        // Only the file server enters the user namespace, and so acts with the leased ids.
        namespaces.extend(self.lease.map(|_| json!({"type": "user"})));
        let ids = Vec::from_iter(
            self.lease
                .map(|first| IdMapping::new([0, first, lease::COUNT])),
        );
        // runsc adds `/proc` and `/dev` by itself.
        let mut mounts = vec![
            Mount::of("sysfs", "/sys", "ro,noexec"),
            Mount::of("cgroup", "/sys/fs/cgroup", "noexec"),
            Mount::of("tmpfs", "/run", "mode=700"),
            Mount::new(SHARED, "bind", &self.export.to_string_lossy(), "rbind"),
        ];
        for Hint {
            point,
            folder,
            size,
        } in self.hints
        {
            let (name, folder) = (&point[1..], folder.to_string_lossy());
            mounts.push(Mount::new(point, "bind", &folder, "rbind"));
            for (key, value) in [
                ("source", &*folder),
                ("type", "tmpfs"),
                ("share", "container"),
                ("options", &format!("size={size}")),
            ] {
                annotations[format!("dev.gvisor.spec.mount.{name}.{key}")] = value.into();
            }
        }
        json!({
            "ociVersion": "1.0.2",
            "process": {
                "user": {"uid": 0, "gid": 0},
                "args": [format!("/{BINARY}"), GVISOR_INIT],
                // Without a HOME, gVisor looks for a passwd file.
                "env": ["HOME=/"],
                "cwd": "/",
                "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
                "noNewPrivileges": true,
            },
            // The host's kernel keeps the export read-only. gVisor would do so for every share in it too.
            "root": {"path": self.export, "readonly": false},
            "mounts": mounts,
            "annotations": annotations,
            "linux": {"namespaces": namespaces, "uidMappings": ids, "gidMappings": ids},
        })
    }
}
