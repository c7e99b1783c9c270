//! How the kernel schedules a process and places its memory.

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use base::error::{Context, Error, Result};
use sys::task::{self, Schedule};

#[derive(Clone, Debug, Default)]
pub struct Tuning {
    pub schedule: Option<Schedule>,
    /// Class and level.
    pub io_priority: Option<(i32, i32)>,
    /// Mode with its flags, and the nodes as a bit mask.
    pub memory_policy: Option<(i32, Vec<u64>)>,
    pub personality: Option<u32>,
}

impl Tuning {
    pub fn apply(&self) -> Result<()> {
        if let Some(schedule) = self.schedule {
            task::set_schedule(schedule).map_err(|error| {
                let denied = std::io::Error::from(error);
                let hint = match denied.raw_os_error() {
                    Some(libc::EPERM) if is_pinned() => {
                        " (a deadline process scheduler can't be used together with AllowedCPUs)"
                    }
                    _ => "",
                };
                Error::new(format!(
                    "set process.scheduler{hint}: {}",
                    Error::from(denied)
                ))
            })?;
        }
        if let Some((class, level)) = self.io_priority {
            task::set_io_priority(class, level).context("set process.ioPriority")?;
        }
        if let Some((mode, nodes)) = &self.memory_policy {
            task::set_memory_policy(*mode, nodes)
                .context("set_mempolicy for linux.memoryPolicy")?;
        }
        if let Some(domain) = self.personality {
            task::set_personality(domain).context("set linux.personality")?;
        }
        Ok(())
    }
}

/// The kernel admits a deadline task only if it may run on every CPU.
fn is_pinned() -> bool {
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF);
    let allowed = rustix::thread::sched_getaffinity(None).map(|cpus| cpus.count());
    matches!((allowed, online), (Ok(allowed), Ok(Some(online))) if i64::from(allowed) < online)
}

/// Pins the process to `cpus`. With none it gets all of its cpuset, not its caller's pinning.
pub fn set_affinity(cpus: Option<&[usize]>) -> Result<()> {
    let mut set = CpuSet::new();
    match cpus {
        Some(cpus) => cpus.iter().try_for_each(|&cpu| set.set(cpu)),
        None => (0..CpuSet::count()).try_for_each(|cpu| set.set(cpu)),
    }
    .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
    .context("set the CPU affinity")
}
