//! Trees of files as streams: an image's layers, and copies to and from a sandbox. What is read is taken to be hostile.

pub mod copy;
mod draft;
pub mod pack;
mod unpack;

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

pub use draft::Draft;
pub(crate) use unpack::{Unpacker, Usage};

use base::error::Result;

const MOST_ENTRIES: u64 = 2_000_000;
const DEEPEST: usize = 256;
/// What each entry counts for beside its contents.
const BLOCK: u64 = 4096;

/// The names in a folder, in order, and whether each is listed as a file.
fn list(folder: impl AsFd) -> Result<Vec<(OsString, bool)>> {
    let mut names = Vec::new();
    for entry in rustix::fs::Dir::read_from(folder)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        names.push((name.to_owned(), entry.file_type().is_file()));
    }
    names.retain(|(it, _)| it != "." && it != "..");
    names.sort();
    Ok(names)
}
