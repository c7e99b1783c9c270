//! A child process, from its birth until it is reaped.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{WaitId, WaitIdOptions, WaitOptions};

use super::identity::{Running, to_rustix};
use crate::error::{Context, Result};

/// The exit status after SIGKILL.
pub const KILLED: u8 = 128 + libc::SIGKILL as u8;

/// It has not been reaped, so its pid is still its own. Dropping it kills and reaps it.
#[derive(Debug)]
pub struct Child(pub(super) Pid);

impl Child {
    /// Runs somebody else's program.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command
            .spawn()
            .with_context(|| format!("run {}", command.get_program().display()))?;
        Ok(Self(Pid::from_raw(child.id() as i32)))
    }

    pub fn pid(&self) -> Pid {
        self.0
    }

    /// Lets it live on.
    pub fn release(self) -> Pid {
        std::mem::ManuallyDrop::new(self).0
    }

    pub fn wait(self) -> Result<u8> {
        wait(self.release())
    }

    /// For a caller that has to tell an exit code from a signal.
    pub fn reap(self) -> Result<ExitStatus> {
        reap(self.release())
    }

    pub fn exits_within(&self, time: Duration) -> Result<bool> {
        match Running::open(self.0) {
            // gVisor has no pidfds.
            Err(Errno::NOSYS) => {}
            process => return process?.exits_within(time),
        }
        let started = Instant::now();
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while rustix::process::waitid(WaitId::Pid(to_rustix(self.0)?), peek)?.is_none() {
            if started.elapsed() > time {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(true)
    }
}

impl Drop for Child {
    /// A frozen one can't die yet, and is left to whoever destroys its cgroup.
    fn drop(&mut self) {
        if kill(self.0, Signal::SIGKILL).is_ok()
            && self.exits_within(Duration::from_secs(2)) == Ok(true)
        {
            let _ = reap(self.0);
        }
    }
}

/// Reaps a child, and returns its status as a shell would give it.
pub fn wait(child: Pid) -> Result<u8> {
    reap(child).map(|status| exit_status(status.into_raw()))
}

fn reap(child: Pid) -> Result<ExitStatus> {
    let reaped =
        retry_on_intr(|| rustix::process::waitpid(Some(to_rustix(child)?), WaitOptions::empty()));
    let reaped = reaped.with_context(|| format!("wait for the process {child}"))?;
    Ok(ExitStatus::from_raw(
        reaped.context("no status")?.1.as_raw(),
    ))
}

/// The exit code in a wait status, or 128 plus the signal.
pub fn exit_status(raw: i32) -> u8 {
    match libc::WTERMSIG(raw) {
        0 => libc::WEXITSTATUS(raw) as u8,
        signal => 128 + signal as u8,
    }
}
