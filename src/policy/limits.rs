//! A tier's caps and defaults for processes, memory and CPU.

use super::Confiner;
use base::error::Result;
use base::units::show_size;
use bundle::{Binding, Cpu, OVERRIDING_KEYS, Resources, SWAP_KEY, Spec};

const PIDS: &str = "linux.resources.pids.limit";
const MEMORY: &str = "linux.resources.memory.limit";
const SWAP: &str = "linux.resources.memory.swap";
const QUOTA: &str = "linux.resources.cpu.quota";
const UNIFIED: &str = "linux.resources.unified";

/// These move or signal processes of the host, or let the container's cgroup leave its limits.
const FORBIDDEN_KEYS: [&str; 4] = [
    "cgroup.procs",
    "cgroup.threads",
    "cgroup.type",
    "cgroup.subtree_control",
];

/// A limit of 0 or -1 counts as unset.
fn set(limit: Option<i64>) -> Option<i64> {
    limit.filter(|&limit| limit > 0)
}

/// A pod's first container is a placeholder with no limits, but its guest holds the whole pod. The
/// pod's limits are in annotations. They fill in only what the bundle leaves unset.
pub(super) fn size_pod(confiner: &mut Confiner, spec: &mut Spec) {
    const RULE: &str = "gives a pod's guest the pod's limits";
    let choice = &confiner.decision.choice;
    let owns_guest = choice.backend.is_guest() && choice.guest_owner.is_none();
    let Some(size) = spec.pod_size().filter(|_| owns_guest) else {
        return;
    };
    let (memory, quota) = (set(size.memory_limit_in_bytes), set(size.cpu_quota));
    let resources = &mut spec.linux.resources;
    if let (None, Some(bytes)) = (set(resources.memory.limit), memory) {
        (resources.memory.limit, resources.memory.swap) = (memory, memory);
        let change = format!("set to {}, with no swap", show_size(bytes.unsigned_abs()));
        confiner.changed(MEMORY, change, RULE);
    }
    if let (None, Some(time)) = (set(resources.cpu.quota), quota) {
        let period = set(size.cpu_period).map_or(Cpu::DEFAULT_PERIOD, i64::unsigned_abs);
        (resources.cpu.quota, resources.cpu.period) = (quota, Some(period));
        let change = format!("set to {time} of every {period} µs");
        confiner.changed(QUOTA, change, RULE);
    }
    if let Some(shares) = set(size.cpu_shares).map(i64::unsigned_abs)
        && resources.cpu.shares.replace(shares) != Some(shares)
    {
        let change = format!("set to {shares}");
        confiner.changed("linux.resources.cpu.shares", change, RULE);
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
        let change = format!("set to {}", rules.pids_max);
        confiner.changed(PIDS, change, "caps processes");
    }
    if set(resources.memory.limit).is_none() {
        let most = rules.memory_max.unwrap_or(u64::MAX);
        let bytes = rules.memory_default.min(most);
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
pub(super) fn fit_guest(confiner: &Confiner, shared: Option<Binding>) -> Result<()> {
    let (rules, shared) = (confiner.rules, shared.unwrap_or_default());
    let (key, most, asked) = match (rules.memory_max, shared.memory, shared.pids) {
        (Some(most), Some(bytes), _) if bytes > most => {
            ("memory_max", show_size(most), show_size(bytes))
        }
        (.., Some(count)) if count > rules.pids_max.into() => {
            ("pids_max", rules.pids_max.to_string(), count.to_string())
        }
        _ => return Ok(()),
    };
    let why = format!("has a {key} of {most}, and the guest that it shares would have {asked}");
    let fix = "Lower the limit of the pod's first container.";
    confiner.refuse(why, fix)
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
        let change = format!("held to {}", rules.pids_max);
        confiner.changed(PIDS, change, "caps processes");
    }
    update.pids.limit = set(update.pids.limit);
    if lifts(update.memory.limit) {
        (update.memory.limit, update.memory.swap) = (None, None);
        let rule = "never runs without a memory limit";
        confiner.changed(MEMORY, "left as it was", rule);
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
        let change = format!("{asked} lowered to {pids_max}");
        confiner.changed(PIDS, change, "caps processes");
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
    let is_above = memory.swap.is_some_and(|it| !(0..=ceiling).contains(&it));
    if unbounded || is_above {
        memory.swap = Some(ceiling);
        confiner.changed(SWAP, &lowered, "has memory_max");
    }
    if resources.unified.remove(SWAP_KEY).is_some() {
        confiner.changed(UNIFIED, "memory.swap.max removed", "has memory_max");
    }
}

/// A `unified` key overrides the field for the same limit. Moving it there leaves one value to cap.
fn fold_unified(confiner: &mut Confiner, resources: &mut Resources) -> Result<()> {
    for key in OVERRIDING_KEYS {
        let Some(text) = resources.unified.remove(key) else {
            continue;
        };
        let before = set(*resources.overridden_by(key));
        if resources.fold(key, &text).is_none() {
            let why = format!("can't read {text:?} as a limit for the unified key {key}");
            return confiner.refuse(why, "Write a number, or max.");
        }
        // An unset key does not undo a limit that the field sets.
        let field = resources.overridden_by(key);
        *field = set(*field).or(before).or(*field);
        let change = format!("{key} moved to its own field");
        confiner.changed(UNIFIED, change, "applies its caps to unified keys");
    }
    let is_forbidden = |key: &&String| FORBIDDEN_KEYS.contains(&key.as_str());
    if let Some(key) = resources.unified.keys().find(is_forbidden) {
        let why = format!("does not allow the unified key {key}");
        return confiner.refuse(why, "Remove it, or use the trusted tier.");
    }
    Ok(())
}
