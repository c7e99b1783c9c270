//! A container's limits inside the guest.

use std::fs::{self, File};
use std::io::Write;

use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::Resource;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, prlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::backend::AT_CAP;
use base::error::{Context, Result, bail, ensure};
use bundle::Resources;
use linux::enforce::rlimits::Rlimit;
use linux::enforce::tuning;

const MOST_ROUNDS: usize = 100;
const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];

/// The most processes and threads that each user may have in a guest.
///
/// It is an rlimit, because gVisor checks `pids.max` on only some forks, and a cap on the host would
/// kill the guest. It is the guest's and not one container's, because gVisor gives the first
/// processes of all containers, and all execs, a single set of rlimits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProcessCap(u64);

impl ProcessCap {
    pub fn of(limits: &Resources) -> Option<Self> {
        let limit = limits.pids.limit.filter(|&limit| limit > 0)?;
        // The first process was born as root, and gVisor goes on counting it as root's.
        Some(Self(limit.unsigned_abs() - 1))
    }

    /// An exec is left out of gVisor's own count, and enough of them would reach the host's cap.
    pub fn ensure_room(self, threads: usize) -> Result<()> {
        let cap = self.0 + 1;
        ensure!((threads as u64) < cap, "{AT_CAP} ({cap})");
        Ok(())
    }

    /// Gives a process the lower of the cap and the limit that it asks for.
    pub fn add_to(self, limits: &mut Vec<Rlimit>) {
        let resource = Resource::RLIMIT_NPROC;
        let asked = limits.extract_if(.., |it| it.resource == resource).last();
        let lower = |limit: Option<u64>| limit.map_or(self.0, |it| it.min(self.0));
        limits.push(Rlimit {
            resource,
            soft: lower(asked.map(|it| it.soft)),
            hard: lower(asked.map(|it| it.hard)),
        });
    }

    /// Sets the cap for every process, again and again until no process has been born with the old cap.
    pub fn impose(self) -> Result<()> {
        let limit = rustix::process::Rlimit {
            current: Some(self.0),
            maximum: Some(self.0),
        };
        for _ in 0..MOST_ROUNDS {
            let mut settled = true;
            for entry in fs::read_dir("/proc").context("list the guest's processes")? {
                let name = entry?.file_name();
                let pid = name.to_str().and_then(|it| Pid::from_raw(it.parse().ok()?));
                match pid.map(|pid| prlimit(Some(pid), rustix::process::Resource::Nproc, limit)) {
                    None | Some(Err(Errno::SRCH)) => {}
                    // To raise a limit gVisor asks for the target's privilege, not the caller's. So
                    // a child that was forked under a lower cap keeps it.
                    Some(Err(Errno::PERM)) => {}
                    Some(Err(errno)) => Err(errno).context("set the process cap in the guest")?,
                    Some(Ok(old)) => settled &= old.maximum == limit.maximum,
                }
            }
            if settled {
                return Ok(());
            }
        }
        bail!("the guest makes processes faster than their cap can be changed")
    }
}

/// The files of the container's cgroup in the guest, and their values. They enforce nothing, and are
/// there for the programs that size themselves by them.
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
        let set = |(file, value): (&str, Option<i64>)| Some((file.into(), value?));
        let given = files.into_iter().filter_map(set);
        Self(given.filter(|&(_, value)| value > 0).collect())
    }

    /// Writes the files in a new container. A workload that stays root owns the files, so they end up read-only.
    pub fn show_first(&self) -> Result<()> {
        self.write()?;
        remount(MountFlags::RDONLY)
    }

    /// Writes the files in a running container, which must not see them writable even for a moment.
    pub fn show_again(&self) -> Result<()> {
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

/// Makes `nproc` and its kin see the quota. In gVisor an affinity binds to none of the host's CPUs.
pub fn show_cpus(quota: f64) -> Result<()> {
    let count = (quota.ceil() as usize).min(CpuSet::MAX_CPU);
    tuning::set_affinity(Some(&Vec::from_iter(0..count)))
}

fn remount(flags: MountFlags) -> Result<()> {
    CONTROLLERS.iter().try_for_each(|controller| {
        let path = format!("{MOUNT}/{controller}");
        mount_remount(&path, MountFlags::BIND | flags, c"")
            .with_context(|| format!("remount {path} in the guest"))
    })
}
