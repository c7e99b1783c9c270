//! Bundles and readings that the cgroup tests share.

use std::path::PathBuf;

use super::{Bundle, Cmd, Container, Output, Value, host, json};

pub const MIB: u64 = 1 << 20;

/// A major number that Linux reserves for local experiments. No driver has it, so opening such a
/// node gives ENXIO where the cgroup allows it, and EPERM where it doesn't.
pub const UNUSED_MAJOR: u32 = 60;

pub fn limited(bundle: Bundle, resources: Value) -> Bundle {
    let settings = resources.as_object().unwrap().iter();
    settings.fold(bundle, |bundle, (key, value)| {
        bundle.set(&format!("/linux/resources/{key}"), value.clone())
    })
}

/// A limit on memory, with no swap.
pub fn memory(mebibytes: u64) -> Value {
    json!({"limit": mebibytes * MIB, "swap": mebibytes * MIB})
}

/// Puts the nodes `/c1`, `/c2` and `/b1` in the image, as a hostile one could.
pub fn with_device_nodes(bundle: Bundle) -> Bundle {
    for name in ["c1", "c2", "b1"] {
        let (kind, minor) = name.split_at(1);
        let mknod = Cmd::new("mknod")
            .args(["-m", "666"])
            .arg(bundle.in_image(name));
        mknod
            .args([kind, &UNUSED_MAJOR.to_string(), minor])
            .run()
            .ok();
    }
    bundle
}

/// A `cgroupsPath` that several containers can be given.
pub fn path_named(name: &str) -> String {
    let parent = if host::uses_systemd() {
        "system.slice:test:"
    } else {
        "/"
    };
    format!("{parent}{name}")
}

impl Container<'_> {
    #[track_caller]
    pub fn update(&self, resources: Value) -> Output {
        let update = self.cmd("update", &["--resources", "-"]);
        update.input(resources.to_string()).run()
    }

    pub fn cgroup(&self, controller: &str) -> PathBuf {
        host::cgroup_of(self.pid, controller)
    }

    #[track_caller]
    pub fn pids_limit(&self) -> String {
        self.cgroup_value("pids.max", "pids.max")
    }

    #[track_caller]
    pub fn memory_limit(&self) -> u64 {
        let limit = self.cgroup_value("memory.limit_in_bytes", "memory.max");
        limit.parse().unwrap()
    }

    /// The quota and the period, as v2 shows them.
    #[track_caller]
    pub fn cpu_limit(&self) -> String {
        let read = |file| host::read(self.cgroup("cpu").join(file));
        if host::has_cgroup_v2() {
            return read("cpu.max");
        }
        format!("{} {}", read("cpu.cfs_quota_us"), read("cpu.cfs_period_us"))
    }

    #[track_caller]
    pub fn stats(&self) -> Value {
        self.call("events", &["--stats"]).json()["data"].take()
    }
}
