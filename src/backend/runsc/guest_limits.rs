//! A container's cgroup inside the guest.
//!
//! gVisor enforces `pids.max`, for the first process and every exec together. Memory and CPU are
//! enforced on the host, and are shown here for the runtimes that size themselves by them.

use std::fs::File;
use std::io::Write;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, mount_remount};
use serde::{Deserialize, Serialize};

use crate::bundle::Resources;
use crate::error::{Context, Result, ensure};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];

/// Files beneath the mount, and their values.
#[derive(Serialize, Deserialize)]
pub struct GuestLimits(Vec<(String, i64)>);

impl GuestLimits {
    pub fn of(limits: &Resources) -> Self {
        let period = limits.cpu.period.and_then(|period| period.try_into().ok());
        let files = [
            ("pids/pids.max", limits.pids.limit),
            ("memory/memory.limit_in_bytes", limits.memory.limit),
            ("cpu/cpu.cfs_quota_us", limits.cpu.quota),
            ("cpu/cpu.cfs_period_us", period),
        ];
        let set = |(file, value): (&str, Option<i64>)| {
            Some((file.into(), value.filter(|&value| value > 0)?))
        };
        Self(files.into_iter().filter_map(set).collect())
    }

    /// In a new container. A workload that stays root owns the files, so they end up read-only.
    pub fn set_first(&self) -> Result<()> {
        self.write()?;
        remount(MountFlags::RDONLY)
    }

    /// In a running container, which must not see them writable even for a moment.
    pub fn set_again(&self) -> Result<()> {
        unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace in the guest")?;
        remount(MountFlags::empty())?;
        self.write()
    }

    fn write(&self) -> Result<()> {
        self.0.iter().try_for_each(|(name, value)| {
            let write = || -> Result<()> {
                let mut file = File::options()
                    .write(true)
                    .open(format!("{MOUNT}/{name}"))?;
                let is_real = rustix::fs::fstatfs(&file)?.f_type == libc::CGROUP_SUPER_MAGIC;
                ensure!(is_real, "another mount covers it");
                Ok(file.write_all(value.to_string().as_bytes())?)
            };
            write().with_context(|| format!("set {name} to {value} in the guest"))
        })
    }
}

fn remount(flags: MountFlags) -> Result<()> {
    CONTROLLERS.iter().try_for_each(|controller| {
        let path = format!("{MOUNT}/{controller}");
        mount_remount(&path, MountFlags::BIND | flags, c"")
            .with_context(|| format!("remount {path} in the guest"))
    })
}
