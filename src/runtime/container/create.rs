//! `create` and `run`.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use super::attach::{Attach, Attached};
use super::decide::{Stopped, decide};
use super::network::Claim;
use super::refusal::{note_failure, refuse};
use super::spares::Reserve;
use super::{Runtime, control, covers, delete, gateway, guard, ids, notify, writable};
use crate::audit::{self, Entry, Event, Pod};
use crate::backend::{self, Io};
use crate::plan::Plan;
use crate::store::{Container, RunOptions};
use base::error::Result;
use base::gate::{Gate, Starter};
use base::log;
use base::process::{self, Ending, Running};
use bundle::{Bundle, Spec};
use egress::secret::Value;
use linux::host;
use policy::abilities::NOTIFY;
use policy::{Choice, Policy};

pub struct Create<'a> {
    pub runtime: &'a Runtime,
    pub policy: &'a Policy,
    pub id: &'a str,
    pub bundle: Bundle,
    pub options: RunOptions,
    pub attach: Attach,
    /// Adds files to the new state folder, before anything is mounted from it.
    pub add_files: &'a dyn Fn(&Path) -> Result<()>,
}

/// A container that is at its gate, with its folder still locked.
struct Made {
    container: Container,
    attached: Attached,
    /// Present if the gate is not in the state folder.
    starter: Option<Starter>,
}

/// How far one command takes a container.
#[derive(Clone, Copy, PartialEq)]
enum Until {
    Created,
    Started,
    Deleted,
}

pub fn create(request: Create) -> Result<()> {
    let made = make(request, Until::Created)?;
    made.container.folder.unlock()?;
    made.attached.wait().map(drop)
}

/// Creates and starts a container. Unless it is detached, also waits for it and then, unless
/// `keep` is set, deletes it. Returns the status to exit with.
pub fn run(request: Create, keep: bool) -> Result<u8> {
    let detach = request.attach.detach;
    let until = if detach || keep {
        Until::Started
    } else {
        Until::Deleted
    };
    let made = make(request, until)?;
    let container = &made.container;
    let ending = control::open_gate(container, made.starter).and_then(|()| made.attached.wait());
    match ending.as_ref().map(Ending::own_status) {
        Ok(_) if detach => {}
        Ok(status) if keep => container.folder.exit_recorder()(status),
        status => delete::unless_gone(container, status.ok()).unwrap_or_else(log::error),
    }
    ending.map(|it| it.engine_status())
}

/// A sandbox's container. It runs as a child of this process, and dropping this removes it.
pub struct Launched {
    pub container: Container,
    pub process: Running,
    /// The status to record in the place of its first process's own.
    pub status: Option<u8>,
}

/// Creates and starts a sandbox's container.
pub fn launch(request: Create) -> Result<Launched> {
    let made = make(request, Until::Deleted)?;
    let launched = Launched {
        container: made.container,
        process: made.attached.release(),
        status: None,
    };
    control::open_gate(&launched.container, made.starter).map(|()| launched)
}

impl Drop for Launched {
    fn drop(&mut self) {
        let has_ended = || self.process.exits_within(Duration::ZERO) == Ok(true);
        let reap = || has_ended().then(|| process::wait(self.process.pid).ok())?;
        let own = reap();
        if let (None, Some(status)) = (own, self.status) {
            self.container.folder.exit_recorder()(status);
        }
        let status = own.map(|own| self.status.unwrap_or(own));
        delete::unless_gone(&self.container, status).unwrap_or_else(log::error);
        own.or_else(reap);
    }
}

fn make(request: Create, until: Until) -> Result<Made> {
    let (runtime, policy, id) = (request.runtime, request.policy, request.id);
    let (bundle, attach) = (request.bundle, request.attach);
    host::protect_binary()?;
    runtime.store.path(id)?;
    attach.check(bundle.spec.process.as_ref().is_some_and(|it| it.terminal))?;
    let (pod, name) = (Pod::of(&bundle.spec), audit::docker_name(id, &bundle.spec));
    let mut network = None;
    let head_start = |choice: &Choice, spec: &Spec| {
        network = backend::of_kind(choice.backend).begin_network(spec, choice.tier);
    };
    let note_refusal = |Stopped { error, choice }| {
        let mut entry = Entry::new(Event::Refusal, id);
        if let Some(choice) = choice {
            entry.tier = Some(choice.tier);
            entry.backend = Some(choice.backend);
            entry.profile = choice.profile;
        }
        (entry.pod, entry.name) = (pod, name);
        entry.note_if_refused(&error, audit::path(&policy.node.audit_log).as_deref());
        error
    };
    let decided = decide(runtime, policy, id, bundle, request.options, head_start);
    let mut decided = decided.map_err(note_refusal)?;
    if until == Until::Deleted {
        decided.record.cgroup.keep_no_failed_unit();
    }
    // The container's line is written last, so whatever acts outside it before then has to wait for
    // proof that there will be one.
    let record = &decided.record;
    if !record.spec().hooks.is_empty() {
        audit::reserve(record.choice().tier, record.audit_log.as_deref())?;
    }

    let folder = runtime.store.reserve(id)?;
    let notifies = record.options.notifies && record.choice().backend.can(&NOTIFY);
    let (mut reserve, mut spare) = (None, None);
    let mut prepare_folder = || {
        (request.add_files)(folder.path())?;
        covers::write(&decided.record, &folder)?;
        if notifies {
            notify::make_folder(&folder)?;
        }
        decided.write_trust(&folder)?;
        covers::label(&decided.record, &folder)?;
        reserve = Reserve::for_start(runtime, policy, &decided.record)?;
        let taken = reserve
            .as_ref()
            .map_or(Ok(None), |it| it.take(&decided.record, &folder))?;
        let lease;
        (spare, lease) = taken.unzip();
        ids::lease(&mut decided.record, &folder, lease.flatten())?;
        decided.plan()
    };
    let plan = prepare_folder();
    let values = decided.values();
    let container = Container {
        folder,
        record: decided.record,
    };
    let plan = plan.and_then(|plan| container.save().and(values).map(|values| (plan, values)));
    let (plan, values) = plan.inspect_err(|_| {
        spare = None;
        delete::remove_unmade(&container.folder).unwrap_or_else(log::warn);
        reserve.iter().for_each(Reserve::top_up_later);
    })?;

    let is_run = until != Until::Created;
    let claimed = decided.volumes.map_or(Ok(()), |it| it.claim(&container));
    let early = Io {
        network,
        spare,
        ..Io::default()
    };
    let made = claimed.and_then(|()| bring_up(&container, &plan, values, attach, early, is_run));
    reserve.iter().for_each(Reserve::top_up_later);
    match made {
        Ok((attached, starter)) => Ok(Made {
            container,
            attached,
            starter,
        }),
        Err(error) => {
            let error = refuse(&container.record, error);
            note_failure(&container.record, &error);
            delete::discard(&container).unwrap_or_else(log::warn);
            Err(error)
        }
    }
}

/// `early` has what was got ready for the container ahead.
fn bring_up(
    container: &Container,
    plan: &Plan,
    values: Vec<Value>,
    attach: Attach,
    early: Io,
    is_run: bool,
) -> Result<(Attached, Option<Starter>)> {
    let record = &container.record;
    record.confined.admit()?;
    if host::is_rootless() {
        record.confined.admit_rootless()?;
    }
    writable::mark_workspace(record)?;
    let (decision, of_plan) = (record.decision(), &plan.process.warnings);
    decision.warnings.iter().chain(of_plan).for_each(log::warn);
    if let (Some(group), Some(rdt)) = (&record.resctrl, &record.spec().linux.intel_rdt) {
        group.create(rdt)?;
    }
    // A hook may ask for the container's state, and only a gate in the folder shows as "created".
    let (gate, mut starter) = match is_run && record.spec().hooks.is_empty() {
        true => Gate::direct().map(|(gate, starter)| (gate, Some(starter)))?,
        false => (Gate::in_folder(container.folder.as_fd())?, None),
    };
    let (backend, claim, mut namespace) = (backend::of(record), Claim::make(container)?, None);
    let spawn = |io| {
        let Io { network, spare, .. } = early;
        let mut spawned = backend.create(
            container,
            plan,
            Io {
                network,
                spare,
                ..io
            },
            gate,
        )?;
        if let Some(claim) = claim {
            namespace = claim.settle(&mut spawned)?;
        }
        Ok(spawned)
    };
    let record_it = || {
        guard::start(container, if starter.is_none() { &values } else { &[] })?;
        let entry = Entry::about(Event::Create, record)
            .showing(&record.confined, &decision.changes)
            .warning(&decision.warnings);
        entry.require(record.audit_log.as_deref())
    };
    let mut attached = attach.spawn(container, &plan.process, "standard", spawn, record_it)?;
    if is_run {
        attached.notify = notify::Notify::listen(&container.folder)?;
    }
    match &mut starter {
        // The workload need not wait for our way back. After a failure, `start` tries again.
        Some(starter) => {
            gateway::start(container, namespace, Some(values))?;
            drop(starter.release())
        }
        None => Gate::publish(container.folder.as_fd())?,
    }
    Ok((attached, starter))
}
