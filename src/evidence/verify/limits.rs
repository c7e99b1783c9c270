//! The limits of the container's cgroup on the host.

use super::Check;
use crate::bundle::Resources;
use crate::enforce::cgroup::Cgroup;
use crate::error::Result;
use crate::units::show_size;

/// systemd keeps a quota in hundredths of a CPU.
const CPU_STEP: f64 = 0.0101;

/// A limit that the record does not set is not compared: systemd has defaults of its own.
pub fn checks(cgroup: &Cgroup, recorded: &Resources) -> Result<Vec<Check>> {
    if cgroup.hierarchies.is_empty() {
        return Ok(Vec::new());
    }
    let found = cgroup.limits()?;
    let expected = recorded.binding();
    // The kernel keeps whole pages, and on v2 swap is the sum of two such numbers.
    let pages = 2 * rustix::param::page_size() as u64;
    let memory = |name, expected, found| {
        compare(
            name,
            expected,
            found,
            |a: u64, b| a.abs_diff(b) < pages,
            show_size,
        )
    };
    let swap = expected.swap.filter(|_| cgroup.counts_swap());
    let cpus = found
        .cpu_quota
        .zip(found.cpu_period)
        .map(|(quota, period)| quota as f64 / period as f64);
    let checks = [
        compare(
            "pids.max",
            expected.pids,
            found.pids,
            |a, b| a == b,
            |count| count.to_string(),
        ),
        memory("memory.max", expected.memory, found.memory),
        memory("memory and swap", swap, found.swap),
        compare(
            "cpu.max",
            expected.cpus,
            cpus,
            |a, b| (a - b).abs() < CPU_STEP,
            |cpus| format!("{cpus} CPUs"),
        ),
    ];
    Ok(checks.into_iter().flatten().collect())
}

fn compare<T: Copy>(
    name: &str,
    expected: Option<T>,
    found: Option<T>,
    agree: impl Fn(T, T) -> bool,
    show: impl Fn(T) -> String,
) -> Option<Check> {
    let expected = expected?;
    let difference = match found {
        Some(found) => (!agree(expected, found)).then(|| show(found)),
        None => Some("no limit".into()),
    };
    Some(Check::new(name, show(expected), difference))
}
