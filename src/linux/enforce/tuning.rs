//! How the kernel schedules a process and places its memory.

use nix::sys::personality::{self, Persona};
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};

use base::error::{Context, Result};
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
    /// What a process has if nobody has changed its priorities.
    pub fn plain() -> Self {
        Self {
            schedule: Some(Schedule::default()),
            io_priority: Some((0, 0)),
            ..Self::default()
        }
    }

    pub fn apply(&self) -> Result<()> {
        if let Some(schedule) = self.schedule {
            let result = task::set_schedule(schedule);
            let hint = " (a deadline process scheduler can't be used together with AllowedCPUs)";
            let needs_hint = result == Err(nix::Error::EPERM) && is_pinned();
            let hint = if needs_hint { hint } else { "" };
            result.with_context(|| format!("set process.scheduler{hint}"))?;
        }
        if let Some((class, level)) = self.io_priority {
            task::set_io_priority(class, level).context("set process.ioPriority")?;
        }
        if let Some((mode, nodes)) = &self.memory_policy {
            task::set_memory_policy(*mode, nodes)
                .context("set_mempolicy for linux.memoryPolicy")?;
        }
        if let Some(domain) = self.personality {
            let persona = Persona::from_bits_retain(domain.cast_signed());
            personality::set(persona).context("set linux.personality")?;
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
    let all = Vec::from_iter(0..CpuSet::MAX_CPU);
    let mut set = CpuSet::new();
    for &cpu in cpus.unwrap_or(&all) {
        if cpu >= CpuSet::MAX_CPU {
            return Err(Errno::INVAL).context("set the CPU affinity");
        }
        set.set(cpu);
    }
    sched_setaffinity(None, &set).context("set the CPU affinity")
}
