//! `tmpcopyup`: fills a new tmpfs with what it covers.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::process::{Gid, Uid};

use crate::error::{Context, Result, ensure};

const MAX_DEPTH: u32 = 256;

/// Copies folders, files, links and FIFOs with their modes and owners. It follows no link.
pub(super) fn copy_contents(from: BorrowedFd, to: BorrowedFd) -> Result<()> {
    copy_folder(from, c".", to, 0)
}

fn copy_folder(parent: BorrowedFd, name: &CStr, to: BorrowedFd, depth: u32) -> Result<()> {
    ensure!(
        depth < MAX_DEPTH,
        "folders are nested more than {MAX_DEPTH} deep"
    );
    let from = open(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)?;
    for entry in Dir::read_from(&from)? {
        let entry = entry?;
        let name = entry.file_name();
        if name != c"." && name != c".." {
            copy_entry(from.as_fd(), name, to, depth).with_context(|| name.to_string_lossy())?;
        }
    }
    Ok(())
}

fn copy_entry(from: BorrowedFd, name: &CStr, to: BorrowedFd, depth: u32) -> Result<()> {
    let stat = fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let (kind, mode) = (
        FileType::from_raw_mode(stat.st_mode),
        Mode::from_raw_mode(stat.st_mode),
    );
    match kind {
        FileType::Directory => {
            fs::mkdirat(to, name, Mode::RWXU)?;
            copy_folder(from, name, open(to, name, OFlags::PATH)?.as_fd(), depth + 1)?;
        }
        FileType::RegularFile => {
            let mut copy = open(to, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            std::io::copy(
                &mut open(from, name, OFlags::RDONLY | OFlags::NONBLOCK)?,
                &mut copy,
            )?;
        }
        FileType::Symlink => fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, to, name)?,
        FileType::Fifo => fs::mknodat(to, name, kind, mode, 0)?,
        // A device node from the image would gain a filesystem that allows it.
        _ => return Ok(()),
    }
    let (owner, group) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    match fs::chownat(
        to,
        name,
        Some(owner),
        Some(group),
        AtFlags::SYMLINK_NOFOLLOW,
    ) {
        // The user namespace does not map that owner.
        Err(rustix::io::Errno::INVAL) => {}
        result => result?,
    }
    if kind != FileType::Symlink {
        fs::chmodat(to, name, mode, AtFlags::empty())?;
    }
    Ok(())
}

fn open(folder: BorrowedFd, name: &CStr, flags: OFlags) -> Result<File> {
    Ok(fs::openat(
        folder,
        name,
        flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::RUSR,
    )?
    .into())
}
