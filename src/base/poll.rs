//! Waiting for descriptors.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::error::{Context, Result};

pub fn input(fd: BorrowedFd) -> PollFd {
    PollFd::from_borrowed_fd(fd, PollFlags::IN)
}

pub fn room(fd: BorrowedFd) -> PollFd {
    PollFd::from_borrowed_fd(fd, PollFlags::OUT)
}

/// How long it is until `time`.
pub fn until(time: Instant) -> Duration {
    time.saturating_duration_since(Instant::now())
}

/// Waits until one is ready or `time` is over, and says of each whether it is ready.
pub fn ready<'a>(
    watched: impl IntoIterator<Item = PollFd<'a>>,
    time: Option<Duration>,
) -> Result<Vec<bool>> {
    let (mut watched, started) = (Vec::from_iter(watched), Instant::now());
    let wait = || {
        let left =
            time.and_then(|time| Timespec::try_from(time.saturating_sub(started.elapsed())).ok());
        rustix::event::poll(&mut watched, left.as_ref())
    };
    rustix::io::retry_on_intr(wait).context("wait for a descriptor")?;
    Ok(watched.iter().map(|fd| !fd.revents().is_empty()).collect())
}
