//! Stays with a process until it exits: forwards its signals, and relays what it can't be given.

use std::io::IsTerminal;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::FileType;
use rustix::io::retry_on_intr;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

use super::Outcome;
use super::relay::Relay;
use crate::backend::Io;
use crate::error::{Context, Result};
use crate::host::{self, Running};

/// Signals that are about this process itself.
const NOT_FORWARDED: [i32; 4] = [libc::SIGCHLD, libc::SIGPIPE, libc::SIGURG, libc::SIGTTOU];

pub struct Foreground {
    signals: SignalFd,
    input: Option<Relay>,
    outputs: Vec<Relay>,
    master: Option<OwnedFd>,
    /// The caller's terminal settings, to be put back.
    saved: Option<Termios>,
}

impl Foreground {
    /// From now on no signal ends this process, so that it always cleans up.
    pub fn new() -> Result<Self> {
        let all = SigSet::all();
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = all
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&all, flags))
            .context("catch signals")?;
        Ok(Self {
            signals,
            input: None,
            outputs: Vec::new(),
            master: None,
            saved: None,
        })
    }

    /// Puts a pipe in place of each stream but a device such as `/dev/null`. Through `/dev/stdin`
    /// the process could otherwise write to its caller's pipe, which may be a shell's script, and
    /// through `/dev/stdout` truncate its caller's file.
    pub fn pipe_streams(&mut self, io: &mut Io) -> Result<()> {
        let identity = |stream: BorrowedFd| {
            let stat = rustix::fs::fstat(stream).ok()?;
            let kind = FileType::from_raw_mode(stat.st_mode);
            (!kind.is_char_device() || stream.is_terminal()).then_some((stat.st_dev, stat.st_ino))
        };
        let pipe = || pipe_with(PipeFlags::CLOEXEC).context("make a pipe");
        if identity(stdin()).is_some() {
            let (theirs, ours) = pipe()?;
            self.input = Some(Relay::feeding(ours)?);
            io.stdio[0] = Some(theirs);
        }
        let (out, err) = (identity(stdout()), identity(stderr()));
        for (number, stream, identity) in [(1, stdout(), out), (2, stderr(), err)] {
            if number == 2 && identity.is_some() && out == err {
                // One pipe for one file keeps the two streams in order.
                io.stdio[2] = io.stdio[1].as_ref().map(OwnedFd::try_clone).transpose()?;
            } else if identity.is_some() {
                let (ours, theirs) = pipe()?;
                self.outputs.push(Relay::draining(ours, stream)?);
                io.stdio[number] = Some(theirs);
            }
        }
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
            self.input = Some(Relay::feeding(master.try_clone()?)?);
            self.outputs
                .push(Relay::draining(master.try_clone()?, stdout())?);
            Ok(())
        };
        connect().context("connect the terminal")?;
        self.master = Some(master);
        self.resize();
        Ok(())
    }

    /// Reaps the process. At the timeout it is killed first.
    pub fn wait(mut self, process: &Running, timeout: Option<Duration>) -> Result<Outcome> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let timed_out = loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                break true;
            }
            if self.step(process, left)? {
                break false;
            }
        };
        if timed_out {
            process.signal(libc::SIGKILL)?;
        }
        // A paused process dies only when its container is deleted.
        let is_dead = !timed_out || process.exits_within(Duration::from_secs(1))?;
        let status = is_dead.then(|| host::wait(process.pid)).transpose()?;
        self.outputs.iter_mut().for_each(Relay::finish);
        Ok(status
            .filter(|_| !timed_out)
            .map_or(Outcome::TimedOut, Outcome::Exited))
    }

    /// Waits for one round of events, and returns whether the process has exited.
    fn step(&mut self, process: &Running, time: Option<Duration>) -> Result<bool> {
        let mut watched = vec![
            PollFd::new(process, PollFlags::IN),
            PollFd::new(&self.signals, PollFlags::IN),
        ];
        watched.extend(self.input.iter().chain(&self.outputs).map(Relay::interest));
        let time = time.and_then(|time| Timespec::try_from(time).ok());
        retry_on_intr(|| rustix::event::poll(&mut watched, time.as_ref()))
            .context("wait for the container")?;
        let ready: Vec<bool> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[0] {
            return Ok(true);
        }
        while ready[1]
            && let Some(signal) = self.signals.read_signal().context("read a signal")?
        {
            match signal.ssi_signo as i32 {
                libc::SIGWINCH if self.master.is_some() => self.resize(),
                signal if NOT_FORWARDED.contains(&signal) => {}
                signal => process.signal(signal)?,
            }
        }
        let mut ready = ready[2..].iter();
        let mut stays_open = |relay: &mut Relay| ready.next() != Some(&true) || relay.pump();
        self.input.take_if(|relay| !stays_open(relay));
        self.outputs.retain_mut(stays_open);
        Ok(false)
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
