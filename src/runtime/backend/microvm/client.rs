//! The host's side of one session with the guest.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::protocol::{Reply, Request};
use base::error::{Context, Result};
use base::link::Channel;

const MAX_REPLY: usize = 64 * 1024;

pub struct Client(Channel);

impl Client {
    pub fn new(control: UnixStream, patience: Duration) -> Result<Self> {
        Channel::new(control, MAX_REPLY, Some(patience)).map(Self)
    }

    pub fn send(&self, request: &Request) -> Result<()> {
        self.0.send(request).context("write to the microVM")
    }

    /// The next reply, or `None` once the session is over. A failure in the guest is an error.
    pub fn receive(&self) -> Result<Option<Reply>> {
        match self.0.receive().context("hear from the microVM")? {
            Some(Reply::Failed(failure)) => Err(failure.distrust()),
            reply => Ok(reply),
        }
    }

    pub fn ask(&self, request: &Request) -> Result<Reply> {
        self.send(request)?;
        self.receive()?.or_not_running("its microVM has ended")
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
