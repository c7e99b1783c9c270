//! What became of a command. This is the result file, version 1.

use serde::Serialize;

use base::process::Ending;
use egress::tally::{self, Destination};

#[derive(Serialize)]
pub struct Denied {
    destination: String,
    count: u64,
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
