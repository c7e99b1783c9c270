//! Names a process in a way that outlives the reuse of its pid.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::PidfdFlags;

use crate::error::{Cause, Context, Result};
use crate::poll;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessId {
    pub pid: i32,
    /// In clock ticks since the boot.
    pub start_time: u64,
    /// A state folder on a disk survives a reboot, after which both numbers come round again.
    pub boot: String,
}

/// A handle to one process. A signal sent through it can reach no other.
#[derive(Debug)]
pub struct Running {
    pub pid: Pid,
    pidfd: OwnedFd,
}

impl ProcessId {
    pub fn of(pid: Pid) -> Result<Self> {
        Self::read(pid).with_context(|| format!("identify the process {pid}"))
    }

    fn read(pid: Pid) -> io::Result<Self> {
        let stat = read_small(&format!("/proc/{pid}/stat"))?;
        // The name in parentheses is the workload's own text, and may contain anything.
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        let start_time = after_name
            .split_whitespace()
            .nth(19)
            .and_then(|field| field.parse().ok());
        Ok(Self {
            pid: pid.as_raw(),
            start_time: start_time.ok_or(io::ErrorKind::InvalidData)?,
            boot: read_small("/proc/sys/kernel/random/boot_id")?.trim().into(),
        })
    }

    /// The process, if it has not exited.
    pub fn find(&self) -> Result<Option<Running>> {
        let pid = Pid::from_raw(self.pid);
        let failed = || format!("look for the process {pid}");
        // The handle comes first: if the identity matches afterwards, the handle is the right one.
        let process = match Running::open(pid) {
            // The pid is gone, or has become that of a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            result => result.with_context(failed)?,
        };
        let is_same = match Self::read(pid) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => false,
            result => result.with_context(failed)? == *self,
        };
        Ok((is_same && !process.exits_within(Duration::ZERO)?).then_some(process))
    }
}

impl Running {
    /// Safe from pid reuse only for a child that the caller has not yet reaped.
    pub fn open(pid: Pid) -> Result<Self, Errno> {
        let pidfd = rustix::process::pidfd_open(to_rustix(pid)?, PidfdFlags::empty())?;
        Ok(Self { pid, pidfd })
    }

    /// Succeeds too if the process has just exited.
    pub fn signal(&self, signal: i32) -> Result<()> {
        match sys::pidfd::send_signal(&self.pidfd, signal) {
            Err(nix::Error::ESRCH) => Ok(()),
            result => result.with_context(|| format!("send signal {signal} to {}", self.pid)),
        }
    }

    /// Has `look` open what lies under `/proc/PID`. Had the process exited meanwhile, its pid might have
    /// led to somebody else's.
    pub fn inspect<T>(&self, look: impl FnOnce() -> Result<T>) -> Result<T> {
        let seen = look();
        match self.exits_within(Duration::ZERO)? {
            true => Err(Cause::NotRunning(None).into()),
            false => seen,
        }
    }

    /// Waits for the process to exit, and returns whether it did in time.
    pub fn exits_within(&self, time: Duration) -> Result<bool> {
        Ok(poll::ready([poll::input(self.as_fd())], Some(time))?[0])
    }
}

/// Readable once the process has exited.
impl AsFd for Running {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

pub(super) fn to_rustix(pid: Pid) -> Result<rustix::process::Pid, Errno> {
    rustix::process::Pid::from_raw(pid.as_raw().max(0)).ok_or(Errno::SRCH)
}

/// One read is the whole of a small file in `/proc`.
fn read_small(path: &str) -> io::Result<String> {
    let mut buffer = [0; 1024];
    let length = File::open(path)?.read(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}
