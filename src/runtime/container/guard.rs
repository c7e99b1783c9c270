//! A container's guard: a process that sleeps beside it, to end its `max_lifetime` and to hold the values of its
//! secrets from `create` until `start`, since no file may.
//!
//! The guard is outside the container's namespaces and cgroup, where the workload can't see it, starve it or freeze
//! it, and where `pause` does not stop its clock. With a lifetime a second guard stands in if the first dies, and both
//! leave the caller's cgroup, so the end of no one process or cgroup lets a container live on.
//!
//! A supervised sandbox needs none: its supervisor keeps the time, and the sandbox dies with that.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rustix::net::{Shutdown, shutdown};

use crate::audit::{Entry, Event};
use crate::backend;
use crate::store::{Container, Folder, Kind, Record};
use base::error::{Context, Error, Result, ensure};
use base::process::{self, Channel, Given, Helper, Running, helpers};
use base::{log, poll, socket};
use bundle::NamespaceKind;
use egress::secret::Value;
use policy::abilities::HOST_PROCESSES;

/// The files that record the two guards.
const RECLAIMER: &str = "reclaimer.json";
const STAND_IN: &str = "stand-in.json";
/// An empty file, made before the kill.
const RECLAIMED: &str = "reclaimed";

const SECRETS: &str = "secrets.sock";

/// How long `delete` lets a guard that has struck finish its line in the audit log.
const PATIENCE: Duration = Duration::from_secs(10);

/// Starts the clock of a container whose first process waits at its gate, and keeps `values` for `start`.
pub(super) fn start(container: &Container, values: &[Value]) -> Result<()> {
    let lifetime = container.record.max_lifetime();
    let started = match (container.record.options.kind, lifetime) {
        (_, None) if values.is_empty() => Ok(()),
        (Kind::Supervised, _) => container.folder.set_process(RECLAIMER, Pid::this()),
        _ => start_guards(container, lifetime.map(|it| Instant::now() + it), values),
    };
    let purpose = lifetime.map_or("keep the secrets for start", |_| "enforce max_lifetime");
    started.context(purpose).map_err(Error::unenforceable)
}

fn start_guards(container: &Container, deadline: Option<Instant>, values: &[Value]) -> Result<()> {
    let (record, init) = (&container.record, container.expect_running()?);
    // `first` is what it does before it keeps the time, with the descriptor that it needs for that.
    let guard = |helper: Helper, file, needed, first: &dyn Fn() -> Result<()>| -> Result<Running> {
        // The caller's descriptor of the folder holds the lock, and would keep it after a crash.
        let own = Container {
            folder: container.folder.reopen()?,
            record: record.clone(),
        };
        let kept = [Some(own.folder.as_fd()), Some(init.as_fd()), needed];
        let kept = Vec::from_iter(kept.into_iter().flatten());
        let child = helper.start(Given::only(&kept), || {
            let (done, Some(deadline)) = (first(), deadline) else {
                return Ok(());
            };
            // A container that can't be watched does not run unwatched.
            match done.and_then(|()| outlives(&own, &init, deadline)) {
                Ok(false) => Ok(()),
                outlived => reclaim(&own, &init, outlived.err()),
            }
        })?;
        // An ordinary user may not, and a sandbox dies with its caller anyway.
        if deadline.is_some() && !record.options.kind.is_sandbox() && !record.cgroup.rootless {
            let lifted = record.cgroup.lift(child.pid());
            lifted
                .context("max_lifetime will end with the caller's cgroup")
                .unwrap_or_else(log::warn);
        }
        container.folder.set_process(file, child.pid())?;
        let process = Running::open(child.pid()).context("hold the guard")?;
        child.release();
        Ok(process)
    };
    let listen = || socket::listen_privately(container.folder.path(), SECRETS);
    let listener = (!values.is_empty()).then(listen).transpose()?;
    let hold = || -> Result<()> {
        let Some(listener) = &listener else {
            return Ok(());
        };
        let watched = [listener.as_fd(), init.as_fd()].map(poll::input);
        if poll::ready(watched, deadline.map(poll::until))?[0] {
            let start = Channel::from(listener.accept()?.0).bounded(0, PATIENCE)?;
            // If they do not arrive, `start` fails.
            let _ = start.send(&values);
        }
        // Otherwise a second `start` would wait for an answer.
        Ok(shutdown(listener, Shutdown::Both)?)
    };
    let needed = listener.as_ref().map(AsFd::as_fd);
    let senior = guard(helpers::GUARD, RECLAIMER, needed, &hold)?;
    let stand_in = Helper {
        title: Some(c"stockade-spare"),
        ..helpers::GUARD
    };
    let outlive = || poll::ready([poll::input(senior.as_fd())], None).map(drop);
    deadline.map_or(Ok(()), |_| {
        guard(stand_in, STAND_IN, Some(senior.as_fd()), &outlive).map(drop)
    })
}

/// In the order of the container's secrets.
pub(super) fn fetch_secrets(container: &Container) -> Result<Vec<Value>> {
    let fetch = || {
        let guard = Channel::connect(&container.folder.path().join(SECRETS))?;
        let values: Vec<Value> = guard.receive()?.unwrap_or_default();
        let is_whole = values.len() == container.record.confined.secrets().len();
        ensure!(is_whole, "they were cut short");
        Ok(values)
    };
    fetch().context("the process that held the secrets' values since create is gone")
}

/// The process that holds the secrets of a container that release 0.1 created. It ends with the container.
pub fn earlier_courier(folder: &Folder) -> Result<Option<Running>> {
    find(folder, "courier.json")
}

/// Waits until the container has ended or its time is up, and returns whether it is still there.
fn outlives(container: &Container, init: &Running, deadline: Instant) -> Result<bool> {
    let left = || poll::until(deadline);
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

/// Kills a container whose time is up, or can't be kept because of `fault`. Nothing that fails here may keep the
/// container alive, so the kill depends on no file.
pub fn reclaim(container: &Container, init: &Running, fault: Option<Error>) -> Result<()> {
    // For the limits after any update.
    let updated = container.reload().ok().flatten();
    let record = updated.as_ref().unwrap_or(&container.record);
    let lifetime = humantime::format_duration(record.max_lifetime().unwrap_or_default());
    let reason = match fault {
        None => format!("max_lifetime of {lifetime} is over"),
        Some(error) => format!("max_lifetime can't be enforced: {error}"),
    };
    // The stand-in may find what the first guard has struck still dying.
    let is_first = !container.folder.has(RECLAIMED);
    let marked = container.folder.write(RECLAIMED, b"", 0o600);
    marked.unwrap_or_else(log::warn);
    let killed = [
        backend::of(record).kill(container, libc::SIGKILL, true),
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

/// The process that ends the container's `max_lifetime`, while it lives: its first guard or its supervisor.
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

/// Ends the guards of a container whose processes are dead.
pub(super) fn dismiss(container: &Container) -> Result<()> {
    let record = &container.record;
    let may_have_any = record.max_lifetime().is_some() || !record.confined.secrets().is_empty();
    if may_have_any && record.options.kind != Kind::Supervised {
        dismiss_one(container, RECLAIMER)?;
        dismiss_one(container, STAND_IN)?;
    }
    Ok(())
}

fn dismiss_one(container: &Container, file: &str) -> Result<()> {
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
