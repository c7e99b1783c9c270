//! Copies one stream between the caller and a process, without ever blocking on either.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::error::Result;

const CHUNK: usize = 64 << 10;

/// How much is still copied after the process has exited. A child that it left may never stop.
const LAST_WORDS: usize = 4 << 20;

pub struct Relay {
    /// The end of a pipe or terminal that leads to the process.
    inner: OwnedFd,
    /// The caller's stream, which is shared and so can't be made non-blocking.
    outer: BorrowedFd<'static>,
    inward: bool,
    /// The most that can be written at once to a stream that is ready.
    portion: usize,
    pending: Vec<u8>,
}

impl Relay {
    /// From the caller's standard input.
    pub fn feeding(inner: OwnedFd) -> Result<Self> {
        Self::new(inner, rustix::stdio::stdin(), true, CHUNK)
    }

    pub fn draining(inner: OwnedFd, outer: BorrowedFd<'static>) -> Result<Self> {
        let is_file = FileType::from_raw_mode(rustix::fs::fstat(outer)?.st_mode).is_file();
        Self::new(
            inner,
            outer,
            false,
            if is_file { CHUNK } else { libc::PIPE_BUF },
        )
    }

    fn new(
        inner: OwnedFd,
        outer: BorrowedFd<'static>,
        inward: bool,
        portion: usize,
    ) -> Result<Self> {
        rustix::fs::fcntl_setfl(&inner, OFlags::NONBLOCK)?;
        Ok(Self {
            inner,
            outer,
            inward,
            portion,
            pending: Vec::new(),
        })
    }

    /// The source and the destination.
    fn ends(&self) -> (BorrowedFd<'_>, BorrowedFd<'_>) {
        if self.inward {
            (self.outer, self.inner.as_fd())
        } else {
            (self.inner.as_fd(), self.outer)
        }
    }

    /// What to wait for before the next `pump`.
    pub fn interest(&self) -> PollFd<'_> {
        let (from, to) = self.ends();
        match self.pending.is_empty() {
            true => PollFd::from_borrowed_fd(from, PollFlags::IN),
            false => PollFd::from_borrowed_fd(to, PollFlags::OUT),
        }
    }

    /// Reads or writes once. Returns false when either end is closed, and the relay is done.
    pub fn pump(&mut self) -> bool {
        matches!(self.transfer(), Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Copies what the process left in its end, waiting for the caller if need be.
    pub fn finish(&mut self) {
        let mut budget = LAST_WORDS;
        while budget > 0 {
            match self.transfer() {
                Ok(count @ 1..) => budget = budget.saturating_sub(count),
                Err(Errno::AGAIN)
                    if !self.pending.is_empty()
                        && rustix::event::poll(&mut [self.interest()], None).is_ok() => {}
                _ => break,
            }
        }
    }

    fn transfer(&mut self) -> Result<usize, Errno> {
        let mut pending = std::mem::take(&mut self.pending);
        let (from, to) = self.ends();
        let result = if pending.is_empty() {
            pending.reserve(CHUNK);
            rustix::io::read(from, rustix::buffer::spare_capacity(&mut pending))
        } else {
            let written = rustix::io::write(to, &pending[..pending.len().min(self.portion)]);
            written.inspect(|&count| drop(pending.drain(..count)))
        };
        self.pending = pending;
        result
    }
}
