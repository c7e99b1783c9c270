//! Typed messages from a process that is becoming a container to the runtime that made it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::enforce::rootfs::Source;
use crate::error::{Context, Error, Failure, Result, ensure};
use crate::socket;

const MESSAGE_LIMIT: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The user or time namespace exists, and waits for its mappings and offsets.
    NeedsMappings,
    /// The first child has made the real process, and is exiting.
    Forked(i32),
    /// Answered with a descriptor.
    Open(Source),
    /// Comes with the detached copy of the bind with this index, which waits for its mappings.
    Idmap(usize),
    /// The mounts are made, and wait for the runtime's hooks.
    Mounted,
    /// Comes with the terminal's master.
    Terminal,
    /// Comes with the seccomp listener.
    Listener,
    Warning(String),
    /// Fully confined, and waiting at the gate.
    Ready,
    Failed(Error),
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let pair = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        );
        pair.map(|(ours, theirs)| (Self(ours), Self(theirs)))
            .context("make a socket pair")
    }

    /// Uses only `write`, which any filter allows.
    pub fn send(&self, message: &Message) -> Result<()> {
        let mut bytes = serde_json::to_vec(message)?;
        if let (true, Message::Failed(error)) = (bytes.len() > MESSAGE_LIMIT, message) {
            bytes =
                serde_json::to_vec(&Message::Failed(Failure::from(error).abridged().believe()))?;
        }
        rustix::io::write(&self.0, &bytes)
            .map(drop)
            .context("report to the runtime")
    }

    pub fn send_with(&self, message: &Message, fd: BorrowedFd) -> Result<()> {
        socket::send(self.as_fd(), &serde_json::to_vec(message)?, Some(fd))
            .context("report to the runtime")
    }

    /// `None` once the other side is gone.
    pub fn receive(&self) -> Result<Option<(Message, Option<OwnedFd>)>> {
        let mut buffer = [0; MESSAGE_LIMIT];
        let (length, fd) =
            socket::receive(self.as_fd(), &mut buffer).context("hear from the container")?;
        (length > 0)
            .then(|| Ok((serde_json::from_slice(&buffer[..length])?, fd)))
            .transpose()
    }

    /// Lets the child go on. If it has died, its last message or its silence says why.
    pub fn answer(&self, fd: Option<BorrowedFd>) -> Result<()> {
        match socket::send(self.as_fd(), &[0], fd) {
            Err(rustix::io::Errno::PIPE | rustix::io::Errno::CONNRESET) => Ok(()),
            result => result.context("answer the container"),
        }
    }

    pub fn await_answer(&self) -> Result<Option<OwnedFd>> {
        let (length, fd) =
            socket::receive(self.as_fd(), &mut [0]).context("wait for the runtime")?;
        ensure!(length > 0, "the runtime is gone");
        Ok(fd)
    }

    pub fn ask(&self, message: &Message) -> Result<Option<OwnedFd>> {
        self.send(message)?;
        self.await_answer()
    }

    /// Moves the descriptor to a number from `floor` up.
    pub fn renumber(&mut self, floor: RawFd) -> Result<()> {
        self.0 = rustix::io::fcntl_dupfd_cloexec(&self.0, floor)?;
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
