//! The configuration that connects an engine to Stockade.
//!
//! Each engine has one pure function, which merges Stockade's part into the text of a file. What
//! `stockade setup` prints is that merge into an empty text.

pub mod containerd;
pub mod crio;
pub mod docker;
mod edit;
pub mod file;
pub mod kubernetes;

use std::path::Path;

use base::error::{Context, Result};

/// The binary and its symlinks. An engine knows each by its file name.
pub const HANDLERS: [&str; 5] = [
    "stockade",
    "stockade-trusted",
    "stockade-standard",
    "stockade-untrusted",
    "stockade-microvm",
];

/// What `stockade setup policy` prints.
pub const STARTER_POLICY: &str = include_str!("../../integration/starter-policy.toml");

/// Those, and then one for each profile.
pub fn handler_names(profiles: &[String]) -> impl Iterator<Item = String> {
    HANDLERS
        .map(String::from)
        .into_iter()
        .chain(profiles.iter().map(|name| format!("stockade-{name}")))
}

/// Each handler's name, with its path in `folder`.
fn handlers(folder: &Path, profiles: &[String]) -> Result<Vec<(String, String)>> {
    let folder = folder
        .to_str()
        .with_context(|| format!("the folder's name {folder:?} is not UTF-8"))?;
    let with_path = |name: String| {
        (
            name.clone(),
            format!("{}/{name}", folder.trim_end_matches('/')),
        )
    };
    Ok(handler_names(profiles).map(with_path).collect())
}
