//! What a confined tier promises, stated apart from the code that keeps the promises. The property
//! tests and the fuzzer hold every result of the policy to it. Each function panics at a breach.

use std::path::Path;

use super::{
    Choice, Confined, Facts, MASKED_PATHS, Policy, READ_ONLY_PATHS, RootUser, Rules, Token,
};
use crate::bundle::{IdMapping, NamespaceKind, Process, Resources, Spec};

/// Confines `spec`, checks the result, and checks that confining it again changes nothing.
/// `None` for a refusal.
pub fn confine(spec: Spec, choice: &Choice, policy: &Policy, facts: &Facts) -> Option<Confined> {
    let once = super::confine(spec.clone(), choice.clone(), policy, facts).ok()?;
    let twice = super::confine(once.spec().clone(), choice.clone(), policy, facts);
    assert_eq!(twice.as_ref().map(Confined::spec), Ok(once.spec()));
    let is_silent = once.decision().changes.0.is_empty();
    assert!(!is_silent || *once.spec() == spec, "an unrecorded change");
    match policy.rules(choice.tier) {
        Some(rules) => check_spec(rules, once.spec()),
        None => assert_eq!(*once.spec(), spec),
    }
    Some(once)
}

/// Confines an `exec` in the same way. Returns the process, unless it was refused.
pub fn exec(container: &Confined, mut process: Process) -> Option<Process> {
    let (spec, decision) = (container.spec(), container.decision());
    decision.confine_exec(spec, &mut process).ok()?;
    let mut again = process.clone();
    let changes = decision.confine_exec(spec, &mut again);
    assert_eq!(changes.map(|changes| changes.0), Ok(Vec::new()));
    assert_eq!(again, process);
    if let Some(rules) = &decision.rules {
        check_process(rules, spec, &process);
    }
    Some(process)
}

/// Applies an `update` to the container's `current` resources, and checks the result.
pub fn update(container: &Confined, current: &mut Resources, mut changes: Resources) {
    let (decision, before) = (container.decision(), current.clone());
    if decision.confine_update(current, &mut changes).is_err() {
        return;
    }
    current.merge(&changes);
    assert_eq!(current.devices, before.devices);
    if let Some(rules) = &decision.rules {
        check_limits(rules, current);
        assert!(bounds_swap(current) || !bounds_swap(&before), "{current:?}");
    }
}

fn check_spec(rules: &Rules, spec: &Spec) {
    use NamespaceKind::{Ipc, Mount, Network, Pid, Uts};
    check_limits(rules, &spec.linux.resources);
    if let Some(process) = &spec.process {
        check_process(rules, spec, process);
    }
    for kind in [Mount, Pid, Network, Ipc, Uts] {
        assert!(spec.namespace(kind).is_some(), "the host's {kind}");
    }
    for (list, usual) in [
        (&spec.linux.masked_paths, &MASKED_PATHS[..]),
        (&spec.linux.readonly_paths, &READ_ONLY_PATHS),
    ] {
        assert!(usual.iter().all(|path| list.iter().any(|it| it == *path)));
    }
    assert!(spec.root.readonly || !rules.read_only_root);
    for key in spec.annotations.keys() {
        assert!(!key.starts_with("org.systemd.property.") && !key.starts_with("dev.gvisor."));
    }
    for mount in &spec.mounts {
        let at = &mount.destination;
        let is_token = ["/var/run", "/run"]
            .iter()
            .any(|run| at.is_within(&format!("{run}/secrets/kubernetes.io/serviceaccount")));
        assert!(!is_token || rules.service_account_token == Token::Keep);
        assert!(!mount.has_option("shared") && !mount.has_option("rshared"));
        if mount.is_bind() {
            let source = Path::new(&mount.source);
            let is_guarded = ["/etc", "/run/docker.sock", "/proc", "/sys", "/dev"]
                .iter()
                .any(|guarded| source.has_root() && Path::new(guarded).starts_with(source));
            assert!(!is_guarded, "{mount:?}");
        } else if mount.kind == "sysfs" || mount.kind.starts_with("cgroup") {
            assert!(mount.is_read_only(), "{mount:?}");
        }
    }
}

fn check_process(rules: &Rules, spec: &Spec, process: &Process) {
    assert!(process.no_new_privileges);
    let mut capabilities = process.capabilities.clone().expect("explicit capabilities");
    for set in capabilities.sets_mut() {
        assert!(set.iter().all(|it| rules.keep_capabilities.contains(it)));
    }
    if rules.root_user == RootUser::Keep {
        return;
    }
    let on_host = |mappings: &[IdMapping], id: u32| match spec.namespace(NamespaceKind::User) {
        Some(_) => IdMapping::to_host(mappings, id),
        None => Some(id),
    };
    let user = &process.user;
    assert_ne!(on_host(&spec.linux.uid_mappings, user.uid), Some(0));
    for gid in user.additional_gids.iter().chain([&user.gid]) {
        assert_ne!(on_host(&spec.linux.gid_mappings, *gid), Some(0));
    }
}

fn check_limits(rules: &Rules, resources: &Resources) {
    let within = |limit: Option<i64>, cap: u64| {
        limit.is_some_and(|limit| limit > 0 && limit.unsigned_abs() <= cap)
    };
    let Resources { memory, cpu, .. } = resources;
    let memory_max = rules.memory_max.unwrap_or(u64::MAX);
    let holds = within(resources.pids.limit, rules.pids_max.into())
        && within(memory.limit, memory_max)
        && (rules.memory_max.is_none()
            || bounds_swap(resources) && within(memory.swap, memory_max))
        && (rules.cpu_default.is_none() || within(cpu.quota, u64::MAX));
    assert!(holds, "{resources:?}");
    for key in ["pids.max", "memory.max", "cpu.max", "cgroup.procs"] {
        assert!(!resources.unified.contains_key(key), "{key}");
    }
}

/// On cgroup v2 the unified key is written last, and so overrides the field.
fn bounds_swap(resources: &Resources) -> bool {
    match resources.unified.get("memory.swap.max") {
        Some(text) => text
            .trim()
            .starts_with(|first: char| first.is_ascii_digit()),
        None => resources.memory.swap.is_some_and(|total| total > 0),
    }
}
