//! The record of what the policy decided. `explain`, the audit log and `verify` all read it.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Choice, MicrovmSettings, Rules, RunscSettings};
use crate::bundle::Spec;

/// One edit to what the caller asked for. It never holds an environment value or an argument.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The field of `config.json`.
    pub field: String,
    pub change: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes(pub Vec<Change>);

impl Changes {
    pub fn add(&mut self, field: &str, change: impl fmt::Display, reason: impl fmt::Display) {
        let (change, reason) = (change.to_string(), reason.to_string());
        self.0.push(Change {
            field: field.into(),
            change,
            reason,
        });
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub choice: Choice,
    /// The tier's rules when the container was made. `trusted` has none.
    pub rules: Option<Rules>,
    /// Whether the workload runs under Landlock, on the host's kernel or on the microVM's.
    pub landlock: bool,
    /// Whether the image's passwd file is covered by a copy that has the tier's user.
    pub adds_passwd_entry: bool,
    pub runsc: RunscSettings,
    pub microvm: MicrovmSettings,
    pub policy_path: PathBuf,
    pub changes: Changes,
    pub relaxations: Vec<String>,
}

/// A spec that went through the policy. Nothing else can be planned, and so nothing else can run.
#[derive(Clone, Debug, PartialEq)]
pub struct Confined {
    pub(super) spec: Spec,
    pub(super) decision: Decision,
}

impl Confined {
    #[cfg(any(test, fuzzing))]
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    #[cfg(any(test, fuzzing))]
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    pub fn into_parts(self) -> (Spec, Decision) {
        (self.spec, self.decision)
    }
}
