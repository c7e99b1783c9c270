//! `start`, `kill`, `pause`, `resume` and `update`.

use std::os::fd::AsFd;

use super::notify::Notify;
use super::refusal::refuse;
use super::{Status, delete, gateway, status};
use crate::audit::{Entry, Event};
use crate::backend;
use crate::store::{Container, Record, Store};
use base::error::{Cause, Context, Result, bail};
use base::gate::{Gate, Starter};
use base::log;
use bundle::{IntelRdt, NamespaceKind, Resources};
use linux::hooks::Stage;
use policy::abilities::OWN_LIMITS;

pub fn start(store: &Store, id: &str) -> Result<()> {
    let container = store.lock(id)?;
    match status(&container)?.0 {
        Status::Created => {}
        Status::Running => bail!("cannot start an already running container"),
        Status::Stopped => bail!("cannot start a container that has stopped"),
        other => bail!("cannot start a container in the {other} state"),
    }
    let notify = Notify::listen(&container.folder)?;
    // The specification has a container whose hook failed stopped and destroyed.
    open_gate(&container, None)
        .inspect_err(|_| delete::unless_gone(&container, None).unwrap_or_else(log::warn))?;
    if let Some(notify) = notify
        && let Some(init) = container.folder.running()?
    {
        notify.wait(&init)?;
    }
    Ok(())
}

/// Lets the workload run, and releases the lock, since a hook may call the runtime.
pub(super) fn open_gate(container: &Container, starter: Option<Starter>) -> Result<()> {
    let refuse = |error| refuse(&container.record, error);
    let is_in_folder = starter.is_none();
    let starter = match starter {
        Some(starter) => starter,
        None => {
            let starter = Starter::in_folder(container.folder.as_fd())?
                .context("cannot start a container that has stopped")?;
            gateway::start(container, None, None).map_err(refuse)?;
            starter
        }
    };
    // A guest may find only now that it can't enforce the tier.
    starter.start().map_err(refuse)?;
    if is_in_folder {
        Gate::retire(container.folder.as_fd()).unwrap_or_else(log::warn);
    }
    container.folder.unlock()?;
    if container.record.spec().hooks.poststart.is_empty() {
        return Ok(());
    }
    let init = container.folder.init()?;
    let pid = init.map(|it| nix::unistd::Pid::from_raw(it.pid));
    container.hooks().run(Stage::Poststart, pid)
}

/// It takes no lock, so that it works on a container that another command is stuck on.
pub fn kill(store: &Store, id: &str, signal: i32, all: bool) -> Result<()> {
    let container = store.get(id)?;
    let backend = backend::of(&container.record);
    match status(&container)?.0 {
        Status::Stopped => {
            // Outside a pid namespace of its own, a container's other processes outlive the first.
            let may_have_others =
                !container.record.spec().creates(NamespaceKind::Pid) && signal == libc::SIGKILL;
            let has_others = may_have_others && !container.record.cgroup.pids()?.is_empty();
            if !all && !has_others {
                return Err(Cause::NotRunning(None).into());
            }
            container.record.cgroup.kill_all(signal)
        }
        _ => backend.kill(&container, signal, all),
    }
}

pub fn pause(store: &Store, id: &str) -> Result<()> {
    let container = store.lock(id)?;
    match status(&container)?.0 {
        Status::Running | Status::Created => backend::of(&container.record).pause(&container),
        other => None.or_not_running(format_args!("it is {other}")),
    }
}

pub fn resume(store: &Store, id: &str) -> Result<()> {
    let container = store.lock(id)?;
    match status(&container)?.0 {
        Status::Paused => backend::of(&container.record).resume(&container),
        other => Err(Cause::NotPaused(other.to_string()).into()),
    }
}

pub fn update(
    store: &Store,
    id: &str,
    mut changes: Resources,
    rdt: Option<IntelRdt>,
) -> Result<()> {
    let container = store.lock(id)?;
    container.expect_running()?;
    let record = &container.record;
    let log = record.audit_log.as_deref();
    let mut judge = || {
        let updated = record.confined.update(&mut changes)?;
        ask_members(store, record, &changes).map(|()| updated)
    };
    let (after, held) = judge().map_err(|error| refuse(record, error))?;
    for it in &held.0 {
        log::warn(format_args!("{} {}: {}", it.field, it.change, it.reason));
    }
    let warnings = &after.decision().warnings;
    warnings.iter().for_each(log::warn);
    container.save_after(after.clone(), || {
        Entry::about(Event::Update, record)
            .showing(&after, &held)
            .warning(warnings)
            .setting(&changes)?
            .require(log)?;
        if let Some(rdt) = rdt {
            let group = record.resctrl.as_ref();
            let group = group.context("the container was created without linux.intelRdt")?;
            group.update(&rdt)?;
        }
        // The log has the line for the update already, so a failure gets one too.
        let updated = backend::of(record).update(&container, &changes);
        updated.map_err(|error| refuse(record, error.unenforceable()))
    })
}

/// The limits of a guest's owner may be those of all the containers in it.
fn ask_members(store: &Store, owner: &Record, changes: &Resources) -> Result<()> {
    if owner.choice().backend.can(&OWN_LIMITS) {
        return Ok(());
    }
    let is_member = |it: &Container| {
        it.record.choice().guest_owner.as_ref() == Some(&owner.id) && it.expect_running().is_ok()
    };
    for Container { record, .. } in store.containers()?.filter(is_member) {
        let admitted = record.confined.admit_guest(changes.binding());
        admitted.context(&record.id)?;
    }
    Ok(())
}
