//! How a process that was waited for ended.

use std::time::Duration;

use base::process::KILLED;

/// Each has the process's own status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Exited(u8),
    /// Not all that it wrote reached the caller.
    OutputLost(u8),
    /// It failed, and the kernel has killed a process at this memory limit.
    OutOfMemory(u8, Option<u64>),
    TimedOut(u8),
    /// Killed at the end of its `max_lifetime`.
    Reclaimed(Duration),
}

impl Outcome {
    pub fn own_status(self) -> u8 {
        match self {
            Self::Exited(status)
            | Self::OutputLost(status)
            | Self::OutOfMemory(status, _)
            | Self::TimedOut(status) => status,
            Self::Reclaimed(_) => KILLED,
        }
    }

    /// What `run` and `exec` exit with. A workload whose output was lost must not seem to have succeeded.
    pub fn status(self) -> u8 {
        match self {
            Self::OutputLost(0) => u8::MAX,
            _ => self.own_status(),
        }
    }
}
