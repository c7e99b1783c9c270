//! Stays with the processes that a command has left behind, for as long as they live.
//!
//! The host takes what they write as a job's output. If it does not, that is dropped, since they must neither block
//! nor die for writing to where nobody reads any more.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signalfd::siginfo;
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::switchboard::{Job, Line, Word};
use super::{tree, watchdog};
use base::attend::{Attended, Late, attend};
use base::error::{Context, Result, ensure};
use base::poll;
use base::process::{Channel, Ending, Signals, null};
use base::pump::{Flow, Pumps};
use runtime::backend::protocol::{Exit, Reply, Request};

/// For the host to come back. Meanwhile the output waits in its pipes.
const PATIENCE: Duration = Duration::from_secs(10);

/// Who takes the output.
pub enum Heir {
    Awaited(Line),
    Present(Channel, OwnedFd),
}

impl Heir {
    /// Tells the host that there is output to adopt.
    pub fn invite(host: &Channel) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let key = u64::from(std::process::id()) << 32 | u64::from(count);
        let line = Line::dial(&name_of(key))?;
        host.send(&Reply::Left(key)).map(|()| Self::Awaited(line))
    }

    fn arrive(self) -> Option<(Channel, OwnedFd)> {
        let line = match self {
            Self::Present(host, output) => return Some((host, output)),
            Self::Awaited(line) => line,
        };
        let deadline = Instant::now() + PATIENCE;
        while poll::ready([poll::input(line.as_fd())], Some(poll::until(deadline))).ok()?[0] {
            if let Some(((), host, [_, output, _])) = line.accept().ok()? {
                return Some((host, output));
            }
        }
        None
    }
}

fn name_of(key: u64) -> String {
    format!("remains {key}")
}

/// Serves `Request::Adopt`.
pub fn adopt(key: u64, host: &Channel, stdio: &[OwnedFd; 3]) -> Result<()> {
    let line = Line::dial(&name_of(key))?;
    let is_there = matches!(line.hear()?, Some(Word::Enter));
    ensure!(is_there, "nothing waits to be adopted");
    line.hand_over(&(), host, stdio)
}

/// Whether any of them has more to read, now or later.
pub fn are_open(outputs: &[OwnedFd]) -> bool {
    let is_open = |output: &OwnedFd| {
        let is_ready = poll::ready([poll::input(output.as_fd())], Some(Duration::ZERO));
        is_ready.is_ok_and(|it| !it[0]) || has_bytes(output)
    };
    outputs.iter().any(is_open)
}

pub fn has_bytes(output: &OwnedFd) -> bool {
    rustix::io::ioctl_fionread(output).is_ok_and(|count| count > 0)
}

/// Which processes they are.
#[derive(Clone, Copy)]
pub enum Whose {
    /// All beneath this one.
    Own,
    /// Those that hold the output, apart from this shell. It is their parent, so only it learns their status.
    Shells(Pid),
}

impl Whose {
    pub fn obey(self, request: &Request, outputs: &[OwnedFd]) {
        let find = || match self {
            Self::Own => tree::beneath(Pid::this(), |_| false),
            Self::Shells(shell) => tree::holding(outputs, &[shell, Pid::this()]),
        };
        match *request {
            Request::Signal(signal) | Request::SignalGroup(signal) => tree::signal(&find(), signal),
            Request::End => match self {
                Self::Own => tree::end(Pid::this(), |_| false),
                Self::Shells(shell) => tree::end_found(shell, find),
            },
            _ => {}
        }
    }
}

pub fn stay(
    outputs: &[OwnedFd],
    whose: Whose,
    heir: Option<Heir>,
    signals: &Signals,
) -> Result<()> {
    let pass_on = |host: Option<Channel>, to: OwnedFd| {
        let _declared = host.as_ref().map(|_| Job::Leftover.declare());
        let mut pumps = Pumps::default();
        for from in outputs {
            pumps.join(from.as_fd(), to.as_fd(), Flow::Output)?;
        }
        let mut remains = Remains {
            outputs,
            whose,
            oom_kills: host.as_ref().map_or(0, |_| watchdog::oom_kills()),
            host,
            has_looked: false,
            last: None,
            exit: Exit::default(),
        };
        attend(&mut remains, &mut pumps, Some(signals)).map(drop)
    };
    match heir.and_then(Heir::arrive) {
        Some((host, output)) => pass_on(Some(host), output).or_else(|_| pass_on(None, null()?)),
        None => pass_on(None, null()?),
    }
}

struct Remains<'a> {
    outputs: &'a [OwnedFd],
    whose: Whose,
    host: Option<Channel>,
    /// Those before it.
    oom_kills: u64,
    has_looked: bool,
    /// How the latest of them has ended.
    last: Option<Ending>,
    exit: Exit,
}

impl Remains<'_> {
    fn are_gone(&mut self, pumps: &Pumps) -> bool {
        if let Whose::Shells(_) = self.whose {
            return pumps.is_empty();
        }
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((_, status))) => self.last = Some(Ending::of_status(status.as_raw())),
                reaped => return reaped.is_err(),
            }
        }
    }
}

impl Attended for Remains<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        Vec::from_iter(self.host.as_ref().map(AsFd::as_fd))
    }

    fn due(&self) -> Option<Duration> {
        (!self.has_looked).then_some(Duration::ZERO)
    }

    fn advance(&mut self, ready: &[bool], pumps: &mut Pumps) -> Result<Option<Ending>> {
        self.has_looked = true;
        if let Some(host) = self.host.as_ref().filter(|_| ready[0]) {
            let request = host.receive()?.context("the host has left")?;
            self.whose.obey(&request, self.outputs);
        }
        if !self.are_gone(pumps) {
            return Ok(None);
        }
        let ending = self.last.clone().unwrap_or(Ending::exited(0));
        if let Some(host) = &self.host {
            host.send(&Reply::Exited(Exit {
                status: ending.own_status(),
                signal: ending.signal.map(|it| it as u8),
                out_of_memory: self.exit.out_of_memory || watchdog::oom_kills() > self.oom_kills,
                is_unknown: self.last.is_none(),
                ..self.exit
            }))?;
        }
        Ok(Some(ending))
    }

    fn signal(&mut self, signal: &siginfo, _: &mut Pumps) -> Result<bool> {
        watchdog::note(signal, &mut self.exit);
        Ok(false)
    }

    fn awaits_output(&mut self, _: &Pumps, _: &Late) -> Option<Duration> {
        None
    }
}
