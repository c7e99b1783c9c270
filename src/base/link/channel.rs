//! Messages on a session's control socket: a length of four bytes, then JSON.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result, ensure};
use crate::poll;

pub struct Channel {
    socket: UnixStream,
    /// The size of the largest message that we accept.
    limit: usize,
    /// How long the peer may take over one message. The guest waits for the host without end.
    patience: Option<Duration>,
}

impl Channel {
    pub fn new(socket: UnixStream, limit: usize, patience: Option<Duration>) -> Result<Self> {
        socket.set_write_timeout(patience)?;
        Ok(Self {
            socket,
            limit,
            patience,
        })
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        let length = u32::try_from(json.len())
            .ok()
            .context("a message is too long")?;
        Ok((&self.socket).write_all(&[&length.to_le_bytes()[..], &json].concat())?)
    }

    /// The next message, or `None` once the session is over.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let deadline = self.patience.map(|patience| Instant::now() + patience);
        let mut length = [0; 4];
        if !fill(&self.socket, &mut length, deadline)? {
            return Ok(None);
        }
        let length = u32::from_le_bytes(length) as usize;
        ensure!(
            length <= self.limit,
            "a message has {length} bytes, and at most {} are allowed",
            self.limit
        );
        let mut json = vec![0; length];
        ensure!(
            fill(&self.socket, &mut json, deadline)?,
            "a message was cut short"
        );
        // The parser's own message would quote the peer's text.
        serde_json::from_slice(&json)
            .map(Some)
            .ok()
            .context("a message is malformed")
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Fills `buffer`, or returns false if the stream ends first. One deadline covers all the reads, so
/// a peer can't hold us by sending a byte now and then.
pub fn fill(
    mut socket: &UnixStream,
    mut buffer: &mut [u8],
    deadline: Option<Instant>,
) -> Result<bool> {
    while !buffer.is_empty() {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        ensure!(
            poll::ready([poll::input(socket.as_fd())], left)?[0],
            "it did not answer in time"
        );
        match socket.read(buffer) {
            Ok(0) => return Ok(false),
            Ok(count) => buffer = &mut buffer[count..],
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(true)
}
