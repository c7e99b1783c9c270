//! Signals that are read like a stream, rather than handled.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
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

/// Holds back the signals that would end this process, until it is dropped. Readable while one waits.
pub struct Postponed(Signals, SigSet);

impl Postponed {
    pub fn begin() -> Result<Self> {
        let blocked = SigSet::thread_get_mask()?;
        // One that is ignored, as under nohup, would wait all the same.
        let fatal = ENDING_SIGNALS
            .into_iter()
            .filter(|&it| !sys::process::is_ignored(it))
            .filter_map(|it| Signal::try_from(it).ok())
            .filter(|&it| !blocked.contains(it));
        let set = SigSet::from_iter(fatal);
        Ok(Self(Signals::catch(set)?, set))
    }
}

impl AsFd for Postponed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        // It fails only for a set that is not valid.
        let _ = self.1.thread_unblock();
    }
}
