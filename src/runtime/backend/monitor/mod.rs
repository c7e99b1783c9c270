//! The host process that stands for a workload in a guest.
//!
//! Engines expect a pid. They wait for it, signal it, read its cgroup, and reach the container's
//! network namespace through it. So each container and each exec in a guest gets a monitor, which
//! holds the standard streams, forwards signals, and exits with the workload's status.

mod child;
pub mod hop;
mod stdio;
mod watch;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, SystemTime};

use nix::sched::CloneFlags;
use nix::unistd::Pid;
use rustix::termios::Winsize;
use serde::{Deserialize, Serialize};

pub use stdio::Stdio;

use self::child::Need;
use super::{Exec, Io, Spawned};
use crate::plan::{Plan, ProcessPlan};
use crate::store::{Container, Record, Store};
use base::error::{Context, Error, Result, ensure};
use base::gate::Gate;
use base::process::{Channel, Given, Helper, Job, Life, helpers};
use bundle::{NamespaceKind, Resources};
use linux::enforce::cgroup::Cgroup;
use linux::enforce::procfs::Procfs;

/// A backend's side of one workload. Every method runs in the monitor, whose jail follows `start`.
///
/// The workload must die when the monitor does, even by SIGKILL. That is up to the backend.
pub trait Guest {
    /// Gets as far as it can without running the workload. The monitor is in the container's
    /// cgroup and its network, ipc and uts namespaces, and in a mount namespace of its own. The
    /// create hooks have run. `spare` leads to the monitor of a guest that the container has taken.
    fn create(&mut self, stdio: Stdio, spare: Option<Channel>) -> Result<()>;

    /// What a spare guest's monitor does in the place of all the rest: it enters its jail, gives its guest to the
    /// first that connects, and returns when that one has gone.
    fn offer(&mut self, listener: UnixListener) -> Result<()>;

    /// Returns once the workload has been executed. All signals are blocked. `size` is that of its terminal, which
    /// may have changed since `create`.
    fn start(&mut self, size: Option<Winsize>) -> Result<()>;

    /// Readable when `status` has something to look at, and before `start` if the guest has died.
    fn events(&self) -> BorrowedFd<'_>;

    /// The workload's exit status, once all of its output is in its pipes or its terminal.
    /// It is asked after each wait, and `has_event` says whether `events` is readable.
    fn status(&mut self, has_event: bool) -> Result<Option<u8>>;

    fn signal(&mut self, signal: i32);

    fn resize(&mut self, size: Winsize);

    /// How often to ask for the status in any case.
    fn period(&self) -> Option<Duration>;

    /// The monitor's last act, once all output has been delivered.
    fn before_exit(&mut self);
}

/// What a monitor stands for.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    First(&'a Plan),
    Exec(Exec<'a>),
}

/// Its descriptors are the gate's, then any listener for a link, and then any connection to a spare guest.
#[derive(Serialize, Deserialize)]
pub struct MonitorJob {
    store: Store,
    id: String,
    /// Tells the container from a later one with its id.
    created: SystemTime,
    is_tied: bool,
    has_spare: bool,
    is_in_foreground: bool,
    /// The joined namespaces that the policy judged.
    inodes: Vec<(NamespaceKind, u64)>,
    /// For an exec: the container's record, with that process in the place of the first.
    exec: Option<String>,
}

/// Starts the monitor of a container's first process, in a new cgroup with `resources` and in `namespaces`.
pub fn create(
    container: &Container,
    plan: &Plan,
    resources: &Resources,
    mut namespaces: CloneFlags,
    io: Io,
    gate: Gate,
) -> Result<Spawned> {
    let cgroup = &container.record.cgroup;
    let job = MonitorJob {
        is_tied: container.record.options.kind.is_sandbox(),
        inodes: plan.namespaces.expected_inodes.clone(),
        ..MonitorJob::of(container)?
    };
    // Only an ordinary user's monitor has a user namespace.
    let has_own_users = plan.namespaces.creates(NamespaceKind::User);
    namespaces.set(CloneFlags::CLONE_NEWUSER, has_own_users);
    let place = |pid| {
        container.set_init(pid)?;
        cgroup.apply(pid, resources)
    };
    let prepared = cgroup.prepare(resources)?;
    job.start(container, prepared, Some(namespaces), io, gate, place)
}

/// Starts the monitor of one more process in a container.
pub fn exec(container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
    ensure!(
        exec.cgroups.is_empty(),
        "--cgroup can't place a process that runs in a guest"
    );
    let record = Record {
        confined: exec.confined.clone(),
        ..container.record.clone()
    };
    let job = MonitorJob {
        exec: String::from_utf8(record.encode()?).ok(),
        ..MonitorJob::of(container)?
    };
    let place = |pid| record.cgroup.admit(pid);
    job.start(container, record.cgroup.open()?, None, io, gate, place)
}

/// Gives a spare guest's processes what they would have inherited from the container's monitor.
fn take_over(record: &Record, spare: &Cgroup) -> Result<()> {
    let score = match record
        .spec()
        .process
        .as_ref()
        .and_then(|it| it.oom_score_adj)
    {
        Some(score) => score.to_string(),
        None => std::fs::read_to_string("/proc/self/oom_score_adj")?,
    };
    let procfs = Procfs::open()?;
    record.cgroup.take_over(spare, |pid| {
        procfs.write(&format!("{pid}/oom_score_adj"), &score)
    })
}

impl MonitorJob {
    fn of(container: &Container) -> Result<Self> {
        Ok(Self {
            store: container.store()?,
            id: container.record.id.clone(),
            created: container.record.created,
            is_tied: false,
            has_spare: false,
            is_in_foreground: false,
            inodes: Vec::new(),
            exec: None,
        })
    }

    /// `place` runs while the monitor waits.
    fn start(
        mut self,
        container: &Container,
        cgroup: Option<OwnedFd>,
        namespaces: Option<CloneFlags>,
        io: Io,
        gate: Gate,
        place: impl FnOnce(Pid) -> Result<()>,
    ) -> Result<Spawned> {
        (self.has_spare, self.is_in_foreground) = (io.spare.is_some(), io.is_in_foreground);
        let given = Given {
            streams: Io::streams(&io.stdio),
            cgroup: cgroup.as_ref().map(AsFd::as_fd),
            namespaces,
            kept: None,
        };
        let link = io.link.as_ref().map(AsFd::as_fd);
        let spare = io.spare.as_ref().map(|it| it.connection.as_fd());
        let descriptors = [&gate.descriptors(), link.as_slice(), spare.as_slice()].concat();
        let starting = self.spawn(&self.id, given, &descriptors)?;
        drop(gate);
        place(starting.child.pid())?;
        starting.answer(None)?;
        let serve = |need, _, pid| match (need, &io.spare) {
            (Need::Hooks, _) => container.hooks().run_when_mounted(pid).map(|()| None),
            (Need::Spare, None) => Ok(None),
            (Need::Spare, Some(spare)) => take_over(&container.record, &spare.cgroup)
                .context("move the spare guest to the container's cgroup")
                .map_err(Error::unenforceable)
                .map(|()| None),
        };
        starting.finish(serve).map(Spawned::new)
    }

    /// Returns the monitor's status, or why it could not begin.
    fn stand_in(self, mut descriptors: Vec<OwnedFd>, maker: &Channel) -> Result<Option<u8>> {
        let spare = descriptors
            .pop_if(|_| self.has_spare)
            .map(|it| UnixStream::from(it).into());
        let link = descriptors.split_off(2).pop().map(Into::into);
        let ties = child::Ties {
            link,
            spare,
            is_in_foreground: self.is_in_foreground,
        };
        let gate = <[OwnedFd; 2]>::try_from(descriptors).ok();
        let gate = gate.context("it got no gate")?;
        let container = &self.store.get(&self.id)?;
        let is_same = container.record.created == self.created;
        is_same.then_some(()).or_not_running("it was deleted")?;
        let Some(record) = self.exec else {
            let mut plan = Plan::new(&container.record.confined)?;
            plan.namespaces.expected_inodes = self.inodes;
            return child::main(container, Role::First(&plan), ties, gate.into(), maker);
        };
        let confined = &Record::parse(record.as_bytes())?.confined;
        let plan = &ProcessPlan::new(confined)?;
        let role = Role::Exec(Exec {
            confined,
            plan,
            cgroups: &[],
        });
        child::main(container, role, ties, gate.into(), maker)
    }
}

impl Job for MonitorJob {
    const NAME: &str = "monitor";

    fn helper(&self) -> Helper {
        let life = if self.is_tied { Life::Tied } else { Life::Own };
        Helper {
            life,
            ..helpers::MONITOR
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        self.stand_in(descriptors, &maker)
            .unwrap_or_else(|error| maker.conclude(Err(error)))
    }
}
