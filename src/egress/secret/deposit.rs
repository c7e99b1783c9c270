//! Deposit protocol 1: how a container's `start` and `delete` speak to its network's gateway.
//!
//! On each connection comes one [`Update`], as a line of JSON. Any bytes after that are the certificates by which to
//! judge the secrets' hosts from now on, as PEM. An [`Answer`] goes back. The gateway may be of an earlier release.

use serde::{Deserialize, Serialize};

use super::{Grant, Value};

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Update {
    pub version: u32,
    /// The container's id, for the audit log.
    pub container: String,
    pub add: Vec<Deposit>,
    /// The placeholders that are to work no longer.
    pub remove: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Deposit {
    pub grant: Grant,
    pub placeholder: String,
    pub value: Value,
}

/// The certificate of the gateway's authority, as PEM, or why nothing was changed.
pub type Answer = Result<String, String>;
