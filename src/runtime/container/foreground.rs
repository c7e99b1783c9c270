//! Stays with a process until it exits: forwards its signals, and relays what it can't be given.

use std::io::IsTerminal;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes};

use super::job_control::{JobControl, SUSPEND_CUE};
use super::notify::Notify;
use super::outcome::Outcome;
use crate::backend::Io;
use base::error::{Context, Result};
use base::log;
use base::process::{Child, KILLED, Running, Signals, status_after};
use base::pump::{Flow, LAST_CALL, Pumps};

/// Signals that are about this process itself.
pub const NOT_FORWARDED: [i32; 4] = [libc::SIGCHLD, libc::SIGPIPE, libc::SIGURG, libc::SIGTTOU];

/// How a sandbox is waited for, beyond what runc does.
#[derive(Clone, Copy, Default)]
pub struct Job {
    pub timeout: Option<Duration>,
    /// How long before SIGKILL it gets SIGTERM, at the timeout.
    pub grace: Duration,
    /// Whether ^Z stops it, and this process with it.
    pub suspends: bool,
}

pub struct Foreground {
    signals: Signals,
    pumps: Pumps,
    master: Option<OwnedFd>,
    job_control: JobControl,
}

impl Foreground {
    /// From now on no signal ends this process, so that it always cleans up.
    pub fn new() -> Result<Self> {
        Ok(Self {
            signals: Signals::catch(SigSet::all())?,
            pumps: Pumps::default(),
            master: None,
            job_control: JobControl::default(),
        })
    }

    /// Puts a pipe in place of each stream but a device such as `/dev/null`. Through `/dev/stdin`
    /// the process could otherwise write to its caller's pipe, which may be a shell's script, and
    /// through `/dev/stdout` truncate its caller's file.
    pub fn pipe_streams(&mut self, io: &mut Io) -> Result<()> {
        io.stdio = self
            .pumps
            .interpose(|stream, kind| !kind.is_char_device() || stream.is_terminal())?;
        Ok(())
    }

    /// For a monitor, which has pipes of its own. But it could report a full disk only by its status, and
    /// would go on reading the caller's terminal while this process is stopped.
    pub fn pipe_files(&mut self, io: &mut Io) -> Result<()> {
        let is_full = |stream: BorrowedFd| {
            rustix::fs::fstat(stream).is_ok_and(|it| it.st_rdev == rustix::fs::makedev(1, 7))
        };
        io.stdio = self
            .pumps
            .interpose(|stream, kind| match stream.as_raw_fd() {
                0 => stream.is_terminal(),
                _ => kind.is_file() || kind.is_block_device() || is_full(stream),
            })?;
        Ok(())
    }

    /// Connects the process's terminal to the caller's streams.
    pub fn use_terminal(&mut self, master: OwnedFd) -> Result<()> {
        let mut connect = || -> Result<()> {
            // The caller's terminal adds the carriage returns, and a file wants none.
            let mut inner = termios::tcgetattr(&master)?;
            inner.output_modes.remove(OutputModes::ONLCR);
            termios::tcsetattr(&master, OptionalActions::Now, &inner)?;
            self.job_control.take_terminal()?;
            self.pumps.feed(master.try_clone()?)?;
            self.pumps.deliver(master.try_clone()?, stdout())
        };
        connect().context("connect the terminal")?;
        self.master = Some(master);
        self.resize();
        Ok(())
    }

    /// Reaps the process. `signal_all` reaches every process of its container.
    pub fn wait(
        mut self,
        child: Child,
        process: &Running,
        job: Job,
        mut notify: Option<Notify>,
        signal_all: &dyn Fn(i32) -> Result<()>,
    ) -> Result<Outcome> {
        let until = |time: Instant| time.saturating_duration_since(Instant::now());
        let mut deadline = job.timeout.map(|timeout| Instant::now() + timeout);
        let key = self.job_control.suspend_key();
        let (mut is_late, mut if_obeyed, mut was_typed) = (false, None, false);
        let status = loop {
            let left = deadline.map(until);
            let mut is_cued = false;
            let mut watch = |flow, bytes: &[u8]| match flow {
                Flow::Input => was_typed = key.is_some_and(|key| bytes.contains(&key)),
                _ => is_cued |= was_typed && bytes.contains(&SUSPEND_CUE),
            };
            let watched = Vec::from_iter(
                [process.as_fd(), self.signals.as_fd()]
                    .into_iter()
                    .chain(notify.as_ref().map(AsFd::as_fd)),
            );
            let ready = self.pumps.turn_watching(&watched, left, &mut watch)?;
            if let Some(notify) = notify.as_mut().filter(|_| ready[2]) {
                notify.hear(nix::unistd::getpid());
            }
            if ready[0] {
                break child.wait()?;
            }
            if left == Some(Duration::ZERO) {
                if std::mem::replace(&mut is_late, true) || job.grace.is_zero() {
                    drop(child);
                    break KILLED;
                }
                process.signal(libc::SIGTERM)?;
                deadline = Some(Instant::now() + job.grace);
            }
            match ready[1]
                .then(|| self.signals.next())
                .transpose()?
                .map(|it| it.ssi_signo as i32)
            {
                Some(libc::SIGWINCH) if self.master.is_some() => self.resize(),
                Some(libc::SIGTSTP) if job.suspends => is_cued = true,
                Some(signal) if !NOT_FORWARDED.contains(&signal) => {
                    if_obeyed = status_after(signal).or(if_obeyed);
                    process.signal(signal)?;
                }
                _ => {}
            }
            if is_cued && job.suspends {
                was_typed = false;
                self.suspend(signal_all, deadline)
                    .context("suspend the sandbox")
                    .unwrap_or_else(log::warn);
            }
        };
        let has_obeyed = if_obeyed == Some(status);
        let left = if has_obeyed || is_late {
            Some(Duration::ZERO)
        } else {
            deadline.map(until)
        };
        self.pumps.patience = left.map(|left| left.max(LAST_CALL));
        self.pumps.await_late_output(Some(&self.signals))?;
        let is_lost = std::mem::take(&mut self.pumps)
            .finish(Some(&self.signals))
            .map_err(log::error)
            .is_err();
        Ok(if is_late {
            Outcome::TimedOut(status)
        } else if is_lost && !has_obeyed {
            Outcome::OutputLost(status)
        } else {
            Outcome::Exited(status)
        })
    }

    /// A workload can undo SIGSTOP, but a frozen one would not die with this process.
    fn suspend(
        &mut self,
        signal_all: &dyn Fn(i32) -> Result<()>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        self.pumps.turn(&[], Some(Duration::ZERO))?;
        let stopped = signal_all(libc::SIGSTOP).and_then(|()| self.job_control.stop(deadline));
        self.resize();
        signal_all(libc::SIGCONT).and(stopped)
    }

    fn resize(&self) {
        let size = [stdin(), stdout(), stderr()]
            .into_iter()
            .find_map(|stream| termios::tcgetwinsize(stream).ok());
        if let (Some(master), Some(size)) = (&self.master, size.filter(|size| size.ws_col > 0)) {
            // It fails only if the terminal is gone.
            let _ = termios::tcsetwinsize(master, size);
        }
    }
}
