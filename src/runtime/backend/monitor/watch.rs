//! A monitor's loop: streams, signals, and the workload's end.

use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::siginfo;

use super::Guest;
use base::poll;
use base::process::{KILLED, Signals, status_after};
use base::pump::{LAST_CALL, Pumps};

use base::error::Result;
use base::gate::Gate;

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

    /// Waits for `start`. Returns the status to exit with if a signal or the guest's death came
    /// first.
    pub fn until_open(&self, gate: &Gate, guest: &dyn Guest) -> Result<Option<u8>> {
        loop {
            let [start, _] = gate.descriptors();
            let watched = [start, self.signals.as_fd()]
                .into_iter()
                .chain(guest.lifeline());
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
        let mut if_obeyed = None;
        loop {
            let time = guest.look_in();
            let ready = self
                .pumps
                .turn(&[self.signals.as_fd(), guest.events()], time)?;
            if ready[0] {
                let signal = self.signals.next()?;
                if_obeyed = status_after(signal.ssi_signo as i32).or(if_obeyed);
                self.forward(signal, guest);
            }
            if ready[1]
                && let Some(status) = guest.status()?
            {
                self.pumps.patience = (if_obeyed == Some(status)).then_some(LAST_CALL);
                self.pumps.await_late_output(Some(&self.signals))?;
                let delivered = self.pumps.finish(Some(&self.signals));
                guest.before_exit();
                // A workload whose output was lost must not seem to have succeeded.
                return if status == 0 {
                    delivered.map(|()| 0)
                } else {
                    Ok(status)
                };
            }
        }
    }

    fn forward(&self, info: siginfo, guest: &mut dyn Guest) {
        let signal = info.ssi_signo as i32;
        match (info.ssi_code, &self.terminal) {
            (libc::SI_KERNEL, Some(terminal)) if signal == libc::SIGWINCH => {
                // Only a terminal that has been hung up has no size.
                if let Ok(size) = rustix::termios::tcgetwinsize(terminal) {
                    guest.resize(size);
                }
            }
            // A hang-up is for the session's leader, and the rest for its foreground.
            (libc::SI_KERNEL, Some(_)) => guest.signal(signal, signal != libc::SIGHUP),
            // The kernel's news of the monitor's own children and pipes is not for the workload.
            (..=0, _) if info.ssi_pid != self.own_pid => guest.signal(signal, false),
            _ => {}
        }
    }
}
