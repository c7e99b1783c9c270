//! Images for sandboxes: from an engine, an OCI layout or a `docker save` archive, each unpacked once.
//!
//! An image is hostile input. Its name in the cache is the digest of its configuration, which names the digest
//! of each layer, and all of these are checked. Only a jailed process parses tar, gzip or zstd.

mod cache;
mod engine;
pub(crate) mod layers;
mod progress;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

pub use cache::Cache;
pub use progress::Progress;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use base::error::{Context, Result};

/// Nobody can prune it while this is held.
pub struct Image {
    pub root: PathBuf,
    pub settings: Settings,
    pub lock: File,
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

/// No engine's name for an image starts with a slash or a dot, or ends as an archive's does.
pub fn is_path(reference: &str) -> bool {
    reference.starts_with(['/', '.']) || reference.ends_with(".tar")
}

pub fn obtain(reference: &str) -> Result<Image> {
    let obtain = || match (Cache::open()?, is_path(reference)) {
        (cache, true) => cache.of_source(&source::Source::open(reference.as_ref())?, reference),
        (cache, false) => cache.of_engine(&engine::find(reference)?, reference),
    };
    obtain().with_context(|| format!("the image {reference:?}"))
}

fn hex(digest: Sha256) -> String {
    String::from_iter(digest.finalize().iter().map(|byte| format!("{byte:02x}")))
}
