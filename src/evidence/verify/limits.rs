//! The limits of the container's cgroup on the host.

use super::Check;
use base::error::Result;
use base::units::show_size;
use bundle::Resources;
use linux::enforce::cgroup::Cgroup;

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
    let near = |a: u64, b| a.abs_diff(b) < pages;
    let swap = expected.swap.filter(|_| cgroup.counts_swap());
    let quota = found.cpu_quota.zip(found.cpu_period);
    let cpus = quota.map(|(quota, period)| quota as f64 / period as f64);
    let (show_count, show_cpus) = (|it: u64| it.to_string(), |it| format!("{it} CPUs"));
    let (same, same_step) = (|a, b| a == b, |a: f64, b: f64| (a - b).abs() < CPU_STEP);
    let checks = [
        compare("pids.max", expected.pids, found.pids, same, show_count),
        compare("memory.max", expected.memory, found.memory, near, show_size),
        compare("memory and swap", swap, found.swap, near, show_size),
        compare("cpu.max", expected.cpus, cpus, same_step, show_cpus),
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
