//! A monitor's loop: streams, signals, and the workload's end.

use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::Guest;
use super::stdio::Pump;
use crate::error::{Context, Result};
use crate::gate::{ENDING_SIGNALS, Gate};

pub(super) struct Watch {
    pumps: Vec<Pump>,
    terminal: Option<OwnedFd>,
    signals: SignalFd,
    own_pid: u32,
}

impl Watch {
    /// From here on, signals wait until they are read.
    pub fn new(pumps: Vec<Pump>, terminal: Option<OwnedFd>) -> Result<Self> {
        let all = SigSet::all();
        let signals = all
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&all, SfdFlags::SFD_CLOEXEC));
        Ok(Self {
            pumps,
            terminal,
            signals: signals.context("catch signals")?,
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
            let mut polled: Vec<_> = watched
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            retry_on_intr(|| poll(&mut polled, None)).context("wait to be started")?;
            if !polled[0].revents().is_empty() {
                return gate.wait().map(|()| None);
            }
            if polled[1].revents().is_empty() {
                return Ok(Some(128 + libc::SIGKILL as u8));
            }
            let signal = self.next_signal()?.ssi_signo as i32;
            if ENDING_SIGNALS.contains(&signal) {
                return Ok(Some(128 + signal as u8));
            }
        }
    }

    /// Returns the workload's status.
    pub fn until_exit(mut self, guest: &mut dyn Guest) -> Result<u8> {
        let mut lost = Ok(());
        loop {
            let others = [
                PollFd::new(&self.signals, PollFlags::IN),
                PollFd::from_borrowed_fd(guest.events(), PollFlags::IN),
            ];
            let mut polled: Vec<_> = self.pumps.iter().map(Pump::awaited).chain(others).collect();
            retry_on_intr(|| poll(&mut polled, None)).context("wait for the workload")?;
            let ready: Vec<bool> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();

            let mut ready = ready.into_iter();
            let mut is_ready = || ready.next() == Some(true);
            self.pumps.retain_mut(|pump| {
                !is_ready() || pump.step().map_err(|error| lost = Err(error)) == Ok(true)
            });
            if is_ready() {
                self.forward(self.next_signal()?, guest);
            }
            if is_ready()
                && let Some(status) = guest.status()?
            {
                for pump in std::mem::take(&mut self.pumps) {
                    lost = lost.and(pump.drain(|awaited| self.wait_unless_told_to_stop(awaited)));
                }
                guest.before_exit();
                // A workload whose output was lost must not seem to have succeeded.
                return if status == 0 {
                    lost.map(|()| status)
                } else {
                    Ok(status)
                };
            }
        }
    }

    /// A reader that never reads must not make the container unstoppable.
    fn wait_unless_told_to_stop(&self, awaited: PollFd) -> Result<bool> {
        let mut polled = [awaited, PollFd::new(&self.signals, PollFlags::IN)];
        loop {
            retry_on_intr(|| poll(&mut polled, None)).context("wait to write the output")?;
            if !polled[0].revents().is_empty() {
                return Ok(true);
            }
            if ENDING_SIGNALS.contains(&(self.next_signal()?.ssi_signo as i32)) {
                return Ok(false);
            }
        }
    }

    fn next_signal(&self) -> Result<siginfo> {
        self.signals
            .read_signal()
            .context("read a signal")?
            .context("a signal was lost")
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
