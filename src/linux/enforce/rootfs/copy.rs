//! `tmpcopyup`: fills a new tmpfs with what it covers.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};

use base::error::{Context, Result, ensure, unless};

const MAX_DEPTH: u32 = 256;

/// Copies folders, files, links and FIFOs with their modes and owners. It follows no link.
pub fn copy_contents(from: BorrowedFd, to: BorrowedFd) -> Result<()> {
    copy_folder(from, c".", to, 0)
}

fn copy_folder(parent: BorrowedFd, name: &CStr, to: BorrowedFd, depth: u32) -> Result<()> {
    let fits = depth < MAX_DEPTH;
    ensure!(fits, "folders are nested more than {MAX_DEPTH} deep");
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
    let kind = FileType::from_raw_mode(stat.st_mode);
    let mode = Mode::from_raw_mode(stat.st_mode);
    match kind {
        FileType::Directory => {
            fs::mkdirat(to, name, Mode::RWXU)?;
            copy_folder(from, name, open(to, name, OFlags::PATH)?.as_fd(), depth + 1)?;
        }
        FileType::RegularFile => {
            let mut copy = open(to, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            let mut original = open(from, name, OFlags::RDONLY | OFlags::NONBLOCK)?;
            std::io::copy(&mut original, &mut copy)?;
        }
        FileType::Symlink => fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, to, name)?,
        FileType::Fifo => fs::mknodat(to, name, kind, mode, 0)?,
        // A device node from the image would gain a filesystem that allows it.
        _ => return Ok(()),
    }
    // The user namespace may not map that owner.
    let owned = super::chown(to, name, stat.st_uid, stat.st_gid);
    unless(&[libc::EINVAL], owned)?;
    if kind != FileType::Symlink {
        fs::chmodat(to, name, mode, AtFlags::empty())?;
    }
    Ok(())
}

fn open(folder: BorrowedFd, name: &CStr, flags: OFlags) -> Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::RUSR)?.into())
}
