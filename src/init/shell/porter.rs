//! Holds a call's pipes where its shell can open them.
//!
//! A shell can't receive a descriptor, but it can open one in `/proc/PID/fd` of a process that it may trace. The
//! session must not be such a process. So the porter is a new run of the binary, as the shell's user, which has
//! nothing that the shell is not meant to have.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::prctl;
use nix::unistd::Pid;

use crate::command::Standby;
use base::error::{Context, Result};
use base::process::Channel;
use base::{input, poll};
use runtime::backend::protocol::Run;
use runtime::backend::protocol::init::{COMMAND, PORTER};

/// A command may have stopped it.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn main() -> Result<u8> {
    prctl::set_dumpable(true)?;
    prctl::set_name(c"init-porter")?;
    let input = rustix::stdio::stdin().try_clone_to_owned()?;
    let session = Channel::from(UnixStream::from(input));
    let mut _held = Vec::new();
    while let Some(((), fds)) = session.receive_with()? {
        let numbers = Vec::from_iter(fds.iter().map(AsRawFd::as_raw_fd));
        _held = fds;
        if !numbers.is_empty() {
            session.send(&numbers)?;
        }
    }
    Ok(0)
}

/// It ends when this is dropped.
pub struct Porter {
    pub pid: Pid,
    channel: Channel,
    complaints: OwnedFd,
}

impl Porter {
    /// `run` says who and where the shell is.
    pub fn start(run: &Run) -> Result<Self> {
        let (ours, theirs) = Channel::pair()?;
        let run = super::script::running(run, &["/proc/self/exe", COMMAND, PORTER]);
        let (pid, complaints) = Standby::launch(&run, &theirs.into())?;
        Ok(Self {
            pid,
            channel: ours.bounded(1 << 10, PATIENCE)?,
            complaints,
        })
    }

    /// Returns a path for each.
    pub fn hold(&self, pipes: [BorrowedFd; 4]) -> Result<[String; 4]> {
        let sent = self.channel.send_with(&(), &pipes);
        let numbers = sent.and_then(|()| self.channel.receive::<[RawFd; 4]>());
        let numbers = numbers.ok().flatten().with_context(|| self.complaint())?;
        Ok(numbers.map(|number| format!("/proc/{}/fd/{number}", self.pid)))
    }

    pub fn release(&self) {
        // One that has ended holds nothing.
        let _ = self.channel.send(&());
    }

    fn complaint(&self) -> String {
        let read = || {
            let watched = [poll::input(self.complaints.as_fd())];
            poll::ready(watched, Some(Duration::ZERO)).ok()?[0].then_some(())?;
            rustix::io::ioctl_fionbio(&self.complaints, true).ok()?;
            input::read_text(File::from(self.complaints.try_clone().ok()?), 1 << 10).ok()
        };
        let words = read().unwrap_or_default();
        format!("the shell could not be given its streams. {words}")
            .trim_end()
            .into()
    }
}
