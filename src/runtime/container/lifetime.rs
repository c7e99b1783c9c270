//! `max_lifetime`: a container that has one gets a reclaimer, a process that sleeps beside it.
//!
//! The reclaimer is outside the container's namespaces and cgroup, where the workload can't see it,
//! starve it or freeze it, and where `pause` does not stop its clock. A stand-in waits for its death, and
//! both leave the caller's cgroup, so the end of no one process or cgroup lets a container live on.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::audit::{Entry, Event};
use crate::backend;
use crate::store::{Container, Folder, Record};
use base::error::{Context, Error, Result};
use base::process::{self, Given, Helper, Running, helpers};
use base::{log, poll};
use bundle::NamespaceKind;
use policy::abilities::HOST_PROCESSES;

const RECLAIMER: &str = "reclaimer.json";
const STAND_IN: &str = "stand-in.json";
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
    let (init, deadline) = (container.expect_running()?, Instant::now() + lifetime);
    let record = &container.record;
    let guard = |helper: Helper, file: &str, senior: Option<&Running>| -> Result<Running> {
        // The caller's descriptor of the folder holds the lock, and would keep it after a crash.
        let own = Container {
            folder: container.folder.reopen()?,
            record: record.clone(),
        };
        let mut kept = vec![own.folder.as_fd(), init.as_fd()];
        kept.extend(senior.map(AsFd::as_fd));
        let child = helper.start(Given::only(&kept), || {
            let due = senior.map_or(Ok(Vec::new()), |it| {
                poll::ready([poll::input(it.as_fd())], None)
            });
            // A container that can't be watched does not run unwatched.
            let reason = match due.and_then(|_| outlives(&own, &init, deadline)) {
                Ok(false) => return Ok(()),
                Ok(true) => format!(
                    "max_lifetime of {} is over",
                    humantime::format_duration(lifetime)
                ),
                Err(error) => format!("max_lifetime can't be enforced: {error}"),
            };
            reclaim(own, &init, reason)
        })?;
        // An ordinary user may not, and a sandbox dies with its caller anyway.
        if !record.options.dies_with_caller && !record.cgroup.rootless {
            let lifted = record.cgroup.lift(child.pid());
            lifted
                .context("max_lifetime will end with the caller's cgroup")
                .unwrap_or_else(log::warn);
        }
        container.folder.set_process(file, child.pid())?;
        let process =
            Running::open(child.pid()).with_context(|| format!("hold {}", helper.name))?;
        child.release();
        Ok(process)
    };
    let reclaimer = guard(helpers::RECLAIMER, RECLAIMER, None)?;
    guard(helpers::STAND_IN, STAND_IN, Some(&reclaimer)).map(drop)
}

/// Waits until the container has ended or its time is up, and returns whether it is still there.
fn outlives(container: &Container, init: &Running, deadline: Instant) -> Result<bool> {
    let left = || deadline.saturating_duration_since(Instant::now());
    if !init.exits_within(left())? {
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
    std::thread::sleep(left());
    Ok(!cgroup.pids()?.is_empty())
}

/// Nothing that fails here may keep the container alive, so the kill depends on no file.
fn reclaim(mut container: Container, init: &Running, reason: String) -> Result<()> {
    // For the limits after any update.
    if let Ok(Some(record)) = container.reload() {
        container.record = record;
    }
    let record = &container.record;
    // The stand-in may find what the reclaimer has struck still dying.
    let is_first = !container.folder.has(RECLAIMED);
    container
        .folder
        .write(RECLAIMED, b"", 0o600)
        .unwrap_or_else(log::warn);
    let killed = [
        backend::of(record).kill(&container, libc::SIGKILL, true),
        record.cgroup.kill_all(libc::SIGKILL),
        init.signal(libc::SIGKILL),
    ];
    if is_first {
        note(record, reason);
    }
    killed.into_iter().collect()
}

pub fn note(record: &Record, reason: String) {
    let mut entry = Entry::about(Event::Reclaim, record);
    entry.reason = Some(reason);
    entry.note(record.audit_log.as_deref());
}

pub fn is_reclaimed(container: &Container) -> bool {
    container.record.max_lifetime().is_some() && container.folder.has(RECLAIMED)
}

/// The container's reclaimer, while it lives.
pub fn reclaimer(folder: &Folder) -> Result<Option<Running>> {
    find(folder, RECLAIMER)
}

fn find(folder: &Folder, file: &str) -> Result<Option<Running>> {
    folder.process(file)?.map_or(Ok(None), |it| it.find())
}

/// Nothing more is started in a container whose time hangs on the stand-in alone.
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

/// Ends the reclaimer and its stand-in, of a container whose processes are dead.
pub(super) fn dismiss(container: &Container) -> Result<()> {
    match container.record.max_lifetime() {
        Some(_) => [RECLAIMER, STAND_IN]
            .iter()
            .try_for_each(|file| dismiss_one(container, file)),
        None => Ok(()),
    }
}

/// Ends the helper that `file` records.
pub(super) fn dismiss_one(container: &Container, file: &str) -> Result<()> {
    // One whose file is damaged ends by itself, once it sees that the container has.
    let Ok(Some(reclaimer)) = find(&container.folder, file) else {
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
