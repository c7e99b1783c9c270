//! `max_lifetime`: a container that has one gets a reclaimer, a process that sleeps beside it.
//!
//! The reclaimer stays in the runtime's namespaces and cgroup, where the workload can't see it,
//! starve it or freeze it, and where `pause` does not stop its clock.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::audit::{Entry, Event};
use crate::bundle::NamespaceKind;
use crate::error::{Context, Error, Result};
use crate::policy::abilities::HOST_PROCESSES;
use crate::process::{self, Given, Running, helpers};
use crate::store::{Container, Folder, Record};
use crate::{backend, log};

const RECLAIMER: &str = "reclaimer.json";
/// An empty file, made before the kill.
const RECLAIMED: &str = "reclaimed";

/// How long `delete` lets a reclaimer that has struck finish its line in the audit log.
const PATIENCE: Duration = Duration::from_secs(10);

/// Starts the clock of a container whose first process waits at its gate.
pub(super) fn enforce(container: &Container) -> Result<()> {
    let Some(lifetime) = container.record.max_lifetime() else {
        return Ok(());
    };
    start(container, lifetime)
        .context("enforce max_lifetime")
        .map_err(Error::unenforceable)
}

fn start(container: &Container, lifetime: Duration) -> Result<()> {
    let init = container.expect_running()?;
    // The caller's descriptor of the folder holds the lock, and would keep it after a crash.
    let own = Container {
        folder: container.folder.reopen()?,
        record: container.record.clone(),
    };
    let given = Given::only(&[own.folder.as_fd(), init.as_fd()]);
    let child = helpers::RECLAIMER.start(given, || {
        // A container that can't be watched does not run unwatched.
        let reason = match outlives(&own, &init, lifetime) {
            Ok(false) => return Ok(()),
            Ok(true) => format!(
                "max_lifetime of {} is over",
                humantime::format_duration(lifetime)
            ),
            Err(error) => format!("max_lifetime can't be enforced: {error}"),
        };
        reclaim(own, &init, reason)
    })?;
    container.folder.set_process(RECLAIMER, child.pid())?;
    child.release();
    Ok(())
}

/// Waits until the container has ended or its time is up, and returns whether it is still there.
fn outlives(container: &Container, init: &Running, lifetime: Duration) -> Result<bool> {
    let started = Instant::now();
    if !init.exits_within(lifetime)? {
        return Ok(true);
    }
    // In another's pid namespace, the other processes do not die with the first.
    let (record, cgroup) = (&container.record, &container.record.cgroup);
    if record.spec().creates(NamespaceKind::Pid)
        || !record.choice().backend.can(&HOST_PROCESSES)
        || cgroup.pids()?.is_empty()
    {
        return Ok(false);
    }
    std::thread::sleep(lifetime.saturating_sub(started.elapsed()));
    Ok(!cgroup.pids()?.is_empty())
}

/// Nothing that fails here may keep the container alive, so the kill depends on no file.
fn reclaim(mut container: Container, init: &Running, reason: String) -> Result<()> {
    // For the limits after any update.
    if let Ok(Some(record)) = container.reload() {
        container.record = record;
    }
    let record = &container.record;
    container
        .folder
        .write(RECLAIMED, b"", 0o600)
        .unwrap_or_else(log::warn);
    let killed = [
        backend::of(record).kill(&container, libc::SIGKILL, true),
        record.cgroup.kill_all(libc::SIGKILL),
        init.signal(libc::SIGKILL),
    ];
    note(record, reason);
    killed.into_iter().collect()
}

pub(super) fn note(record: &Record, reason: String) {
    let mut entry = Entry::about(Event::Reclaim, record);
    entry.reason = Some(reason);
    entry.note(record.audit_log.as_deref());
}

pub fn is_reclaimed(container: &Container) -> bool {
    container.record.max_lifetime().is_some() && container.folder.has(RECLAIMED)
}

/// The container's reclaimer, while it lives.
pub fn reclaimer(folder: &Folder) -> Result<Option<Running>> {
    folder.process(RECLAIMER)?.map_or(Ok(None), |it| it.find())
}

/// Nothing more is started in a container that would now outlive its time.
pub(super) fn ensure_watched(container: &Container) -> Result<()> {
    let record = &container.record;
    if record.max_lifetime().is_none() || reclaimer(&container.folder)?.is_some() {
        return Ok(());
    }
    Err(Error::refused(
        record.choice().tier,
        "has a max_lifetime, and this container's reclaimer is gone",
        "Delete the container, and make a new one.",
    ))
}

/// Ends the reclaimer of a container whose processes are dead.
pub(super) fn dismiss(container: &Container) -> Result<()> {
    if container.record.max_lifetime().is_none() {
        return Ok(());
    }
    // One whose file is damaged ends by itself, once it sees that the container has.
    let Ok(Some(reclaimer)) = reclaimer(&container.folder) else {
        return Ok(());
    };
    if is_reclaimed(container) {
        reclaimer.exits_within(PATIENCE)?;
    }
    reclaimer.signal(libc::SIGKILL)?;
    if reclaimer.exits_within(PATIENCE)? {
        // It is a child only of the command that made the container.
        let _ = process::wait(reclaimer.pid);
    }
    Ok(())
}
