//! Stays with a process until it exits: forwards its signals, and relays what it can't be given.

use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

use crate::backend::Io;
use crate::error::{Context, Result};
use crate::process::{Child, KILLED, Running, Signals};
use crate::pump::Pumps;

/// Signals that are about this process itself.
const NOT_FORWARDED: [i32; 4] = [libc::SIGCHLD, libc::SIGPIPE, libc::SIGURG, libc::SIGTTOU];

/// How a process that was waited for ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Exited(u8),
    TimedOut,
    /// Killed at the end of its `max_lifetime`.
    Reclaimed(Duration),
}

impl Outcome {
    /// The status to exit with. That for a timeout is the one that timeout(1) uses.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::TimedOut => 124,
            Self::Reclaimed(_) => KILLED,
        }
    }
}

pub struct Foreground {
    signals: Signals,
    pumps: Pumps,
    master: Option<OwnedFd>,
    /// The caller's terminal settings, to be put back.
    saved: Option<Termios>,
}

impl Foreground {
    /// From now on no signal ends this process, so that it always cleans up.
    pub fn new() -> Result<Self> {
        Ok(Self {
            signals: Signals::catch(SigSet::all())?,
            pumps: Pumps::default(),
            master: None,
            saved: None,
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

    /// Connects the process's terminal to the caller's streams.
    pub fn use_terminal(&mut self, master: OwnedFd) -> Result<()> {
        let mut connect = || -> Result<()> {
            // The caller's terminal adds the carriage returns, and a file wants none.
            let mut inner = termios::tcgetattr(&master)?;
            inner.output_modes.remove(OutputModes::ONLCR);
            termios::tcsetattr(&master, OptionalActions::Now, &inner)?;
            if let Ok(saved) = termios::tcgetattr(stdin()) {
                let mut raw = saved.clone();
                raw.make_raw();
                raw.output_modes = saved.output_modes;
                termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
                self.saved = Some(saved);
            }
            self.pumps.feed(master.try_clone()?)?;
            self.pumps.deliver(master.try_clone()?, stdout())
        };
        connect().context("connect the terminal")?;
        self.master = Some(master);
        self.resize();
        Ok(())
    }

    /// Reaps the process. At the timeout it is killed first.
    pub fn wait(
        mut self,
        child: Child,
        process: &Running,
        timeout: Option<Duration>,
    ) -> Result<Outcome> {
        let started = Instant::now();
        let outcome = loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            if left.is_some_and(|left| left.is_zero()) {
                drop(child);
                break Outcome::TimedOut;
            }
            match self
                .pumps
                .turn(&[process.as_fd(), self.signals.as_fd()], left)?[..]
            {
                [true, _] => break Outcome::Exited(child.wait()?),
                [_, true] => match self.signals.next()?.ssi_signo as i32 {
                    libc::SIGWINCH if self.master.is_some() => self.resize(),
                    signal if NOT_FORWARDED.contains(&signal) => {}
                    signal => process.signal(signal)?,
                },
                _ => {}
            }
        };
        let delivered = std::mem::take(&mut self.pumps).finish(Some(&self.signals));
        Ok(match (delivered.map_err(crate::log::error), outcome) {
            // A workload whose output was lost must not seem to have succeeded.
            (Err(()), Outcome::Exited(0)) => Outcome::Exited(u8::MAX),
            _ => outcome,
        })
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

impl Drop for Foreground {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, saved);
        }
    }
}
