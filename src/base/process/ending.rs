//! How a process, a command or a sandbox ended.

use serde::{Deserialize, Serialize};

use super::KILLED;
use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    Exited,
    Signaled,
    Timeout,
    OutOfMemory,
    /// At the end of its `max_lifetime`, or for being idle.
    Reclaimed,
    Refused,
    /// Stockade failed, or could not deliver all of the output.
    Failed,
}

/// A command's result begins with these fields, under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    #[serde(rename = "ended")]
    pub how: How,
    pub exit_status: Option<u8>,
    pub signal: Option<i32>,
    /// A sentence for a person, unless it ended by itself.
    pub reason: Option<String>,
}

impl Ending {
    /// The status of a sandbox's command in which Stockade itself failed or refused.
    pub const FAILED: u8 = 125;
    /// As timeout(1) has it.
    const TIMED_OUT: u8 = 124;

    pub fn new(how: How, reason: impl Into<String>) -> Self {
        Self {
            exit_status: None,
            ..Self::exited(0).because(how, reason)
        }
    }

    pub fn exited(status: u8) -> Self {
        Self {
            how: How::Exited,
            exit_status: Some(status),
            signal: None,
            reason: None,
        }
    }

    pub fn signaled(signal: i32) -> Self {
        Self {
            how: How::Signaled,
            exit_status: None,
            signal: Some(signal),
            reason: None,
        }
    }

    /// From a status as `wait` gives it.
    pub fn of_status(raw: i32) -> Self {
        match libc::WTERMSIG(raw) {
            0 => Self::exited(libc::WEXITSTATUS(raw) as u8),
            signal => Self::signaled(signal),
        }
    }

    pub fn of_error(error: &Error) -> Self {
        match error.is_refusal() {
            true => Self::new(How::Refused, error.to_string()),
            false => Self::new(How::Failed, error.to_string()),
        }
    }

    /// Keeps the process's own status or signal.
    pub fn because(self, how: How, reason: impl Into<String>) -> Self {
        let reason = Some(reason.into());
        Self {
            how,
            reason,
            ..self
        }
    }

    /// The process's own status, as a shell would give it.
    pub fn own_status(&self) -> u8 {
        let of_signal = self.signal.map(|it| 128 | it as u8);
        self.exit_status.or(of_signal).unwrap_or(KILLED)
    }

    /// What `do` and `sandbox exec` exit with.
    pub fn status(&self) -> u8 {
        match self.how {
            How::Exited | How::Signaled | How::OutOfMemory => self.own_status(),
            How::Timeout | How::Reclaimed => Self::TIMED_OUT,
            How::Refused | How::Failed => Self::FAILED,
        }
    }

    /// What `run`, `exec` and a monitor exit with, after logging any reason. A workload whose output was lost
    /// must not seem to have succeeded.
    pub fn engine_status(&self) -> u8 {
        self.reason.iter().for_each(crate::log::error);
        match (self.how, self.own_status()) {
            (How::Failed, 0) => u8::MAX,
            (_, status) => status,
        }
    }
}
