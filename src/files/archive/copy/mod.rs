//! A copy of a file or a folder, as a series of entries. Both directions use the same parts.
//!
//!     send -> stream::Writer ... stream::read -> Receiver
//!
//! `plain` stands in for `stream` where the other end is a user's program.

mod incoming;
pub mod plain;
mod receive;
mod send;
pub mod stream;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use receive::Receiver;
pub use send::{Sender, Source};

use base::error::{Context, Error, Result};

/// The most that is read or written at once.
pub const CHUNK: usize = 64 << 10;

/// The first is the file or the folder that is copied. All that a folder holds comes straight after it.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// From the first entry, whose own is empty.
    path: OsString,
    kind: Kind,
    /// With none, what is there already keeps its own.
    mode: Option<u32>,
    /// In seconds and nanoseconds.
    modified: Option<(i64, u32)>,
    /// Whether a hard link to it may follow.
    is_shared: bool,
    /// Only a tar archive shows it.
    #[serde(skip)]
    owner: (u32, u32),
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Folder,
    /// With the size that it had when it was opened.
    File(u64),
    Link(OsString),
    /// With the path of an earlier entry.
    HardLink(OsString),
}

impl Entry {
    /// A first entry of which nothing else is known.
    fn bare(kind: Kind, mode: Option<u32>) -> Self {
        Self {
            path: OsString::new(),
            kind,
            mode,
            modified: None,
            is_shared: false,
            owner: (0, 0),
        }
    }
}

/// Where a copy is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// With the caller's rights, and from a sender that is not trusted.
    Host,
    /// With the workload's own rights.
    Inside,
}

/// Takes the entries of a copy. An error ends the copy.
pub trait Sink {
    fn begin(&mut self, entry: &Entry) -> Result<()>;

    /// Part of the file that has begun, in rising order. What is left out is a hole.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Ends that file. It has no size if it could not be read whole.
    fn end(&mut self, size: Option<u64>) -> Result<()>;

    /// After the last entry.
    fn finish(&mut self) -> Result<()>;
}

/// Is told of each entry that is left out, as its path and the cause.
pub type Skipped<'a> = &'a mut dyn FnMut(Error);

fn skip(skipped: Skipped, path: &Path, cause: Error) {
    /// So much of a path's end leaves room for the cause in a guest's message.
    const SHOWN: usize = 300;
    let bytes = path.as_os_str().as_bytes();
    let end = OsStr::from_bytes(&bytes[bytes.len().saturating_sub(SHOWN)..]);
    let mark = if bytes.len() > SHOWN { "…" } else { "" };
    let named = Err(cause).context(format_args!("{mark}{end:?}"));
    named.unwrap_or_else(skipped);
}
