//! The configuration that connects an engine to Stockade.
//!
//! Each engine has one pure function, which merges Stockade's part into the text of a file. What
//! `stockade setup` prints is that merge into an empty text.

pub mod containerd;
pub mod docker;
pub mod file;
pub mod kubernetes;

use std::path::Path;

use crate::error::{Context, Result};

/// The binary and its symlinks. An engine knows each by its file name.
pub const HANDLERS: [&str; 5] = [
    "stockade",
    "stockade-trusted",
    "stockade-standard",
    "stockade-untrusted",
    "stockade-microvm",
];

/// Each handler's name, with its path in `folder`.
fn handlers(folder: &Path) -> Result<[(&'static str, String); HANDLERS.len()]> {
    let folder = folder
        .to_str()
        .with_context(|| format!("the folder's name {folder:?} is not UTF-8"))?;
    Ok(HANDLERS.map(|name| (name, format!("{}/{name}", folder.trim_end_matches('/')))))
}
