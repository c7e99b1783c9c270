//! Signals that are read like a stream, rather than handled.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

use crate::error::{Context, Result};

/// The signals that end a process which only waits: at its gate, or for a reader of its output.
pub const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// The status of a process that died of `signal`, if that is one that asks it to end.
pub fn status_after(signal: i32) -> Option<u8> {
    ENDING_SIGNALS.contains(&signal).then(|| 128 + signal as u8)
}

/// Readable while a signal waits.
pub struct Signals(SignalFd);

impl Signals {
    /// From here on, none of `set` acts on this process.
    pub fn catch(set: SigSet) -> Result<Self> {
        let caught = set
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC));
        caught.map(Self).context("catch signals")
    }

    /// Waits for one.
    pub fn next(&self) -> Result<siginfo> {
        let signal = self.0.read_signal().context("read a signal")?;
        signal.context("a signal was lost")
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
