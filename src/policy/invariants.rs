//! What a confined tier promises, stated apart from the code that keeps the promises. The property
//! tests and the fuzzer hold every result of the policy to it. Each function panics at a breach.

use std::path::Path;

use serde_json::Value;

use super::*;
use bundle::{ContainerPath, IdMapping, Mount, NamespaceKind, Process, Resources, Spec};

/// Confines `spec`, checks the result, and checks that confining it again changes nothing.
/// `None` for a refusal.
pub fn confine(
    mut spec: Spec,
    choice: &Choice,
    policy: &Policy,
    facts: &Facts,
) -> Option<Confined> {
    let (once, _) = super::confine(spec.clone(), choice.clone(), policy, facts).ok()?;
    // The copies of the account files are Stockade's own, which no bundle may name.
    let mut confined = once.spec().clone();
    let copies = ["passwd", "group"].map(|name| facts.folder.join(name));
    let is_added = |it: &Mount| copies.contains(&(&it.source).into()) && !spec.mounts.contains(it);
    confined.mounts.retain(|it| !is_added(it));
    let twice = super::confine(confined.clone(), choice.clone(), policy, facts);
    assert_eq!(twice.as_ref().map(|(it, _)| it.spec()), Ok(&confined));
    // Its profile has become part of the filter.
    let has_profile = spec.linux.seccomp.take().is_some_and(|it| !it.is_empty());
    assert!(once.layers().filter.is_some() || !has_profile && choice.tier == Tier::Trusted);
    check_recorded(&spec, &once);
    for rules in choice.tables(policy) {
        check_spec(rules, &once);
        check_kept(rules, &spec, &once);
    }
    assert!(choice.tier > Tier::Trusted || *once.spec() == spec);
    Some(once)
}

/// What a table says that no confined spec shows.
fn check_kept(table: &Rules, asked: &Spec, confined: &Confined) {
    let rules = confined.decision().rules.as_ref().expect("rules");
    let is_in_time = |most| rules.max_lifetime.is_some_and(|it| it <= most);
    assert!(table.max_lifetime.is_none_or(is_in_time));
    assert!(rules.memory_default <= table.memory_default);
    let ids = |spec: &Spec| spec.process.as_ref().map(|it| (it.user.uid, it.user.gid));
    assert!(table.root_user != RootUser::Refuse || ids(asked) == ids(confined.spec()));
    let listed = &table.writable_paths;
    let is_listed = |path: &ContainerPath| listed.iter().any(|it| path.is_within(it.as_str()));
    assert!(!table.read_only_root || rules.writable_paths.iter().all(is_listed));
}

/// Each field that differs from what was asked for must be named by a change.
fn check_recorded(asked: &Spec, confined: &Confined) {
    fn differences(field: String, a: &Value, b: &Value) -> Vec<String> {
        if a.is_object() || b.is_object() {
            let keys = [a, b].into_iter().flat_map(Value::as_object).flatten();
            let inside =
                keys.map(|(key, _)| differences(format!("{field}{key}."), &a[key], &b[key]));
            return inside.flatten().collect();
        }
        let is_empty = |it: &Value| it.is_null() || it.as_array().is_some_and(Vec::is_empty);
        Vec::from_iter((a != b && !(is_empty(a) && is_empty(b))).then_some(field))
    }
    // A change that names the first of a pair, a limit or a unified key, also accounts for the second.
    let implied = [
        ("memory.limit", "memory.swap"),
        ("memory.limit", "unified.memory.swap.max"),
        ("cpu.quota", "cpu.period"),
        ("cpu.max", "cpu.quota"),
        ("cpu.max", "cpu.period"),
        ("pids.max", "pids.limit"),
        ("memory.max", "memory.limit"),
    ];
    let mut named = Vec::new();
    for Change { field, change, .. } in &confined.decision().changes.0 {
        named.push(format!("{field}."));
        let is_named = |subject| field.ends_with(subject) || change.starts_with(subject);
        let also = implied.iter().filter(|(subject, _)| is_named(subject));
        named.extend(also.map(|(_, limit)| format!("linux.resources.{limit}.")));
    }
    let [asked, confined] =
        [asked, confined.spec()].map(|it| serde_json::to_value(it).expect("JSON"));
    for field in differences(String::new(), &asked, &confined) {
        let is_named = named.iter().any(|it| field.starts_with(it));
        assert!(is_named, "{field} changed unrecorded");
    }
}

/// Confines an `exec` in the same way, unless it is refused.
pub fn exec(container: &Confined, process: Process) -> Option<Confined> {
    let once = container.exec(process.clone()).ok()?;
    let mut asked = container.spec().clone();
    asked.process = Some(process);
    check_recorded(&asked, &once);
    let process = once.spec().process.as_ref().expect("a process");
    let twice = container.exec(process.clone()).expect("no refusal");
    assert_eq!(twice.decision().changes.0, []);
    assert_eq!(twice.spec(), once.spec());
    if let Some(rules) = &once.decision().rules {
        check_process(rules, &once, process);
    }
    Some(once)
}

/// Applies an `update` to the container, unless it is refused, and checks the result.
pub fn update(container: Confined, mut changes: Resources) -> Confined {
    let Ok((after, _)) = container.update(&mut changes) else {
        return container;
    };
    let [before, current] = [&container, &after].map(|it| &it.spec().linux.resources);
    assert_eq!(current.devices, before.devices);
    if let Some(rules) = &after.decision().rules {
        check_limits(rules, current);
        assert!(bounds_swap(current) || !bounds_swap(before), "{current:?}");
    }
    after
}

fn check_spec(rules: &Rules, confined: &Confined) {
    let spec = confined.spec();
    use NamespaceKind::{Ipc, Mount, Network, Pid, Uts};
    check_limits(rules, &spec.linux.resources);
    if let Some(process) = &spec.process {
        check_process(rules, confined, process);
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

fn check_process(rules: &Rules, confined: &Confined, process: &Process) {
    let (spec, is_leased) = (confined.spec(), confined.decision().ids.is_leased());
    let has_users = spec.namespace(NamespaceKind::User).is_some();
    let (uids, gids) = (&spec.linux.uid_mappings, &spec.linux.gid_mappings);
    let maps_root = uids.iter().chain(gids).any(|it| it.host_id == 0);
    let is_nobody = is_leased || has_users && !maps_root;
    assert!(is_nobody || !rules.has_private_ids());
    let decided = confined.decision().rules.as_ref();
    let is_contained = is_nobody && decided.is_some_and(|it| it.root_user == RootUser::Contain);
    assert!(process.no_new_privileges);
    let mut capabilities = process.capabilities.clone().expect("explicit capabilities");
    for set in capabilities.sets_mut() {
        assert!(set.iter().all(|it| rules.keep_capabilities.contains(it)
            || is_contained && CONTAINED.contains(&it.as_str())));
    }
    if rules.root_user == RootUser::Keep || is_contained {
        return;
    }
    let on_host = |mappings: &[IdMapping], id: u32| match spec.namespace(NamespaceKind::User) {
        Some(_) => IdMapping::to_host(mappings, id),
        None => Some(id),
    };
    let user = &process.user;
    assert_ne!(on_host(uids, user.uid), Some(0));
    for gid in user.additional_gids.iter().chain([&user.gid]) {
        assert_ne!(on_host(gids, *gid), Some(0));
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
        Some(text) => text.trim().starts_with(|it: char| it.is_ascii_digit()),
        None => resources.memory.swap.is_some_and(|total| total > 0),
    }
}
