//! The checks of a container's processes: the workload's own, or a guest's monitor and kernel.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use nix::unistd::Pid;

use super::process::{self, Census, HostProcess};
use super::{Check, limits, mounts};
use base::error::{Cause, Context, Result};
use base::gate::Starter;
use base::units::show_size;
use bundle::NamespaceKind::{self, Ipc, Mount, Network, Time, Uts};
use bundle::lease::is_within;
use linux::enforce::credentials::capability_names;
use policy::RootUser;
use policy::abilities::OWN_LIMITS;
use runtime::audit::{HostIds, Summary};
use runtime::backend;
use runtime::container::{self, Status};
use runtime::plan::{self, ProcessPlan};
use runtime::store::{Container, Record, Store, lease};

const HELD: [&str; 4] = ["CapEff", "CapPrm", "CapInh", "CapAmb"];
const ALL_SETS: [&str; 5] = ["CapEff", "CapPrm", "CapInh", "CapAmb", "CapBnd"];

/// A guest's processes on the host that act on files for the workload.
const FILE_SERVERS: [&str; 2] = ["runsc-gofer", "virtiofsd"];

/// A container, and its processes as the kernel reports them. A guest's `init` is its monitor.
struct Subject<'a> {
    container: &'a Container,
    record: &'a Record,
    init: HostProcess,
    members: Vec<HostProcess>,
}

pub fn checks(
    store: &Store,
    container: &Container,
    status: Status,
    init: Pid,
    census: &Census,
) -> Result<Vec<Check>> {
    let record = &container.record;
    let init = HostProcess::read(init).ok_or(Cause::NotRunning(None))?;
    let layers = Summary::of(&record.confined).context("the record has no process")?;
    let members = members(store, record, &init, census)?;
    let subject = Subject {
        container,
        record,
        init,
        members,
    };
    let backend = backend::of(record);
    let mut checks = match backend.guest_program() {
        None => subject.native(status)?,
        Some(program) => subject.guest(program, &layers, census)?,
    };
    checks.extend(membership(record, &subject.members));
    if let Some(ids) = layers.host_ids {
        checks.push(subject.leased_ids(ids)?);
    }
    // A member's own cgroup holds only its helpers. What the host limits is the whole guest.
    let owner = container.guest_owner()?;
    let limited = owner.as_ref().unwrap_or(container);
    for mut check in limits::checks(&limited.record.cgroup, &backend.host_limits(limited)?)? {
        if let Some(owner) = &owner {
            check.recorded += &format!(", shared with all in the guest of {}", owner.record.id);
        }
        checks.push(check);
    }
    if layers.landlock {
        checks.push(Check::recorded("landlock", "on"));
    }
    if let (Some(_), Some(rule)) = (&layers.local_access, record.decision().local_in_kernel()) {
        let fault = container::examine_local_rule(container, rule)?;
        checks.push(Check::new("local_access", rule, fault));
    }
    if let Some(egress) = &layers.egress {
        let (fault, has_gateway) = container::examine_network(container)?;
        checks.push(Check::new("egress", egress, fault));
        if status != Status::Created {
            let gone = (!has_gateway).then(|| "it is gone, so nothing gets out".into());
            checks.push(Check::new("gateway", "running", gone));
        }
    }
    if let Some(lifetime) = record.max_lifetime() {
        let reclaimer = container::reclaimer(&container.folder)?;
        let problem = match reclaimer.and_then(|it| HostProcess::read(it.pid)) {
            None => Some("its reclaimer is gone".into()),
            Some(it) if it.field("State").starts_with('T') => {
                Some("its reclaimer is stopped".into())
            }
            Some(_) => None,
        };
        let recorded = humantime::format_duration(lifetime);
        checks.push(Check::new("max_lifetime", recorded, problem));
    }
    Ok(checks)
}

/// The cgroup's processes, and those that are the container's by some other sign.
fn members(
    store: &Store,
    record: &Record,
    init: &HostProcess,
    census: &Census,
) -> Result<Vec<HostProcess>> {
    let mut pids = BTreeSet::from_iter(record.cgroup.pids()?);
    pids.insert(init.pid);
    if record.choice().backend.is_guest() {
        pids.extend(census.family(init.pid));
    } else if let (true, Some(own)) = (record.spec().creates(Mount), init.namespace(Mount)) {
        let mut others = &census.in_mount_namespace(own) - &pids;
        // Another container may have joined the namespace.
        if !others.is_empty() {
            let joins = |it: &Container| it.record.spec().joined(Mount).is_some();
            for joiner in store.containers()?.filter(joins) {
                others = &others - &BTreeSet::from_iter(joiner.record.cgroup.pids()?);
            }
        }
        pids.extend(others);
    }
    Ok(pids.into_iter().filter_map(HostProcess::read).collect())
}

/// A check that each of `processes` must pass. `fault` completes the sentence "pid N ...".
fn each(
    name: &str,
    recorded: impl ToString,
    processes: &[&HostProcess],
    fault: impl Fn(&HostProcess) -> Option<String>,
) -> Check {
    let describe = |it: &&HostProcess| Some(format!("pid {} {}", it.pid, fault(it)?));
    Check::new(name, recorded, processes.iter().filter_map(describe))
}

fn no_filter(process: &HostProcess) -> Option<String> {
    (process.field("Seccomp") != "2").then(|| "has no seccomp filter".into())
}

fn may_gain_privileges(process: &HostProcess) -> Option<String> {
    (process.field("NoNewPrivs") != "1").then(|| "may gain privileges".into())
}

fn extra_capabilities(extra: u64) -> Option<String> {
    (extra != 0).then(|| match &capability_names(extra)[..] {
        names if names.len() > 4 => format!("has {} capabilities too many", names.len()),
        names => format!("has {}", names.join(" ")),
    })
}

fn or_none(names: Vec<String>) -> String {
    match names.is_empty() {
        true => "none".into(),
        false => names.join(" "),
    }
}

impl Subject<'_> {
    fn native(&self, status: Status) -> Result<Vec<Check>> {
        let (record, init) = (self.record, &self.init);
        let spec = record.spec();
        let plan = ProcessPlan::new(&record.confined)?;
        let rules = record.decision().rules.as_ref();
        // In `trusted`, an exec may have more than the first process.
        let bound = rules.map_or(vec![init], |_| self.members.iter().collect());

        let sets = plan.credentials.capabilities;
        let mut allowed = sets.bounding | sets.permitted | sets.inheritable;
        let recorded = or_none(capability_names(allowed));
        let kept = rules.iter().flat_map(|rules| rules.kept_capabilities());
        for capability in kept.flat_map(|name| name.parse::<caps::Capability>()) {
            allowed |= capability.bitmask();
        }
        if plan.credentials.admin_until_exec && status != Status::Running {
            allowed |= caps::Capability::CAP_SYS_ADMIN.bitmask();
        }
        let mut checks = vec![
            self.user(&plan, &bound, allowed),
            each("capabilities", recorded, &bound, |it| {
                extra_capabilities(it.capabilities(&ALL_SETS) & !allowed)
            }),
        ];
        if plan.no_new_privileges {
            checks.push(each("no_new_privs", "on", &bound, may_gain_privileges));
        }
        if plan.filter.is_some() {
            checks.push(each("seccomp", "a filter", &bound, no_filter));
            let recorded = "see `stockade explain --syscall`";
            checks.push(Check::recorded("seccomp rules", recorded));
        }
        // A new time namespace begins only at `execve`.
        let kinds = NamespaceKind::ALL.into_iter().filter(|&kind| kind != Time);
        checks.push(self.namespaces(kinds.collect(), &bound));
        if spec.creates(Mount) {
            checks.push(mounts::check(record, init.pid)?);
        }
        if rules.is_some() {
            let recorded = "only those that the bundle may use";
            let beyond = record.cgroup.devices_beyond(&plan::device_rules(spec))?;
            checks.push(match beyond {
                Some(extra) => Check::new("devices", recorded, extra),
                None => Check::recorded("devices", recorded),
            });
        }
        Ok(checks)
    }

    fn user(&self, plan: &ProcessPlan, bound: &[&HostProcess], capabilities: u64) -> Check {
        use caps::Capability::{CAP_SETGID, CAP_SETUID};
        let (uid, gid) = (plan.credentials.uid, plan.credentials.gid);
        let recorded = format!("uid {uid}, gid {gid}");
        let may_change = capabilities & (CAP_SETUID.bitmask() | CAP_SETGID.bitmask()) != 0;
        let rules = self.record.decision().rules.as_ref();
        if may_change || !plan.no_new_privileges && rules.is_none() {
            return Check::recorded("user", format!("{recorded}, which it may change"));
        }
        let keeps_root = rules.is_none_or(|rules| rules.root_user == RootUser::Keep);
        each("user", recorded, bound, |process| {
            if !keeps_root && process.ids("Groups").contains(&0) {
                return Some("is in group 0".into());
            }
            let wrong = |(field, map, id)| {
                let expected = self.init.host_id(map, id);
                // An exec may be any user but root.
                let is_judged = |id| process.pid == self.init.pid || id == 0 && !keeps_root;
                let mut found = process.ids(field).into_iter();
                let id = found.find(|&id| Some(id) != expected && is_judged(id))?;
                Some(format!("has {map} {id}"))
            };
            wrong(("Uid", "uid", uid)).or_else(|| wrong(("Gid", "gid", gid)))
        })
    }

    /// The namespaces that the container made, or in a confined tier joined, must not be the host's. Each process
    /// of `bound` must be in them.
    fn namespaces(&self, mut kinds: Vec<NamespaceKind>, bound: &[&HostProcess]) -> Check {
        let (record, init) = (self.record, &self.init);
        let is_private = |&kind: &NamespaceKind| {
            let is_guarded = record.decision().rules.is_some()
                && matches!(kind, Mount | NamespaceKind::Pid | Network | Ipc | Uts);
            record.spec().creates(kind) || is_guarded
        };
        kinds.retain(is_private);
        let names = kinds.iter().map(ToString::to_string).collect();
        let fault = |process: &HostProcess, kind| match process.namespace(kind) {
            None => (process.pid == init.pid)
                .then(|| format!("has a {kind} namespace that can't be read")),
            _ if process.is_in_hosts(kind) => Some(format!("is in the host's {kind} namespace")),
            found => {
                (found != init.namespace(kind)).then(|| format!("is in another {kind} namespace"))
            }
        };
        each("namespaces", or_none(names), bound, |process| {
            kinds.iter().find_map(|&kind| fault(process, kind))
        })
    }

    /// The host sees the process that is the guest's kernel, and none of the workload's.
    fn guest(&self, program: &str, layers: &Summary, census: &Census) -> Result<Vec<Check>> {
        let (container, record, monitor) = (self.container, self.record, &self.init);
        let guest_owner = container.guest_owner()?;
        let owner = guest_owner.as_ref().unwrap_or(container);
        let mut candidates = owner.record.cgroup.pids()?;
        candidates.extend(census.family(owner.expect_running()?.pid));
        candidates.retain(|&pid| process::program(pid).is_some_and(|name| name == program));
        let kernels = Vec::from_iter(candidates.into_iter().filter_map(HostProcess::read));
        // A child that the kernel's process has just forked has the same name.
        let is_original =
            |it: &&HostProcess| kernels.iter().all(|other| it.parent() != Some(other.pid));
        let has_started = Starter::in_folder(container.folder.as_fd())?.is_none();

        let mut checks = vec![match kernels.iter().find(is_original) {
            Some(kernel) => guest_jail(&owner.record, program, kernel),
            None if has_started => {
                Check::new("guest", program, [format!("there is no {program} process")])
            }
            None => Check::recorded("guest", format!("{program}, from `start` on")),
        }];
        if has_started {
            let fault = |it: &HostProcess| {
                no_filter(it).or_else(|| extra_capabilities(it.capabilities(&HELD)))
            };
            let recorded = "a seccomp filter, no capabilities";
            checks.push(each("monitor", recorded, &[monitor], fault));
        }
        checks.push(self.namespaces(vec![Mount, Network, Ipc, Uts], &[monitor]));
        let mut inside =
            |name, what: String| checks.push(Check::recorded(name, what + ", in the guest"));
        inside("user", format!("uid {}, gid {}", layers.uid, layers.gid));
        let capabilities = layers.capabilities.iter().cloned().collect();
        inside("capabilities", or_none(capabilities));
        inside("seccomp", "a filter".into());
        inside("mounts", record.spec().mounts.len().to_string());
        if let Some(count) = layers.pids {
            inside("processes", format!("at most {count}"));
        }
        if let (Some(bytes), true) = (layers.memory, record.choice().backend.can(&OWN_LIMITS)) {
            inside("memory", format!("at most {}", show_size(bytes)));
        }
        if let Some(bytes) = layers.watched_memory {
            inside(
                "memory",
                format!("watched, not enforced, at {}", show_size(bytes)),
            );
        }
        Ok(checks)
    }

    fn leased_ids(&self, ids: HostIds) -> Result<Check> {
        let first = ids.first.context("the record has no lease")?;
        let is_native = !self.record.choice().backend.is_guest();
        let serves_files =
            |pid| process::program(pid).is_some_and(|it| FILE_SERVERS.contains(&&*it));
        let acts_for_workload = |it: &&HostProcess| is_native || serves_files(it.pid);
        let judged = Vec::from_iter(self.members.iter().filter(acts_for_workload));
        let foreign_id = |process: &&HostProcess| {
            let held = ["Uid", "Gid", "Groups"].map(|field| process.ids(field));
            let id = held.iter().flatten().find(|&&id| !is_within(first, id))?;
            Some(format!("pid {} has the host's id {id}", process.pid))
        };
        let mut faults = Vec::from_iter(judged.iter().filter_map(foreign_id));
        if !lease::is_held(&self.container.folder, first)? {
            faults.push(format!("its lease is gone from {}", lease::REGISTRY));
        }
        Ok(match judged.is_empty() && faults.is_empty() {
            true => Check::recorded("host ids", ids),
            false => Check::new("host ids", ids, faults),
        })
    }
}

fn membership(record: &Record, members: &[HostProcess]) -> Option<Check> {
    let cgroup = &record.cgroup;
    let path = cgroup.hierarchies.first()?.path.display();
    Some(each("cgroup", path, &Vec::from_iter(members), |process| {
        let left = cgroup.left_by(&process.cgroups);
        let mut names = Vec::from_iter(left.iter().map(|it| it.name.as_str()));
        names.retain(|name| !name.is_empty());
        (!left.is_empty()).then(|| match names.is_empty() {
            true => "is outside the cgroup".into(),
            false => format!("is outside the cgroup ({})", names.join(", ")),
        })
    }))
}

fn guest_jail(owner: &Record, program: &str, kernel: &HostProcess) -> Check {
    let is_hosts = |kind| kernel.namespace(kind).is_none() || kernel.is_in_hosts(kind);
    // On its usual platform, gVisor stays in the pid namespace that it was started in.
    let shared = [Mount, Network].into_iter().find(|&kind| is_hosts(kind));
    // To open the host's files itself, it has to be root. That is on record as a relaxation.
    let is_root = kernel.ids("Uid").contains(&0);
    let is_allowed = is_root && owner.decision().runsc.direct_files;
    let faults = [
        (is_root && !is_allowed).then(|| "runs as root".into()),
        // Capabilities in a user namespace of its own are worth nothing on the host.
        extra_capabilities(kernel.capabilities(&HELD)).filter(|_| is_hosts(NamespaceKind::User)),
        no_filter(kernel),
        may_gain_privileges(kernel),
        shared.map(|kind| format!("is in the host's {kind} namespace")),
        (!owner.cgroup.left_by(&kernel.cgroups).is_empty()).then(|| "is outside the cgroup".into()),
    ];
    let pid = kernel.pid;
    let faults = faults.iter().flatten().map(|it| format!("pid {pid} {it}"));
    let user = if is_allowed {
        ", as root for direct_files"
    } else {
        ""
    };
    Check::new(
        "guest",
        format!("{program} (pid {pid}), jailed{user}"),
        faults,
    )
}
