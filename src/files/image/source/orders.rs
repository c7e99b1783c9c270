//! What Stockade and `stockade-pull` say to each other, on a `Channel` that is that program's standard input.
//!
//! The first message is the [`Orders`], and each later one is a [`Request`]. The puller only fetches bytes. Stockade
//! decides which, checks them and stores them.

use serde::{Deserialize, Serialize};

pub use super::reference::Registry;

/// Both programs must be of one release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub release: String,
    pub registry: Registry,
    pub repository: String,
}

/// It brings two sockets. The puller writes the bytes to the first and closes it, and then sends an [`Outcome`] on the
/// second.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// By its tag or its digest.
    Manifest(String),
    /// The bytes from `from` up to `size`.
    Blob {
        digest: String,
        from: u64,
        size: u64,
    },
}

pub type Outcome = Result<(), Problem>;

/// Each has the registry's or the puller's own words.
#[derive(Serialize, Deserialize)]
pub enum Problem {
    NotFound(String),
    NotAllowed(String),
    RateLimit(String),
    Other(String),
}
