//! How a command ended. This is the result file, version 1.

use serde::Serialize;

use base::error::Error;
use base::process::KILLED;
use egress::tally::Destination;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited,
    Signaled,
    Timeout,
    OutOfMemory,
    Reclaimed,
    Refused,
    #[default]
    Failed,
}

#[derive(Serialize)]
pub struct Denied {
    destination: String,
    count: u64,
}

#[derive(Default, Serialize)]
pub struct Report {
    version: u32,
    pub ended: Ending,
    pub exit_status: Option<u8>,
    pub signal: Option<i32>,
    pub reason: Option<String>,
    pub wall_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory: Option<u64>,
    pub denied: Vec<Denied>,
    /// The container's id, for `why`.
    pub sandbox: Option<String>,
}

impl Report {
    /// Stockade itself failed or refused.
    pub const FAILED: u8 = crate::init::FAILED;
    /// As timeout(1) has it.
    pub const TIMED_OUT: u8 = 124;

    pub fn new(ended: Ending, reason: Option<String>) -> Self {
        Self {
            version: 1,
            ended,
            reason,
            ..Self::default()
        }
    }

    pub fn of_error(error: &Error) -> Self {
        Self::new(
            if error.is_refusal() {
                Ending::Refused
            } else {
                Ending::Failed
            },
            Some(error.to_string()),
        )
    }

    /// As a shell would give it.
    pub fn own_status(&self) -> u8 {
        self.exit_status
            .or(self.signal.map(|it| 128 + it as u8))
            .unwrap_or(KILLED)
    }

    pub fn status(&self) -> u8 {
        match self.ended {
            Ending::Exited | Ending::Signaled | Ending::OutOfMemory => self.own_status(),
            Ending::Timeout | Ending::Reclaimed => Self::TIMED_OUT,
            Ending::Refused | Ending::Failed => Self::FAILED,
        }
    }

    pub(super) fn deny(&mut self, destinations: &[Destination]) {
        self.denied =
            Vec::from_iter(
                egress::tally::denials(destinations)
                    .into_iter()
                    .map(|it| Denied {
                        destination: it.destination,
                        count: it.count,
                    }),
            );
    }
}
