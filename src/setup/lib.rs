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

use std::path::{Path, PathBuf};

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

/// The names in [`HANDLERS`], and then a handler for each profile.
pub fn handler_names(profiles: &[String]) -> impl Iterator<Item = String> {
    let of_profiles = profiles.iter().map(|name| format!("stockade-{name}"));
    HANDLERS.map(String::from).into_iter().chain(of_profiles)
}

/// Each handler's name, with its path in `folder`.
fn handlers(folder: &Path, profiles: &[String]) -> Result<Vec<(String, String)>> {
    let not_text = || format!("the folder's name {folder:?} is not UTF-8");
    let folder = folder.to_str().with_context(not_text)?;
    let folder = folder.trim_end_matches('/');
    let with_path = |name: String| (name.clone(), format!("{folder}/{name}"));
    Ok(handler_names(profiles).map(with_path).collect())
}

/// The file at `place`, or if that is a folder of drop-ins, its files in the order in which an engine reads them.
pub fn files_at(place: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = base::input::list(&place).unwrap_or_else(|_| vec![place.as_ref().into()]);
    files.retain(|file| file.is_file());
    files.sort();
    files
}
