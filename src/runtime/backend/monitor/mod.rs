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

use nix::unistd::Pid;
use rustix::termios::Winsize;

pub use stdio::Stdio;

use super::{Exec, Io, Spawned};
use crate::plan::{Plan, ProcessPlan};
use crate::store::Container;
use base::error::{Result, bail};
use base::gate::Gate;
use base::process::{Given, Helper, Life};
use bundle::{NamespaceKind, Resources};
use linux::enforce::namespaces::{self, Handle};

/// A backend's side of one workload. Every method runs in the monitor, which first closes all the
/// descriptors that it inherited but the container's folder. So a `Guest` opens none before
/// `create`.
///
/// The workload must die when the monitor does, even by SIGKILL. That is up to the backend.
pub trait Guest {
    /// Gets as far as it can without running the workload. The monitor is in the container's
    /// cgroup and its network, ipc and uts namespaces, and in a mount namespace of its own. The
    /// create hooks have run.
    fn create(&mut self, stdio: Stdio) -> Result<()>;

    /// Returns once the workload has been executed. All signals are blocked.
    fn start(&mut self) -> Result<()>;

    /// The monitor's declaration. Its jail follows `start`.
    fn monitor(&self) -> Helper;

    /// Readable when `status` has something to look at.
    fn events(&self) -> BorrowedFd<'_>;

    /// The workload's exit status, once all of its output is in its pipes or its terminal.
    fn status(&mut self) -> Result<Option<u8>>;

    /// A signal from the terminal, such as the one for ^C, is for the foreground process group.
    fn signal(&mut self, signal: i32, from_terminal: bool);

    fn resize(&mut self, size: Winsize);

    /// Between `create` and `start`: readable if the guest has died.
    fn lifeline(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called between other work. Returns how soon to call it again, if at all.
    fn look_in(&mut self) -> Option<std::time::Duration> {
        None
    }

    /// The monitor's last act, once all output has been delivered.
    fn before_exit(&mut self) {}
}

/// What a monitor is to stand for.
#[derive(Clone, Copy)]
struct Job<'a> {
    container: &'a Container,
    process: &'a ProcessPlan,

    role: Role<'a>,
}

#[derive(Clone, Copy)]
enum Role<'a> {
    First(&'a Plan),
    /// With the namespaces of the container's own monitor.
    Exec(&'a [Handle]),
}

/// Starts the monitor of a container's first process, in a new cgroup with `resources`.
pub fn create(
    container: &Container,
    plan: &Plan,
    resources: &Resources,
    io: Io,
    gate: Gate,
    guest: &mut dyn Guest,
) -> Result<Spawned> {
    let cgroup = &container.record.cgroup;
    let job = Job {
        container,
        process: &plan.process,
        role: Role::First(plan),
    };

    job.spawn(cgroup.prepare(resources)?, io, gate, guest, |pid| {
        container.set_init(pid)?;
        cgroup.apply(pid, resources)
    })
}

/// Starts the monitor of one more process in a container.
pub fn exec(
    container: &Container,
    exec: &Exec,
    io: Io,
    gate: Gate,
    guest: &mut dyn Guest,
) -> Result<Spawned> {
    // Only an ordinary user's monitor has a user namespace.
    let kinds = [&[NamespaceKind::User][..], &child::SHOWN].concat();
    let joined = namespaces::open_of(&container.expect_running()?, &kinds)?;
    if !exec.cgroups.is_empty() {
        bail!("--cgroup can't place a process that runs in a guest");
    }
    let cgroup = &container.record.cgroup;
    let job = Job {
        container,
        process: exec.plan,
        role: Role::Exec(&joined),
    };

    job.spawn(cgroup.open()?, io, gate, guest, |pid| cgroup.admit(pid))
}

impl Job<'_> {
    /// `place` runs while the monitor waits.
    fn spawn(
        self,
        cgroup: Option<OwnedFd>,
        io: Io,
        gate: Gate,
        guest: &mut dyn Guest,
        place: impl FnOnce(Pid) -> Result<()>,
    ) -> Result<Spawned> {
        let [start, report] = gate.descriptors();
        let mut kept = vec![start, report, self.container.folder.as_fd()];
        let mut monitor = guest.monitor();
        match self.role {
            Role::Exec(joined) => kept.extend(joined.iter().map(AsFd::as_fd)),
            Role::First(_) if self.container.record.options.dies_with_caller => {
                monitor.life = Life::Tied
            }
            Role::First(_) => {}
        }
        let given = Given {
            streams: Io::streams(&io.stdio),
            cgroup: cgroup.as_ref().map(AsFd::as_fd),
            ..Given::only(&kept)
        };
        let starting = monitor.fork(given, |channel| child::main(self, channel, gate, guest))?;
        place(starting.child.pid())?;
        starting.answer(None)?;
        let run_hooks = |(), _, pid| self.container.hooks().run_when_mounted(pid).map(|()| None);
        let (child, terminal) = starting.finish(run_hooks)?;
        Ok(Spawned {
            child,
            terminal,
            namespaces: Vec::new(),
            has_local_rule: false,
        })
    }
}
