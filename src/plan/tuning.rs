//! Scheduler, I/O priority, CPU affinity, memory policy and personality, from names to numbers.

use crate::bundle::{IoPriority, Linux, MemoryPolicy, Personality, Process, Scheduler};
use crate::enforce::tuning::Tuning;
use crate::error::{Context, Result, ensure};
use crate::input::suggest;
use crate::sys::task::Schedule;

const POLICIES: [(&str, u32); 7] = [
    ("SCHED_OTHER", 0),
    ("SCHED_FIFO", 1),
    ("SCHED_RR", 2),
    ("SCHED_BATCH", 3),
    ("SCHED_ISO", 4),
    ("SCHED_IDLE", 5),
    ("SCHED_DEADLINE", 6),
];

const SCHEDULER_FLAGS: [(&str, u32); 7] = [
    ("SCHED_FLAG_RESET_ON_FORK", 0x01),
    ("SCHED_FLAG_RECLAIM", 0x02),
    ("SCHED_FLAG_DL_OVERRUN", 0x04),
    ("SCHED_FLAG_KEEP_POLICY", 0x08),
    ("SCHED_FLAG_KEEP_PARAMS", 0x10),
    ("SCHED_FLAG_UTIL_CLAMP_MIN", 0x20),
    ("SCHED_FLAG_UTIL_CLAMP_MAX", 0x40),
];

const IO_CLASSES: [(&str, u32); 3] = [
    ("IOPRIO_CLASS_RT", 1),
    ("IOPRIO_CLASS_BE", 2),
    ("IOPRIO_CLASS_IDLE", 3),
];

pub const MEMORY_POLICY_MODES: [(&str, u32); 7] = [
    ("MPOL_DEFAULT", 0),
    ("MPOL_PREFERRED", 1),
    ("MPOL_BIND", 2),
    ("MPOL_INTERLEAVE", 3),
    ("MPOL_LOCAL", 4),
    ("MPOL_PREFERRED_MANY", 5),
    ("MPOL_WEIGHTED_INTERLEAVE", 6),
];

pub const MEMORY_POLICY_FLAGS: [(&str, u32); 3] = [
    ("MPOL_F_NUMA_BALANCING", 1 << 13),
    ("MPOL_F_RELATIVE_NODES", 1 << 14),
    ("MPOL_F_STATIC_NODES", 1 << 15),
];

const DOMAINS: [(&str, u32); 2] = [("LINUX", 0), ("LINUX32", 8)];

/// As many CPUs or memory nodes as the kernel's interfaces take.
const MAX_INDEX: usize = 1024;

pub(super) fn plan(process: &Process, linux: &Linux) -> Result<Tuning> {
    Ok(Tuning {
        schedule: process
            .scheduler
            .as_ref()
            .map(schedule)
            .transpose()
            .context("process.scheduler")?,
        io_priority: process
            .io_priority
            .as_ref()
            .map(io_priority)
            .transpose()
            .context("process.ioPriority")?,
        memory_policy: linux
            .memory_policy
            .as_ref()
            .map(memory_policy)
            .transpose()
            .context("linux.memoryPolicy")?,
        personality: linux
            .personality
            .as_ref()
            .map(personality)
            .transpose()
            .context("linux.personality")?,
    })
}

pub(super) fn affinity(process: &Process) -> Result<[Option<Vec<usize>>; 2]> {
    let cpus = |list: &str| indexes(list).map(|cpus| Some(cpus).filter(|cpus| !cpus.is_empty()));
    let Some(affinity) = &process.exec_cpu_affinity else {
        return Ok([None, None]);
    };
    let both = || -> Result<_> { Ok([cpus(&affinity.initial)?, cpus(&affinity.r#final)?]) };
    both().context("process.execCPUAffinity")
}

fn schedule(scheduler: &Scheduler) -> Result<Schedule> {
    let &Scheduler {
        nice,
        priority,
        runtime,
        deadline,
        period,
        ..
    } = scheduler;
    let policy = scheduler.policy.as_str();
    ensure!(
        (-20..=19).contains(&nice),
        "invalid scheduler.nice: {nice}, must be from -20 to 19"
    );
    ensure!(
        priority == 0 || matches!(policy, "SCHED_FIFO" | "SCHED_RR"),
        "scheduler.priority can only be specified for SCHED_FIFO or SCHED_RR policy"
    );
    ensure!(
        runtime | deadline | period == 0 || policy == "SCHED_DEADLINE",
        "scheduler runtime, deadline and period can only be specified for SCHED_DEADLINE policy"
    );
    let policy = number(&POLICIES, policy, "scheduler policy")?;
    let flags = flags(&SCHEDULER_FLAGS, &scheduler.flags, "scheduler flag")?.into();
    Ok(Schedule {
        size: 0,
        policy,
        flags,
        nice,
        priority,
        runtime,
        deadline,
        period,
    })
}

fn io_priority(IoPriority { class, priority }: &IoPriority) -> Result<(i32, i32)> {
    ensure!(
        (0..=7).contains(priority),
        "invalid priority {priority}, must be from 0 to 7"
    );
    Ok((
        number(&IO_CLASSES, class, "io priority class")? as i32,
        *priority,
    ))
}

fn memory_policy(policy: &MemoryPolicy) -> Result<(i32, Vec<u64>)> {
    let mode = number(&MEMORY_POLICY_MODES, &policy.mode, "memory policy mode")?;
    let flags = flags(&MEMORY_POLICY_FLAGS, &policy.flags, "memory policy flag")?;
    let nodes = indexes(&policy.nodes).context("invalid memory policy node")?;
    match policy.mode.as_str() {
        "MPOL_DEFAULT" | "MPOL_LOCAL" => {
            ensure!(
                nodes.is_empty(),
                "memory policy mode requires 0 nodes but got {}",
                nodes.len()
            );
        }
        "MPOL_PREFERRED" => {}
        _ => ensure!(
            !nodes.is_empty(),
            "memory policy mode requires at least one node but got 0"
        ),
    }
    let mut mask = vec![0; MAX_INDEX / 64];
    for node in nodes {
        mask[node / 64] |= 1 << (node % 64);
    }
    Ok(((mode | flags) as i32, mask))
}

fn personality(personality: &Personality) -> Result<u32> {
    ensure!(
        personality.flags.is_empty(),
        "the specification defines no flags"
    );
    number(&DOMAINS, &personality.domain, "personality domain")
}

fn number(table: &[(&str, u32)], name: &str, what: &str) -> Result<u32> {
    let found = table.iter().find(|(known, _)| *known == name);
    found.map(|&(_, number)| number).with_context(|| {
        let names: Vec<&str> = table.iter().map(|(known, _)| *known).collect();
        format!("invalid {what} {name:?}. {}", suggest(name, &names))
    })
}

fn flags(table: &[(&str, u32)], names: &[String], what: &str) -> Result<u32> {
    names
        .iter()
        .try_fold(0, |all, name| Ok(all | number(table, name, what)?))
}

/// Parses a list such as `0-3,7`.
fn indexes(list: &str) -> Result<Vec<usize>> {
    let mut present = [false; MAX_INDEX];
    for range in list
        .split(',')
        .map(str::trim)
        .filter(|range| !range.is_empty())
    {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first
            .trim()
            .parse::<usize>()
            .ok()
            .zip(last.trim().parse::<usize>().ok());
        let bounds = bounds.filter(|&(first, last)| first <= last && last < MAX_INDEX);
        let (first, last) =
            bounds.with_context(|| format!("{range:?} is not a range below {MAX_INDEX}"))?;
        present[first..=last].fill(true);
    }
    Ok((0..MAX_INDEX).filter(|&index| present[index]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_numbers_and_ranges() {
        assert_eq!(indexes("7, 0-2,1").unwrap(), [0, 1, 2, 7]);
        for list in ["3-1", "a", "0-1024", "-1", "1-"] {
            assert!(indexes(list).is_err(), "{list}");
        }
    }
}
