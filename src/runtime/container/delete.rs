//! `delete`: removes a container, however far its `create` got.

use std::time::Duration;

use nix::unistd::Pid;

use super::{Status, gateway, guard, network, status};
use crate::audit::{Entry, Event};
use crate::backend;
use crate::store::format::VERSION;
use crate::store::{Container, Folder, Record, Store, lease, spares};
use base::error::{Cause, Result, bail, ensure};
use base::log;
use base::process::{KILLED, Running};
use bundle::NamespaceKind;
use linux::hooks::Stage;

const KILL_PATIENCE: Duration = Duration::from_secs(30);

pub fn delete(store: &Store, id: &str, force: bool) -> Result<()> {
    let missing = || match force {
        true => Ok(()),
        false => Err(Cause::NoSuchContainer(id.into()).into()),
    };
    let Some(folder) = store.folder(id)? else {
        return missing();
    };
    if force && folder.is_busy() {
        // Whoever has the lock may be waiting for a process that hangs.
        if let Ok(Some(init)) = folder.running() {
            init.signal(libc::SIGKILL)?;
        }
    }
    if !folder.lock()? {
        return missing();
    }
    let Some(bytes) = folder.record_bytes()? else {
        // Nothing is made before the record is written.
        return remove_unmade(&folder).and_then(|()| missing());
    };
    let record = match Record::parse(&bytes) {
        Ok(record) => record,
        Err(error) if force && Record::format_of(&bytes).is_none_or(|it| it <= VERSION) => {
            log::warn(format_args!(
                "the state of {id}: {error}. Its cgroup is unknown, and may be left"
            ));
            return remove_damaged(&folder);
        }
        Err(error) => bail!("read {}/state.json: {error}", folder.path().display()),
    };
    let container = Container { folder, record }.with_binding_limits();
    if !force && let (status @ (Status::Running | Status::Paused), _) = status(&container)? {
        bail!("cannot delete container {id} that is not stopped: {status}");
    }
    destroy(&container, None)
}

/// Removes the sandboxes whose callers were killed before they could.
pub fn sweep(store: &Store, caller_of: fn(&str) -> Option<Pid>) {
    let is_over = |it: Container| {
        it.record.options.kind.is_sandbox() && matches!(status(&it), Ok((Status::Stopped, _)))
    };
    let is_abandoned = |id: &&String| {
        caller_of(id).is_some_and(|pid| nix::sys::signal::kill(pid, None) == Err(nix::Error::ESRCH))
            && match store.find(id) {
                Ok(Some(container)) => is_over(container),
                // Its caller died before it could write the record.
                Ok(None) => matches!(store.folder(id), Ok(Some(it)) if !it.is_busy()),
                Err(_) => false,
            }
    };
    for id in store.ids().iter().flatten().filter(is_abandoned) {
        delete(store, id, true).unwrap_or_else(log::warn);
    }
}

/// Takes the lock, and removes the container unless somebody else has meanwhile.
pub(super) fn unless_gone(container: &Container, exit_status: Option<u8>) -> Result<()> {
    match container.folder.lock()? {
        true => destroy(container, exit_status),
        false => Ok(()),
    }
}

/// Call it with the lock held.
fn destroy(container: &Container, exit_status: Option<u8>) -> Result<()> {
    let record = &container.record;
    let mut entry = Entry::about(Event::Delete, record);
    entry.exit_status = exit_status
        .or_else(|| container.folder.exit_status())
        .or_else(|| guard::is_reclaimed(container).then_some(KILLED));
    // Unless its monitor repeats it, a kill for a guest's shared limit is counted only in the owner's cgroup.
    let is_known = record.decision().guest_limits.is_none() || record.decision().watches_memory;
    entry.oom_killed = Some(record.cgroup.oom_kills() > 0).filter(|&was| was || is_known);
    entry.hit_process_cap = exit_status != Some(0) && record.cgroup.has_hit_process_cap();
    // Whoever knows the exit status has reaped the first process, unless that was frozen when it was killed.
    remove(container, exit_status.is_none_or(|status| status == KILLED))?;
    entry.note(record.audit_log.as_deref());
    container.hooks().run(Stage::Poststop, None)
}

/// Undoes a `create` that failed.
pub(super) fn discard(container: &Container) -> Result<()> {
    remove(container, true)?;
    container.hooks().run(Stage::Poststop, None)
}

/// The folder goes last, so that after a crash the next `delete` still knows what to remove.
fn remove(container: &Container, may_be_running: bool) -> Result<()> {
    let record = &container.record;
    let backend = backend::of(record);
    // If the pid's file is damaged, the cgroup still has the process.
    if may_be_running && let Ok(Some(init)) = container.folder.running() {
        if let Err(error) = backend.kill(container, libc::SIGKILL, true) {
            log::debug(error);
            record.cgroup.kill_all(libc::SIGKILL)?;
            init.signal(libc::SIGKILL)?;
        }
        await_exit(&init)?;
    }
    backend.destroy(container)?;
    if record.choice().backend.is_guest() {
        remove_spare(&container.folder)?;
    }
    // Nothing can enter a pid namespace that has ended, so the cgroup is only released. A poststop hook,
    // though, is promised that the cgroup is gone.
    let is_closed = !may_be_running && record.spec().creates(NamespaceKind::Pid);
    match is_closed && record.spec().hooks.poststop.is_empty() {
        true => record.cgroup.release()?,
        false => record.cgroup.destroy()?,
    }
    gateway::dismiss(container)?;
    // A filter that is left in place only denies, so a failure is safe.
    network::give_back(container).unwrap_or_else(log::warn);
    guard::dismiss(container)?;
    super::volumes::give_back(container);
    record.resctrl.iter().try_for_each(|group| group.remove())?;
    match record.decision().ids.is_leased() {
        true => remove_folder(&container.folder),
        false => container.folder.remove(),
    }
}

fn remove_spare(taker: &Folder) -> Result<()> {
    spares::taken_by(taker)?.map_or(Ok(()), |id| delete(&spares::store(), &id, true))
}

/// For a container that has no process yet.
pub(super) fn remove_unmade(folder: &Folder) -> Result<()> {
    remove_spare(folder).and_then(|()| remove_folder(folder))
}

/// Removes the folder, and gives back any lease that it names.
fn remove_folder(folder: &Folder) -> Result<()> {
    lease::give_back(folder).and_then(|()| folder.remove())
}

fn remove_damaged(folder: &Folder) -> Result<()> {
    if let Ok(Some(init)) = folder.running() {
        init.signal(libc::SIGKILL)?;
        await_exit(&init)?;
    }
    crate::store::writers::withdraw(folder);
    remove_unmade(folder)
}

fn await_exit(init: &Running) -> Result<()> {
    ensure!(
        init.exits_within(KILL_PATIENCE)?,
        "container init still running: pid {} survives SIGKILL",
        init.pid
    );
    Ok(())
}
