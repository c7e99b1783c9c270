//! A copy of a file or a folder, as a series of entries. Both directions use the same parts.
//!
//!     send -> stream::Writer ... stream::read -> Receiver
//!
//! `plain` stands in for `stream` where the other end is a user's program.

pub mod host;
mod incoming;
pub mod plain;
mod receive;
mod send;
pub mod stream;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use crate::jail::Skipped;
pub use receive::Receiver;
pub use send::{Sender, Source};

use base::error::{Context, Error, Result};

/// The most that is read or written at once.
pub const CHUNK: usize = 64 << 10;

/// Lets a copy's pipe hold several records. The usual size is less than one, so both ends would sleep for each.
pub fn widen(pipe: impl AsFd) {
    // It fails if the user has too many large pipes, and the copy is then only slower.
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 4 * CHUNK);
}

/// Where a copy goes.
#[derive(Serialize, Deserialize)]
pub struct Target {
    path: OsString,
    /// Whether it is a folder that exists, and that gets only the contents of another.
    keeps_mode: bool,
}

impl Target {
    /// With a `name`, the copy goes into `path` if that is a folder, as for `cp`.
    pub fn new(path: &Path, name: Option<OsString>) -> Self {
        let keeps_mode = name.is_none() && path.is_dir();
        let name = name.filter(|_| means_folder(path));
        let path = name.map_or(path.into(), |name| path.join(name).into());
        Self { path, keeps_mode }
    }

    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

fn means_folder(path: &Path) -> bool {
    path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/")
}

/// The first is the file or the folder that is copied. All that a folder holds comes straight after it.
#[derive(Clone, Default, Serialize, Deserialize)]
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

#[derive(Clone, Default, Serialize, Deserialize)]
enum Kind {
    #[default]
    Folder,
    /// With the size that it had when it was opened.
    File(u64),
    Link(OsString),
    /// With the path of an earlier entry.
    HardLink(OsString),
}

/// Where a copy is written.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    /// In a jail, and from a sender that is not trusted.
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

fn skip(skipped: Skipped, path: &Path, cause: Error) {
    /// So much of a path's end leaves room for the cause in a guest's message.
    const SHOWN: usize = 300;
    let bytes = path.as_os_str().as_bytes();
    let end = OsStr::from_bytes(&bytes[bytes.len().saturating_sub(SHOWN)..]);
    let mark = if bytes.len() > SHOWN { "…" } else { "" };
    let named = Err(cause).context(format_args!("{mark}{end:?}"));
    named.unwrap_or_else(skipped);
}
