//! What became of a command. This is the result file, version 1.

use serde::Serialize;

use base::process::Ending;
use egress::tally::{self, Destination};

#[derive(Serialize)]
pub struct Denied {
    destination: String,
    count: u64,
}

/// What a call has done to its shell session.
#[derive(Serialize)]
pub struct ShellState {
    /// The call has started a shell.
    pub new: bool,
    /// That one replaces an earlier shell, whose state is gone.
    pub lost: bool,
    /// The shell has ended with the call.
    pub ended: bool,
}

#[derive(Serialize)]
pub struct Report {
    pub(crate) version: u32,
    #[serde(flatten)]
    pub ending: Ending,
    pub wall_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory: Option<u64>,
    pub denied: Vec<Denied>,
    /// The container's id, for `why`.
    pub sandbox: Option<String>,
    /// The job that keeps the output of what the command has left running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<ShellState>,
    /// For a person, apart from the ending.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// As the init has said them.
    #[serde(skip)]
    pub(crate) left: Option<u64>,
    #[serde(skip)]
    pub(crate) has_new_shell: bool,
    #[serde(skip)]
    pub(crate) has_ended_shell: bool,
    /// Whether the sandbox was started for it, and lacks changes that its guest had not saved.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lost_changes: bool,
    /// Whether the init itself reported the command's end, and then ended the session.
    #[serde(skip)]
    pub has_answered: bool,
}

impl Report {
    pub fn new(ending: Ending) -> Self {
        Self {
            version: 1,
            ending,
            wall_seconds: None,
            cpu_seconds: None,
            peak_memory: None,
            denied: Vec::new(),
            sandbox: None,
            job: None,
            shell: None,
            warnings: Vec::new(),
            left: None,
            has_new_shell: false,
            has_ended_shell: false,
            lost_changes: false,
            has_answered: false,
        }
    }

    pub(crate) fn denials(destinations: &[Destination]) -> Vec<Denied> {
        let denials = tally::denials(destinations).into_iter();
        Vec::from_iter(denials.map(|it| Denied {
            destination: it.destination,
            count: it.count,
        }))
    }
}
