//! How the kernel schedules a process and places its memory.

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::error::{Context, Result};
use crate::sys::task::{self, Schedule};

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
            task::set_schedule(schedule).context("set process.scheduler")?;
        }
        if let Some((class, level)) = self.io_priority {
            task::set_io_priority(class, level).context("set process.ioPriority")?;
        }
        if let Some((mode, nodes)) = &self.memory_policy {
            task::set_memory_policy(*mode, nodes).context("set linux.memoryPolicy")?;
        }
        if let Some(domain) = self.personality {
            task::set_personality(domain).context("set linux.personality")?;
        }
        Ok(())
    }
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
