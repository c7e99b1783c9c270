//! Tar archives: packing a folder, and unpacking one that is taken to be hostile.

mod unpack;

use std::fs;
use std::io::Write;
use std::path::Path;

pub use unpack::{Kind, Unpacker};

use crate::error::{Context, Result};
use crate::input;

/// Writes the folders, files and links in `folder`, with names from there. It follows no link beneath it.
pub fn pack(folder: &Path, out: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut pending = input::list(folder).with_context(|| format!("list {folder:?}"))?;
    while let Some(path) = pending.pop() {
        let mut add = || -> Result<()> {
            let kind = fs::symlink_metadata(&path)?.file_type();
            if kind.is_dir() {
                pending.extend(input::list(&path)?);
            }
            if kind.is_dir() || kind.is_file() || kind.is_symlink() {
                archive.append_path_with_name(&path, path.strip_prefix(folder).unwrap_or(&path))?;
            }
            Ok(())
        };
        add().with_context(|| format!("copy {path:?}"))?;
    }
    Ok(archive.into_inner()?.flush()?)
}
