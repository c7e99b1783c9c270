//! Images for sandboxes: from a registry, an engine, an OCI layout, a `docker save` archive or a snapshot.
//!
//! An image is hostile input. Its name in the cache is the digest of its configuration, which names the digest
//! of each layer, and all of these are checked. Only a jailed process parses tar, gzip or zstd.

mod cache;
mod earlier;
mod engine;
mod export;
mod format;
mod intake;
pub(crate) mod layers;
mod obtain;
mod progress;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

pub use cache::{Cache, Listed};
pub use export::export;
pub use obtain::*;
pub use progress::Progress;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Its layers stay while this is held, even if the image is removed.
pub struct Image {
    pub contents: Contents,
    pub folder: PathBuf,
    pub lock: File,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    /// Their ids in [`crate::layers`], the lowest first.
    pub layers: Vec<String>,
    /// The configuration, as the image spells it.
    pub config: Option<String>,
    /// What a snapshot has of the host's beneath its layers. No other image can ask for that.
    pub beneath: Option<Beneath>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Beneath {
    HostPrograms,
    Folder(PathBuf),
}

/// What applies of an image's configuration.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Settings {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub volumes: Option<BTreeMap<String, serde_json::Value>>,
    pub working_dir: Option<String>,
}

impl Settings {
    pub fn of(config: &str) -> base::error::Result<Self> {
        let config: source::Config = serde_json::from_str(config)?;
        Ok(config.config.unwrap_or_default())
    }
}

/// Stands for any bytes in a file's name.
pub fn hash(bytes: &[u8]) -> String {
    hex(Sha256::new_with_prefix(bytes))
}

pub fn hex(digest: Sha256) -> String {
    String::from_iter(digest.finalize().iter().map(|byte| format!("{byte:02x}")))
}
