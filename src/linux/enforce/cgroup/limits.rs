//! Reads limits back from the kernel.

use std::path::Path;

use serde::Serialize;

use super::{Cgroup, files};
use base::error::Result;

/// v1 shows "no limit" as the largest multiple of the page size.
const V1_UNLIMITED: u64 = i64::MAX as u64 - (1 << 16);

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Limits {
    pub pids: Option<u64>,
    pub memory: Option<u64>,
    /// Memory and swap together, as in a bundle.
    pub swap: Option<u64>,
    pub cpu_quota: Option<u64>,
    pub cpu_period: Option<u64>,
}

impl Cgroup {
    pub fn limits(&self) -> Result<Limits> {
        // A missing file means no limit, but a missing cgroup is an error.
        if let Some(primary) = self.primary() {
            files::open_folder(&primary.path)?;
        }
        let read = |controller, v1_file, v2_file| {
            let hierarchy = self.tree_of(controller)?;
            let file = hierarchy.pick(v1_file, v2_file);
            files::number::<u64>(&hierarchy.path, file).filter(|it| *it < V1_UNLIMITED)
        };
        let memory = read("memory", "memory.limit_in_bytes", "memory.max");
        let mut swap = read("memory", "memory.memsw.limit_in_bytes", "memory.swap.max");
        if self.v1("memory").is_none() {
            swap = swap.zip(memory).map(|(swap, memory)| swap + memory);
        }
        let cpu = self.tree_of("cpu").map(|it| bandwidth(&it.path, it.v2));
        let (cpu_quota, cpu_period) = cpu.unwrap_or_default();
        Ok(Limits {
            pids: read("pids", "pids.max", "pids.max"),
            memory,
            swap,
            cpu_quota,
            cpu_period,
        })
    }

    /// Whether the kernel counts swap, and so can limit it.
    pub fn counts_swap(&self) -> bool {
        self.tree_of("memory").is_some_and(|it| {
            let file = it.pick("memory.memsw.limit_in_bytes", "memory.swap.max");
            it.path.join(file).exists()
        })
    }

    /// The tightest CPU quota of the existing ancestors, in CPUs.
    pub fn parent_cpu_limit(&self) -> Option<f64> {
        let cpu = self.tree_of("cpu")?;
        let limits = cpu.ancestors().map(|folder| bandwidth(folder, cpu.v2));
        let cpus = limits.filter_map(|(quota, period)| Some(quota? as f64 / period? as f64));
        cpus.reduce(f64::min)
    }
}

/// The quota and the period.
fn bandwidth(folder: &Path, v2: bool) -> (Option<u64>, Option<u64>) {
    if !v2 {
        let read = |file| files::number(folder, file);
        return (read("cpu.cfs_quota_us"), read("cpu.cfs_period_us"));
    }
    let text = files::try_read(folder, "cpu.max").unwrap_or_default();
    let (quota, period) = text.split_once(' ').unwrap_or_default();
    (quota.parse().ok(), period.parse().ok())
}
