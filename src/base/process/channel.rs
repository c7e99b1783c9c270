//! How Stockade's processes talk: typed messages on a Unix socket, each a length of four bytes and then JSON.
//!
//! On the host a message may bring descriptors. A `link` carries the same bytes into a guest.

use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result, ensure};
use crate::{poll, socket};

/// Well above the largest bundle that the host accepts.
const LONGEST: usize = 64 << 20;

#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    /// The size of the largest message that this end accepts.
    limit: usize,
    /// How long the peer may take over one message.
    patience: Option<Duration>,
}

impl From<UnixStream> for Channel {
    fn from(socket: UnixStream) -> Self {
        Self {
            socket,
            limit: LONGEST,
            patience: None,
        }
    }
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (ours, theirs) = UnixStream::pair().context("make a socket pair")?;
        Ok((ours.into(), theirs.into()))
    }

    pub fn connect(path: &Path) -> Result<Self> {
        socket::connect(path).map(Self::from)
    }

    /// For a peer that may be hostile or stuck: bounds the size of a message, and the time that one may take.
    pub fn bounded(self, limit: usize, patience: Duration) -> Result<Self> {
        self.socket.set_write_timeout(Some(patience))?;
        Ok(Self {
            limit,
            patience: Some(patience),
            ..self
        })
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[])
    }

    /// Without descriptors it uses only `write`, which any seccomp filter allows.
    pub fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        ensure!(json.len() <= LONGEST, "a message is too long");
        let bytes = [&(json.len() as u32).to_le_bytes()[..], &json].concat();
        let mut sent = match fds {
            [] => 0,
            _ => socket::send(self.as_fd(), &bytes, fds)?,
        };
        while sent < bytes.len() {
            sent += rustix::io::retry_on_intr(|| rustix::io::write(self, &bytes[sent..]))?;
        }
        Ok(())
    }

    /// The next message, or `None` once the peer has closed its end. Any descriptor that came with it is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let deadline = self.patience.map(|it| Instant::now() + it);
        self.receive_after(&mut |socket| await_input(socket, deadline))
    }

    /// Like [`Self::receive`], for a process that has other work meanwhile. `wait` returns once there is input.
    pub fn receive_after<T: DeserializeOwned>(&self, wait: Wait) -> Result<Option<T>> {
        self.finish_receiving([0; 4], 0, wait)
    }

    /// The next message from a process that is trusted, with the descriptors that it brought.
    pub fn receive_with<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut length = [0; 4];
        let (count, fds) = socket::receive(self.as_fd(), &mut length)?;
        let message = self.finish_receiving(length, count, &mut |_| Ok(()))?;
        Ok(message.map(|it| (it, fds)))
    }

    /// `count` bytes of `length` have been read.
    fn finish_receiving<T: DeserializeOwned>(
        &self,
        mut length: [u8; 4],
        count: usize,
        wait: Wait,
    ) -> Result<Option<T>> {
        if !fill_after(&self.socket, &mut length[count..], wait)? {
            return Ok(None);
        }
        let (length, limit) = (u32::from_le_bytes(length) as usize, self.limit);
        ensure!(
            length <= limit,
            "a message has {length} bytes, and at most {limit} are allowed"
        );
        let mut json = vec![0; length];
        let is_whole = fill_after(&self.socket, &mut json, wait)?;
        ensure!(is_whole, "a message was cut short");
        // The parser's own message would quote the peer's text.
        let message = serde_json::from_slice(&json).ok();
        message.context("a message is malformed").map(Some)
    }

    /// Moves the descriptor to a number from `floor` up.
    pub fn renumber(&mut self, floor: RawFd) -> Result<()> {
        self.socket = rustix::io::fcntl_dupfd_cloexec(&self.socket, floor)?.into();
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.socket.into()
    }
}

type Wait<'a> = &'a mut dyn FnMut(BorrowedFd) -> Result<()>;

fn await_input(socket: BorrowedFd, deadline: Option<Instant>) -> Result<()> {
    let left = deadline.map(poll::until);
    let has_input = left.is_none() || poll::ready([poll::input(socket)], left)?[0];
    ensure!(has_input, "it did not answer in time");
    Ok(())
}

/// Fills `buffer`, or returns false if the stream ends first. One deadline covers all the reads, so
/// a peer can't hold this process by sending a byte now and then.
pub fn fill(socket: &UnixStream, buffer: &mut [u8], deadline: Instant) -> Result<bool> {
    fill_after(socket, buffer, &mut |it| await_input(it, Some(deadline)))
}

fn fill_after(mut socket: &UnixStream, mut buffer: &mut [u8], wait: Wait) -> Result<bool> {
    while !buffer.is_empty() {
        wait(socket.as_fd())?;
        match socket.read(buffer) {
            Ok(0) => return Ok(false),
            Ok(count) => buffer = &mut buffer[count..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(true)
}
