//! `create` and `run`.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use super::attach::{Attach, Attached};
use super::decide::{Decided, Stopped, as_refusal, decide};
use super::foreground::Outcome;
use super::{Runtime, control, delete, lifetime};
use crate::audit::{self, Entry, Event, Pod};
use crate::backend::{Io, native};
use crate::bundle::{Bundle, Mount, Spec};
use crate::enforce::network::Upcoming;
use crate::enforce::passwd::Passwd;
use crate::enforce::rootfs::Root;
use crate::error::{Context, Error, Result};
use crate::gate::{Gate, Starter};
use crate::plan::Plan;
use crate::policy::{self, Choice, Policy};
use crate::store::{Container, Folder, Record, RunOptions};
use crate::{backend, host, log};

const PASSWD: &str = "passwd";

pub struct Create<'a> {
    pub runtime: &'a Runtime,
    pub policy: &'a Policy,
    pub id: &'a str,
    pub bundle: Bundle,
    pub options: RunOptions,
    pub attach: Attach,
    /// Adds files to the new state folder, before anything is mounted from it.
    pub furnish: &'a dyn Fn(&Path) -> Result<()>,
}

/// A container that is at its gate, with its folder still locked.
struct Made {
    container: Container,
    attached: Attached,
    /// Present if the gate is not in the state folder.
    starter: Option<Starter>,
}

pub fn create(request: Create) -> Result<()> {
    let made = make(request, false)?;
    made.container.folder.unlock()?;
    made.attached.wait(None).map(drop)
}

/// Creates and starts a container. Unless it is detached, also waits for it and then, unless
/// `keep` is set, deletes it.
pub fn run(request: Create, keep: bool, timeout: Option<Duration>) -> Result<Outcome> {
    let detach = request.attach.detach;
    // A hook may ask for the container's state, and only a gate in the folder shows as "created".
    let is_direct = request
        .bundle
        .spec
        .hooks
        .stages()
        .iter()
        .all(|stage| stage.is_empty());
    let Made {
        container,
        attached,
        starter,
    } = make(request, is_direct)?;
    let outcome = control::open_gate(&container, starter).and_then(|()| attached.wait(timeout));
    if outcome.is_ok() && detach {
        return outcome;
    }
    let status = match outcome {
        Ok(Outcome::Exited(status)) => Some(status),
        _ => None,
    };
    let outcome = match (outcome, timeout) {
        _ if lifetime::is_reclaimed(&container) => Ok(Outcome::Reclaimed),
        (Ok(Outcome::TimedOut), Some(timeout)) => {
            let reason = format!(
                "--timeout of {} is over",
                humantime::format_duration(timeout)
            );
            lifetime::note(&container.record, reason);
            Ok(Outcome::TimedOut)
        }
        (outcome, _) => outcome,
    };
    if let (true, Some(status)) = (keep, status) {
        container.folder.exit_recorder()(status);
        return outcome;
    }
    // Somebody else may have deleted it meanwhile.
    let removed = container.folder.lock().and_then(|exists| match exists {
        true => delete::destroy(&container, status),
        false => Ok(()),
    });
    removed.unwrap_or_else(log::error);
    outcome
}

fn make(request: Create, is_direct: bool) -> Result<Made> {
    let Create {
        runtime,
        policy,
        id,
        bundle,
        options,
        attach,
        furnish,
    } = request;
    host::protect_binary()?;
    runtime.store.path(id)?;
    attach.check(
        bundle
            .spec
            .process
            .as_ref()
            .is_some_and(|process| process.terminal),
    )?;
    let annotations = bundle.spec.annotations.clone();
    let mut network = None;
    let head_start = |choice: &Choice, spec: &Spec| {
        if !choice.backend.is_guest() {
            network = native::begin_network(spec);
        }
    };
    let mut decided = decide(runtime, policy, id, bundle, options, head_start).map_err(
        |Stopped { error, choice }| {
            let mut entry = Entry::new(Event::Refusal, id);
            (entry.tier, entry.backend) =
                choice.map(|choice| (choice.tier, choice.backend)).unzip();
            entry.pod = Pod::of(&annotations);
            entry.note_if_refused(&error, audit::path(&policy.audit_log).as_deref());
            error
        },
    )?;
    // The container's line is written last, so whatever acts outside it before then has to wait for
    // proof that there will be one.
    let record = &decided.record;
    if record
        .spec
        .hooks
        .stages()
        .iter()
        .any(|stage| !stage.is_empty())
    {
        audit::reserve(record.decision.choice.tier, record.audit_log.as_deref())?;
    }

    let folder = runtime.store.reserve(id)?;
    let plan = furnish(folder.path())
        .and_then(|()| add_passwd(&mut decided, &folder))
        .and_then(|()| decided.plan());
    let container = Container {
        folder,
        record: decided.record,
    };
    let plan = plan.and_then(|plan| container.save().map(|()| plan));
    let plan = plan.inspect_err(|_| container.folder.remove().unwrap_or_else(log::warn))?;

    match bring_up(&container, &plan, attach, network, is_direct) {
        Ok((attached, starter)) => Ok(Made {
            container,
            attached,
            starter,
        }),
        Err(error) => {
            let error = refuse(&container.record, error);
            delete::discard(&container).unwrap_or_else(log::warn);
            Err(error)
        }
    }
}

fn bring_up(
    container: &Container,
    plan: &Plan,
    attach: Attach,
    network: Option<Upcoming>,
    is_direct: bool,
) -> Result<(Attached, Option<Starter>)> {
    let record = &container.record;
    plan.process.warnings.iter().for_each(log::warn);
    if let (Some(group), Some(rdt)) = (&record.resctrl, &record.spec.linux.intel_rdt) {
        group.create(rdt)?;
    }
    let (gate, mut starter) = match is_direct {
        true => Gate::direct().map(|(gate, starter)| (gate, Some(starter)))?,
        false => (Gate::in_folder(container.folder.as_fd())?, None),
    };
    let backend = backend::of(&record.decision)?;
    let attached = attach.spawn(
        record,
        &plan.process,
        "standard",
        |io| backend.create(container, plan, Io { network, ..io }, gate),
        || {
            lifetime::enforce(container)?;
            let mut entry = Entry::about(Event::Create, record);
            entry.changes = &record.decision.changes.0;
            entry.require(record.audit_log.as_deref())
        },
    )?;
    match &mut starter {
        // The workload need not wait for our way back. After a failure, `start` tries again.
        Some(starter) => drop(starter.release()),
        None => Gate::publish(container.folder.as_fd())?,
    }
    Ok((attached, starter))
}

/// Makes a refusal of an error that amounts to one, and records it.
pub(super) fn refuse(record: &Record, error: Error) -> Error {
    let error = as_refusal(error, record.decision.choice.tier);
    Entry::about(Event::Refusal, record).note_if_refused(&error, record.audit_log.as_deref());
    error
}

/// Covers the image's passwd file with a copy that has the tier's user.
fn add_passwd(decided: &mut Decided, folder: &Folder) -> Result<()> {
    let record = &mut decided.record;
    let wanted =
        record.decision.adds_passwd_entry || (record.options.throw_away && record.layers.strict);
    let Some(process) = record.spec.process.as_ref().filter(|_| wanted) else {
        return Ok(());
    };
    let passwd = Passwd::read(&Root::at(&record.spec.root.path)?)?;
    folder.write(
        PASSWD,
        &passwd.with_user(process.user.uid, process.user.gid, policy::HOME),
        0o644,
    )?;
    let source = folder.real_path()?.join(PASSWD);
    let source = source
        .to_str()
        .context("the state folder's name is not UTF-8")?;
    let options = ["bind", "ro", "nosuid", "nodev", "noexec"];
    record
        .spec
        .mounts
        .insert(0, Mount::new("/etc/passwd", "bind", source, &options));
    Ok(())
}
