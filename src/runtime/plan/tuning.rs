//! Scheduler, I/O priority, CPU affinity, memory policy and personality, from names to numbers.

use base::error::{Context, Result, bail, ensure};
use base::input::suggest;
use base::units::indexes;
use bundle::{IoPriority, Linux, MemoryPolicy, Personality, Process, Scheduler};
use linux::enforce::tuning::Tuning;
use sys::task::Schedule;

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
    fn each<T, U>(field: &str, asked: &Option<T>, plan: fn(&T) -> Result<U>) -> Result<Option<U>> {
        asked.as_ref().map(plan).transpose().context(field)
    }
    Ok(Tuning {
        schedule: each("process.scheduler", &process.scheduler, schedule)?,
        io_priority: each("process.ioPriority", &process.io_priority, io_priority)?,
        memory_policy: each("linux.memoryPolicy", &linux.memory_policy, memory_policy)?,
        personality: each("linux.personality", &linux.personality, personality)?,
    })
}

pub(super) fn affinity(process: &Process) -> Result<[Option<Vec<usize>>; 2]> {
    let cpus = |list: &str| {
        indexes(list, MAX_INDEX).map(|cpus| Some(cpus).filter(|cpus| !cpus.is_empty()))
    };
    let Some(affinity) = &process.exec_cpu_affinity else {
        return Ok([None, None]);
    };
    let both = || -> Result<_> { Ok([cpus(&affinity.initial)?, cpus(&affinity.r#final)?]) };
    both().context("process.execCPUAffinity")
}

fn schedule(scheduler: &Scheduler) -> Result<Schedule> {
    let (policy, nice, priority) = (&*scheduler.policy, scheduler.nice, scheduler.priority);
    let (runtime, deadline, period) = (scheduler.runtime, scheduler.deadline, scheduler.period);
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
    let policy = number(&POLICIES, policy, "invalid scheduler policy")?;
    let flags = flags(&SCHEDULER_FLAGS, &scheduler.flags, "invalid scheduler flag")?.into();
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
    let class = number(&IO_CLASSES, class, "invalid io priority class")?;
    Ok((class as i32, *priority))
}

fn memory_policy(policy: &MemoryPolicy) -> Result<(i32, Vec<u64>)> {
    let (name, asked) = (policy.mode.as_str(), &policy.flags);
    let mode = number(&MEMORY_POLICY_MODES, name, "invalid memory policy mode")?;
    let flags = flags(&MEMORY_POLICY_FLAGS, asked, "invalid memory policy flag")?;
    let nodes = indexes(&policy.nodes, MAX_INDEX).context("invalid memory policy node")?;
    match (name, nodes.len()) {
        ("MPOL_DEFAULT" | "MPOL_LOCAL", 0) | ("MPOL_PREFERRED", _) => {}
        ("MPOL_DEFAULT" | "MPOL_LOCAL", count) => {
            bail!("memory policy mode requires 0 nodes but got {count}")
        }
        (_, 0) => bail!("memory policy mode requires at least one node but got 0"),
        _ => {}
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
    number(&DOMAINS, &personality.domain, "invalid personality domain")
}

pub(super) fn number<T: Copy>(table: &[(&str, T)], name: &str, what: &str) -> Result<T> {
    let found = table.iter().find(|(known, _)| *known == name);
    found.map(|&(_, number)| number).with_context(|| {
        let names: Vec<&str> = table.iter().map(|(known, _)| *known).collect();
        format!("{what} {name:?}. {}", suggest(name, &names))
    })
}

fn flags(table: &[(&str, u32)], names: &[String], what: &str) -> Result<u32> {
    let add = |all, name: &String| Ok(all | number(table, name, what)?);
    names.iter().try_fold(0, add)
}
