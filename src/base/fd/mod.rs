//! Small things that are done with a descriptor.

mod marks;
mod unlinked;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, FileType, MemfdFlags, StatxAttributes, StatxFlags};

pub use marks::mark_as_workloads;
pub use unlinked::{
    Links, MOST_LINKS, beside, is_only_roots, is_own_stream, open_following, open_input,
    open_unlinked, real_path, real_path_to_be,
};

use crate::error::{Context, Result};

/// A path that leads to the same file, and that is short enough for a socket's address.
pub fn path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub fn kind(fd: impl AsFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

/// Whether both are one file, as standard output and error are after `2>&1`.
pub fn is_same(a: impl AsFd, b: impl AsFd) -> Result<bool> {
    let (a, b) = (rustix::fs::fstat(a)?, rustix::fs::fstat(b)?);
    Ok((a.st_dev, a.st_ino) == (b.st_dev, b.st_ino))
}

/// Whether `name` in a folder, or with no name the file itself, is the top of a mount.
pub fn is_mount(fd: impl AsFd, name: &str) -> Result<bool> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let stat = rustix::fs::statx(fd, name, flags, StatxFlags::empty())?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// A file in memory. As a program's stream it can't block anybody, as a pipe could.
pub fn scratch() -> Result<File> {
    let file =
        rustix::fs::memfd_create("stockade", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    file.map(File::from).context("make a file in memory")
}

/// What was written to the first `limit` bytes of a file.
pub fn text(file: &File, limit: usize) -> Result<String> {
    let mut bytes = vec![0; limit];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().into())
}
