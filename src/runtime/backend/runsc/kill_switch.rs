//! Ends an exec whose monitor has died.
//!
//! A guest process is nobody's child on the host, so no parent-death signal can reach it. This
//! small process waits on a channel that only the monitor holds, and acts when that closes.

use std::os::fd::AsFd;

use nix::unistd::Pid;

use super::control::{Control, Delivery, Task};
use base::error::Result;
use base::process::{self, Channel, Given, helpers};

pub struct KillSwitch {
    pid: Pid,
    lifeline: Channel,
}

impl KillSwitch {
    pub fn arm(control: &Control, task: &Task) -> Result<Self> {
        let (watched, lifeline) = Channel::pair()?;
        let kill = || control.signal(task, libc::SIGKILL, Delivery::Process);
        let watch = || match watched.receive() {
            Ok(Some(())) => Ok(()),
            _ => kill(),
        };
        // If it can't keep watch, the workload does not run unwatched.
        let started =
            helpers::KILL_SWITCH.start(Given::only(&[watched.as_fd(), control.as_fd()]), watch);
        let pid = started.inspect_err(|_| drop(kill()))?.release();
        Ok(Self { pid, lifeline })
    }

    /// The workload has ended, and its pid in the guest may become another's.
    pub fn disarm(&self) -> Result<()> {
        // It fails if it has been killed, which comes to the same.
        let _ = self.lifeline.send(&());
        process::wait(self.pid).map(drop)
    }
}
