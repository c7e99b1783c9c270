//! A running process in the guest, as its monitor sees it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::termios::Winsize;

use super::control::{Control, Delivery, Task};
use super::kill_switch::KillSwitch;
use super::stall::{self, Stall};
use crate::backend::monitor::{Guest, Stdio};
use crate::store::Container;
use base::error::{Context, Result};
use base::poll;
use base::process::{KILLED, Running};
use linux::enforce::cgroup::OomCounter;

/// The host's OOM killer usually chooses the process that holds a guest process's memory. gVisor
/// then ends that guest process with this status.
pub const STUB_LOST: u8 = 1;

/// How long a guest gets to write back its files once its first process has ended.
const SHUTDOWN: Duration = Duration::from_secs(10);

/// How a process is started: as a container's first process, or as an exec.
pub trait Origin {
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns once the workload has been executed.
    fn launch(&mut self, stdio: Stdio) -> Result<Watched>;
}

/// What ends a workload if this process dies.
pub enum Tie {
    /// The first process of the container that owns the guest, with runsc's processes. They end with the
    /// monitor's pid namespace, as a member's file server does.
    Owner(Vec<Running>),
    Member,
    Exec(KillSwitch),
}

/// A process that dies with this one.
pub struct Watched {
    task: Task,
    /// Readable once the process has ended.
    exit: Control,
    calls: Control,
    tie: Tie,
    /// The OOM kills in the guest's cgroup, and how many there were before this process.
    oom: Option<(OomCounter, u64)>,
    /// Only the monitor of the guest's owner has it.
    stall: Option<Stall>,
}

impl Watched {
    pub fn new(container: &Container, task: Task, tie: Tie) -> Result<Self> {
        // Only gVisor answers this, so a program that merely has its name gets no further.
        let calls = super::connect(container)?;
        calls.threads(&task.container)?;
        let exit = super::connect(container)?;
        exit.await_exit(&task)?;
        let counter = super::with_owner(container, |owner| owner.record.cgroup.oom_counter())?;
        let before = counter.as_ref().map(OomCounter::kills);
        Ok(Self {
            oom: counter.zip(before),
            stall: matches!(tie, Tie::Owner(_))
                .then(|| Stall::watch(&container.record.cgroup))
                .flatten(),
            task,
            exit,
            calls,
            tie,
        })
    }

    pub fn ended(&self) -> BorrowedFd<'_> {
        self.exit.as_fd()
    }

    fn finish(&self) -> Result<u8> {
        let was_oom = || matches!(&self.oom, Some((counter, before)) if counter.kills() > *before);
        let status = match self.exit.exit_status() {
            Ok(STUB_LOST) if was_oom() => KILLED,
            // With no status, the guest itself has died, perhaps by the host's OOM killer.
            status => status.unwrap_or(KILLED),
        };
        if let Tie::Member = self.tie {
            // In a shared pid namespace the others outlive the first. The guest may be gone.
            let Self { calls, task, .. } = self;
            let _ = calls.signal(task, libc::SIGKILL, Delivery::Container);
        }
        self.exit.close();
        self.calls.close();
        match &self.tie {
            Tie::Owner(processes) => {
                let deadline = Instant::now() + SHUTDOWN;
                for process in processes {
                    process.exits_within(poll::until(deadline))?;
                }
            }
            Tie::Member => {}
            Tie::Exec(kill_switch) => kill_switch.disarm()?,
        }
        Ok(status)
    }
}

pub struct Workload<O> {
    origin: O,
    stdio: Option<Stdio>,
    watched: Option<Watched>,
}

impl<O> Workload<O> {
    pub fn new(origin: O) -> Self {
        Self {
            origin,
            stdio: None,
            watched: None,
        }
    }

    fn watched(&self) -> &Watched {
        let watched = self.watched.as_ref();
        watched.expect("the monitor starts a workload before it watches it")
    }
}

impl<O: Origin> Guest for Workload<O> {
    fn create(&mut self, stdio: Stdio) -> Result<()> {
        self.stdio = Some(stdio);
        self.origin.prepare()
    }

    fn start(&mut self) -> Result<()> {
        let stdio = self.stdio.take();
        let stdio = stdio.context("the workload was started twice")?;
        self.watched = Some(self.origin.launch(stdio)?);
        Ok(())
    }

    fn events(&self) -> BorrowedFd<'_> {
        self.watched().ended()
    }

    /// A guest that has stalled ends with the monitor.
    fn status(&mut self, has_event: bool) -> Result<Option<u8>> {
        if has_event {
            return self.watched().finish().map(Some);
        }
        let stall = self.watched.as_mut().and_then(|it| it.stall.as_mut());
        Ok(stall.is_some_and(Stall::has_come).then_some(KILLED))
    }

    fn period(&self) -> Option<Duration> {
        self.watched().stall.as_ref().map(|_| stall::PERIOD)
    }

    fn signal(&mut self, signal: i32, from_terminal: bool) {
        let Watched { task, calls, .. } = self.watched();
        let to = match from_terminal {
            true => Delivery::ForegroundGroup,
            false => Delivery::Process,
        };
        // It fails when the process has just ended, and then its status is about to arrive.
        let _ = calls.signal(task, signal, to);
    }

    /// The guest reads the size from the same terminal.
    fn resize(&mut self, _: Winsize) {
        self.signal(libc::SIGWINCH, true);
    }
}
