//! What is stored of a sandbox's jobs. Each has a folder, whose name is its id.
//!
//! | File | Holds |
//! |---|---|
//! | `ID/job.json` | Its [`Record`]. A folder without one is no job |
//! | `ID/output` | Its last output, as `ring` lays it out |
//! | `ID/end.json` | Spaces, which its [`End`] overwrites, so that a full disk can't keep it from ending |
//! | `ID/signals` | A FIFO that its keeper has open. Each byte is a signal for the job |
//! | `NAME.shell` | Nothing. It says that a shell session of this name has been started, and its time is that of the last call |

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use base::process::Ending;

/// Of all of a job's files.
pub const VERSION: u32 = 1;

pub const RECORD: &str = "job.json";
pub const OUTPUT: &str = "output";
pub const END: &str = "end.json";
pub const SIGNALS: &str = "signals";

pub const END_SIZE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Background,
    /// What a command has left running.
    Leftover,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub kind: Kind,
    /// With a placeholder for each secret's value.
    pub command: Vec<String>,
    pub started: u64,
}

#[derive(Serialize, Deserialize)]
pub struct End {
    #[serde(flatten)]
    pub ending: Ending,
    pub finished: Option<u64>,
}

/// In seconds since 1970, as the times above are.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}
