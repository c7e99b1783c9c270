//! Stays with a process until it exits: forwards its signals, and relays what it can't be given.

use std::io::IsTerminal;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::siginfo;
use rustix::fs::FileType;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios;

use super::job_control::JobControl;
use super::notify::Notify;
use crate::backend::Io;
use base::attend::{Attended, attend};
use base::error::{Context, Result};
use base::process::{Child, Ending, Running, Signals};
use base::pump::Pumps;
use linux::enforce::terminal;

/// Signals that are about this process itself.
pub const NOT_FORWARDED: [i32; 4] = [libc::SIGCHLD, libc::SIGPIPE, libc::SIGURG, libc::SIGTTOU];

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

    pub fn pipe_streams(&mut self, io: &mut Io) -> Result<()> {
        io.stdio = self.pumps.shield()?;
        Ok(())
    }

    /// For a monitor, which has pipes of its own. But it could report a full disk only by its status, and
    /// would go on reading the caller's terminal while this process is stopped.
    pub fn pipe_files(&mut self, io: &mut Io) -> Result<()> {
        let is_full = |stream: BorrowedFd| {
            rustix::fs::fstat(stream).is_ok_and(|it| it.st_rdev == rustix::fs::makedev(1, 7))
        };
        let needs_pipe = |stream: BorrowedFd, kind: FileType| match stream.as_raw_fd() {
            0 => stream.is_terminal(),
            _ => kind.is_file() || kind.is_block_device() || is_full(stream),
        };
        io.stdio = self.pumps.interpose(needs_pipe)?;
        Ok(())
    }

    /// Connects the process's terminal to the caller's streams.
    pub fn use_terminal(&mut self, master: OwnedFd) -> Result<()> {
        let mut connect = || -> Result<()> {
            // The caller's terminal adds the carriage returns, and a file wants none.
            terminal::add_no_returns(master.as_fd())?;
            self.job_control.take_terminal()?;
            self.pumps.feed(master.try_clone()?)?;
            self.pumps.deliver(master.try_clone()?, stdout())
        };
        connect().context("connect the terminal")?;
        resize(&master);
        self.master = Some(master);
        Ok(())
    }

    /// Reaps the process.
    pub fn wait(
        mut self,
        child: Child,
        process: &Running,
        notify: Option<Notify>,
    ) -> Result<Ending> {
        let mut workload = OnHost {
            child: Some(child),
            process,
            notify,
            master: self.master,
        };
        attend(&mut workload, &mut self.pumps, Some(&self.signals))
    }
}

/// A container's process or its monitor.
struct OnHost<'a> {
    /// Until it is reaped.
    child: Option<Child>,
    process: &'a Running,
    notify: Option<Notify>,
    master: Option<OwnedFd>,
}

impl Attended for OnHost<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        let process = self.child.as_ref().map(|_| self.process.as_fd());
        let events = [process, self.notify.as_ref().map(AsFd::as_fd)];
        Vec::from_iter(events.into_iter().map_while(|it| it))
    }

    fn advance(&mut self, ready: &[bool], _: &mut Pumps) -> Result<Option<Ending>> {
        if let (Some(notify), [_, true]) = (&mut self.notify, ready) {
            notify.hear(nix::unistd::getpid());
        }
        let ended = self.child.take_if(|_| ready[0]);
        ended.map(|it| it.wait().map(Ending::exited)).transpose()
    }

    fn signal(&mut self, info: &siginfo, _: &mut Pumps) -> Result<bool> {
        match (info.ssi_signo as i32, &self.master) {
            (libc::SIGWINCH, Some(master)) => resize(master),
            (signal, _) if NOT_FORWARDED.contains(&signal) => {}
            (signal, _) => return self.process.signal(signal).map(|()| true),
        }
        Ok(false)
    }
}

fn resize(master: &OwnedFd) {
    let streams = [stdin(), stdout(), stderr()];
    let mut sizes = streams.into_iter().flat_map(termios::tcgetwinsize);
    if let Some(size) = sizes.next().filter(|size| size.ws_col > 0) {
        // It fails only if the terminal is gone.
        let _ = termios::tcsetwinsize(master, size);
    }
}
