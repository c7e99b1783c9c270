//! A tier's caps and defaults for processes, memory and CPU.

use super::confiner::Confiner;
use base::error::{Error, Result};
use base::units::show_size;
use bundle::{Binding, Cpu, OVERRIDING_KEYS, Resources, SWAP_KEY, Spec};

const PIDS: &str = "linux.resources.pids.limit";
const MEMORY: &str = "linux.resources.memory.limit";
const SWAP: &str = "linux.resources.memory.swap";
const QUOTA: &str = "linux.resources.cpu.quota";

/// A limit of 0 or -1 counts as unset.
fn set(limit: Option<i64>) -> Option<i64> {
    limit.filter(|&limit| limit > 0)
}

/// A pod's first container is a placeholder with no limits, but its guest holds the whole pod. The
/// pod's limits are in annotations. They fill in only what the bundle leaves unset.
pub(super) fn size_pod(confiner: &mut Confiner, spec: &mut Spec) {
    const RULE: &str = "gives a pod's guest the pod's limits";
    let Some(size) = spec.pod_size() else { return };
    let [memory, quota, period, shares] = [
        size.memory_limit_in_bytes,
        size.cpu_quota,
        size.cpu_period,
        size.cpu_shares,
    ]
    .map(set);
    let resources = &mut spec.linux.resources;
    if let (None, Some(bytes)) = (set(resources.memory.limit), memory) {
        (resources.memory.limit, resources.memory.swap) = (memory, memory);
        let change = format!("set to {}, with no swap", show_size(bytes.unsigned_abs()));
        confiner.changed(MEMORY, change, RULE);
    }
    if let (None, Some(time)) = (set(resources.cpu.quota), quota) {
        let period = period.map_or(Cpu::DEFAULT_PERIOD, i64::unsigned_abs);
        (resources.cpu.quota, resources.cpu.period) = (quota, Some(period));
        confiner.changed(
            QUOTA,
            format_args!("set to {time} of every {period} µs"),
            RULE,
        );
    }
    if let Some(shares) = shares.map(i64::unsigned_abs)
        && resources.cpu.shares.replace(shares) != Some(shares)
    {
        confiner.changed(
            "linux.resources.cpu.shares",
            format_args!("set to {shares}"),
            RULE,
        );
    }
}

pub(super) fn confine(
    confiner: &mut Confiner,
    resources: &mut Resources,
    parent_cpus: Option<f64>,
) -> Result<()> {
    fold_unified(confiner, resources)?;
    let rules = confiner.rules;
    if set(resources.pids.limit).is_none() {
        resources.pids.limit = Some(rules.pids_max.into());
        confiner.changed(
            PIDS,
            format_args!("set to {}", rules.pids_max),
            "caps processes",
        );
    }
    if set(resources.memory.limit).is_none() {
        let bytes = rules
            .memory_default
            .min(rules.memory_max.unwrap_or(u64::MAX));
        resources.memory.limit = Some(bytes as i64);
        resources.memory.swap = resources.memory.limit;
        resources.unified.remove(SWAP_KEY);
        let change = format!("set to {}, with no swap", show_size(bytes));
        confiner.changed(MEMORY, change, "limits memory where the bundle does not");
    }
    if let (None, Some(default)) = (set(resources.cpu.quota), rules.cpu_default) {
        // cgroup v1 rejects a quota above the parent's.
        let cpus = default.min(parent_cpus.unwrap_or(default));
        let period = resources.cpu.period();
        resources.cpu.period = Some(period);
        resources.cpu.quota = Some(((cpus * period as f64) as i64).max(1000));
        let change = format!("set to {cpus} CPUs");
        confiner.changed(QUOTA, change, "limits CPU where the bundle does not");
    }
    cap(confiner, resources);
    Ok(())
}

/// `shared` are the limits of a guest that binds the container in the place of its own.
pub(super) fn fit_guest(confiner: &Confiner, shared: Binding) -> Result<()> {
    let why = match (confiner.rules.memory_max, shared.memory, shared.pids) {
        (Some(most), Some(bytes), _) if bytes > most => {
            format!(
                "has a memory_max of {}, and the guest that it shares would have {}",
                show_size(most),
                show_size(bytes)
            )
        }
        (.., Some(count)) if count > confiner.rules.pids_max.into() => {
            format!(
                "has a pids_max of {}, and the guest that it shares would have {count}",
                confiner.rules.pids_max
            )
        }
        _ => return Ok(()),
    };
    Err(Error::refused(
        confiner.tier,
        why,
        "Lower the limit of the pod's first container.",
    ))
}

/// In an update 0 means "unchanged", and a negative limit asks to lift it.
pub(super) fn confine_update(
    confiner: &mut Confiner,
    current: &Resources,
    update: &mut Resources,
) -> Result<()> {
    fold_unified(confiner, update)?;
    let rules = confiner.rules;
    let lifts = |limit: Option<i64>| limit.is_some_and(|limit| limit < 0);
    if lifts(update.pids.limit) {
        update.pids.limit = Some(rules.pids_max.into());
        confiner.changed(
            PIDS,
            format_args!("held to {}", rules.pids_max),
            "caps processes",
        );
    }
    update.pids.limit = set(update.pids.limit);
    if lifts(update.memory.limit) {
        (update.memory.limit, update.memory.swap) = (None, None);
        confiner.changed(
            MEMORY,
            "left as it was",
            "never runs without a memory limit",
        );
    }
    let swap_key = |it: &Resources| it.unified.get(SWAP_KEY).map(|text| text.trim().to_owned());
    let is_figure = |text: String| text.starts_with(|first: char| first.is_ascii_digit());
    if swap_key(current).map_or(set(current.memory.swap).is_some(), is_figure) {
        let lifts_key = swap_key(update).is_some_and(|text| !is_figure(text));
        if lifts_key {
            update.unified.remove(SWAP_KEY);
        }
        if update.memory.swap.take_if(|swap| *swap < 0).is_some() || lifts_key {
            let rule = "does not let an update make swap unlimited";
            confiner.changed(SWAP, "left limited", rule);
        }
    }
    // A container that has no swap gets none by a new limit, and v1 needs both to move together.
    if update.memory.swap.unwrap_or(0) == 0 && current.memory.swap == current.memory.limit {
        update.memory.swap = set(update.memory.limit);
    }
    if lifts(update.cpu.quota) && rules.cpu_default.is_some() {
        (update.cpu.quota, update.cpu.period) = (None, None);
        confiner.changed(QUOTA, "left as it was", "never runs without a CPU limit");
    }
    cap(confiner, update);
    Ok(())
}

fn cap(confiner: &mut Confiner, resources: &mut Resources) {
    let pids_max = i64::from(confiner.rules.pids_max);
    if let Some(asked) = resources.pids.limit.filter(|&asked| asked > pids_max) {
        resources.pids.limit = Some(pids_max);
        confiner.changed(
            PIDS,
            format_args!("{asked} lowered to {pids_max}"),
            "caps processes",
        );
    }
    let Some(ceiling) = confiner.rules.memory_max else {
        return;
    };
    let memory = &mut resources.memory;
    let lowered = format!("lowered to {}", show_size(ceiling));
    let ceiling = ceiling as i64;
    if memory.limit.is_some_and(|asked| asked > ceiling) {
        memory.limit = Some(ceiling);
        confiner.changed(MEMORY, &lowered, "has memory_max");
    }
    // Swap is memory too. A limit with no figure for it leaves it unlimited.
    let unbounded = set(memory.limit).is_some() && set(memory.swap).is_none();
    if unbounded
        || memory
            .swap
            .is_some_and(|asked| asked < 0 || asked > ceiling)
    {
        memory.swap = Some(ceiling);
        confiner.changed(SWAP, &lowered, "has memory_max");
    }
    if resources.unified.remove(SWAP_KEY).is_some() {
        confiner.changed(
            "linux.resources.unified",
            "memory.swap.max removed",
            "has memory_max",
        );
    }
}

/// A `unified` key overrides the field for the same limit. Moving it there leaves one value to cap.
fn fold_unified(confiner: &mut Confiner, resources: &mut Resources) -> Result<()> {
    for key in OVERRIDING_KEYS {
        let Some(text) = resources.unified.remove(key) else {
            continue;
        };
        let invalid = || {
            let cause = format!("can't read {text:?} as a limit for the unified key {key}");
            Error::refused(confiner.tier, cause, "Write a number, or max.")
        };
        let before = set(*resources.overridden_by(key));
        resources.fold(key, &text).ok_or_else(invalid)?;
        // An unset key does not undo a limit that the field sets.
        let field = resources.overridden_by(key);
        *field = set(*field).or(before).or(*field);
        let change = format!("{key} moved to its own field");
        confiner.changed(
            "linux.resources.unified",
            change,
            "applies its caps to unified keys",
        );
    }
    // These move or signal processes of the host, or let the container's cgroup leave its limits.
    let reaches_out = |key: &&String| {
        [
            "cgroup.procs",
            "cgroup.threads",
            "cgroup.type",
            "cgroup.subtree_control",
        ]
        .contains(&key.as_str())
    };
    match resources.unified.keys().find(reaches_out) {
        Some(key) => {
            let cause = format!("does not allow the unified key {key}");
            Err(Error::refused(
                confiner.tier,
                cause,
                "Remove it, or use the trusted tier.",
            ))
        }
        None => Ok(()),
    }
}
