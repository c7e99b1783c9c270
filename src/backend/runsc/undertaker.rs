//! Ends a workload whose monitor has died.
//!
//! A guest process is nobody's child on the host, so no parent-death signal can reach it. This
//! small process waits on a pipe that only the monitor holds, and acts when that closes.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use nix::sched::CloneFlags;
use nix::unistd::Pid;
use rustix::pipe::PipeFlags;

use super::control::{Control, Delivery, Task};
use crate::backend::monitor::{jail, release_callers};
use crate::error::{Context, Result};
use crate::host::{self, Running};
use crate::sys;

/// What has to be killed for a workload to be gone.
pub enum Remains {
    Sandbox(Running),
    /// All the processes of a container in another's sandbox, or one exec.
    Guest(Control, Task, Delivery),
}

impl Remains {
    pub fn kill(&self) -> Result<()> {
        match self {
            Self::Sandbox(sandbox) => sandbox.signal(libc::SIGKILL),
            Self::Guest(control, task, to) => control.signal(task, libc::SIGKILL, *to),
        }
    }
}

pub struct Undertaker {
    pid: Pid,
    lifeline: File,
}

impl Undertaker {
    pub fn hire(remains: &Remains) -> Result<Self> {
        let (watched, lifeline) =
            rustix::pipe::pipe_with(PipeFlags::CLOEXEC).context("make a pipe")?;
        let handle = match remains {
            Remains::Sandbox(sandbox) => sandbox.as_fd(),
            Remains::Guest(control, ..) => control.as_fd(),
        };
        let wait = move || -> Result<bool> {
            sys::fd::keep_only(3, &[watched.as_fd(), handle])?;
            release_callers()?;
            jail::enter(&[libc::SYS_pidfd_send_signal, libc::SYS_sendmsg])?;
            Ok(File::from(watched).read_exact(&mut [0]).is_ok())
        };
        // If it can't keep watch, the workload does not run unwatched.
        let life = || (wait() != Ok(true) && remains.kill().is_err()).into();
        let pid = sys::process::clone(CloneFlags::empty(), None, life)
            .context("start the monitor's undertaker")?;
        Ok(Self {
            pid,
            lifeline: lifeline.into(),
        })
    }

    /// The workload has ended, and its pid in the guest may become another's.
    pub fn dismiss(&self) -> Result<()> {
        // It fails if the undertaker has been killed, which comes to the same.
        let _ = (&self.lifeline).write_all(&[0]);
        host::wait(self.pid).map(drop)
    }
}
