//! Looks for hard links. An overlay parts two names of a layer's file at the first write to one of them.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags};

use base::error::{Result, ensure};

const DEEPEST: usize = 512;
const FOLDER: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

/// A tree that can't be read to its end may have some.
pub fn may_have_hard_links(top: &Path) -> bool {
    let top = rustix::fs::openat(CWD, top, FOLDER, Mode::empty());
    top.map_or(true, |it| ensure_none(it, 0, &mut HashSet::new()).is_err())
}

/// A folder's list has each file's inode, so no file needs a system call of its own.
fn ensure_none(folder: OwnedFd, depth: usize, seen: &mut HashSet<u64>) -> Result<()> {
    ensure!(depth <= DEEPEST, "it is too deep");
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        match (entry.file_type(), entry.file_name().to_bytes()) {
            // Whiteouts share one inode.
            (FileType::CharacterDevice, _) | (_, b"." | b"..") => {}
            (FileType::Directory, _) => ensure_none(
                rustix::fs::openat(&folder, entry.file_name(), FOLDER, Mode::empty())?,
                depth + 1,
                seen,
            )?,
            _ => ensure!(seen.insert(entry.ino()), "it has a hard link"),
        }
    }
    Ok(())
}
