//! How a monitor waits: for `start`, and then for the workload's end.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::siginfo;
use rustix::termios::Winsize;

use super::Guest;
use base::attend::{Attended, attend};
use base::error::Result;
use base::gate::Gate;
use base::poll;
use base::process::{Ending, KILLED, Signals, status_after};
use base::pump::Pumps;

pub(super) struct Watch {
    pumps: Pumps,
    terminal: Option<OwnedFd>,
    signals: Signals,
    own_pid: u32,
}

impl Watch {
    /// From here on, signals wait until they are read.
    pub fn new(pumps: Pumps, terminal: Option<OwnedFd>) -> Result<Self> {
        Ok(Self {
            pumps,
            terminal,
            signals: Signals::catch(SigSet::all())?,
            own_pid: std::process::id(),
        })
    }

    pub fn terminal_size(&self) -> Option<Winsize> {
        rustix::termios::tcgetwinsize(self.terminal.as_ref()?).ok()
    }

    /// Waits for `start`. Returns the status to exit with if a signal or the guest's death came
    /// first.
    pub fn until_open(&self, gate: &Gate, guest: &dyn Guest) -> Result<Option<u8>> {
        loop {
            let [start, _] = gate.descriptors();
            let watched = [start, self.signals.as_fd(), guest.events()];
            let ready = poll::ready(watched.map(poll::input), None)?;
            if ready[0] {
                return gate.wait().map(|()| None);
            }
            if !ready[1] {
                return Ok(Some(KILLED));
            }
            let signal = self.signals.next()?.ssi_signo as i32;
            if let Some(status) = status_after(signal) {
                return Ok(Some(status));
            }
        }
    }

    /// Returns the workload's status.
    pub fn until_exit(mut self, guest: &mut dyn Guest) -> Result<u8> {
        let mut workload = InGuest {
            guest,
            terminal: self.terminal,
            own_pid: self.own_pid,
            is_running: true,
        };
        let ending = attend(&mut workload, &mut self.pumps, Some(&self.signals))?;
        workload.guest.before_exit();
        Ok(ending.engine_status())
    }
}

struct InGuest<'a> {
    guest: &'a mut dyn Guest,
    terminal: Option<OwnedFd>,
    own_pid: u32,
    is_running: bool,
}

impl Attended for InGuest<'_> {
    fn events(&self) -> Vec<BorrowedFd<'_>> {
        Vec::from_iter(self.is_running.then(|| self.guest.events()))
    }

    fn due(&self) -> Option<Duration> {
        self.guest.period().filter(|_| self.is_running)
    }

    fn advance(&mut self, ready: &[bool], _: &mut Pumps) -> Result<Option<Ending>> {
        let status = ready
            .first()
            .map_or(Ok(None), |&it| self.guest.status(it))?;
        self.is_running &= status.is_none();
        Ok(status.map(Ending::exited))
    }

    fn signal(&mut self, info: &siginfo, _: &mut Pumps) -> Result<bool> {
        let signal = info.ssi_signo as i32;
        match (info.ssi_code, &self.terminal) {
            (libc::SI_KERNEL, Some(terminal)) if signal == libc::SIGWINCH => {
                // Only a terminal that has been hung up has no size.
                if let Ok(size) = rustix::termios::tcgetwinsize(terminal) {
                    self.guest.resize(size);
                }
            }
            // The terminal is raw, so this is its hang-up.
            (libc::SI_KERNEL, Some(_)) => self.guest.signal(signal),
            // The kernel's news of the monitor's own children and pipes is not for the workload.
            (..=0, _) if info.ssi_pid != self.own_pid => self.guest.signal(signal),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
