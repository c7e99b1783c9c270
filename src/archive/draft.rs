//! Puts a file under its name in one step, so that the name has the old file or the whole new one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Result, unless};
use crate::{fd, host};

/// A file that is still being written. Dropping it removes it.
pub struct Draft {
    pub file: File,
    folder: OwnedFd,
    /// Only where a file can't be without one, as under gVisor or on NFS.
    name: Option<OsString>,
}

impl Draft {
    /// The umask applies to `mode`.
    pub fn new(folder: impl AsFd, mode: u32) -> Result<Self> {
        let folder = folder.as_fd().try_clone_to_owned()?;
        let open = |name: &OsStr, flags| {
            let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
            rustix::fs::openat(&folder, name, flags, Mode::from(mode))
        };
        let (file, name) = match open(".".as_ref(), OFlags::TMPFILE) {
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
                let name = spare_name()?;
                (open(&name, OFlags::CREATE | OFlags::EXCL)?, Some(name))
            }
            file => (file?, None),
        };
        Ok(Self {
            file: file.into(),
            folder,
            name,
        })
    }

    /// It takes the place of whatever has that name in its folder, unless that is a folder.
    pub fn publish(&mut self, name: &OsStr) -> Result<()> {
        let folder = self.folder.as_fd();
        let Some(own) = &self.name else {
            let path = fd::path(&self.file);
            return replace(folder, name, |name| {
                rustix::fs::linkat(CWD, &path, folder, name, AtFlags::SYMLINK_FOLLOW)
            });
        };
        rustix::fs::renameat(folder, own, folder, name)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // Whatever keeps it from going has failed the write too, and is reported there.
            let _ = rustix::fs::unlinkat(&self.folder, name, AtFlags::empty());
        }
    }
}

/// Has `make` make something under `name`. If that is taken, it makes it under another, which is then renamed.
pub(super) fn replace(
    folder: BorrowedFd,
    name: &OsStr,
    make: impl Fn(&OsStr) -> Result<(), Errno>,
) -> Result<()> {
    if unless(&[libc::EEXIST], make(name))?.is_some() {
        return Ok(());
    }
    let spare = spare_name()?;
    make(&spare)?;
    let renamed = rustix::fs::renameat(folder, &spare, folder, name);
    // It is also still there if both names are links to one file.
    let removed = rustix::fs::unlinkat(folder, &spare, AtFlags::empty());
    renamed?;
    unless(&[libc::ENOENT], removed).map(drop)
}

fn spare_name() -> Result<OsString> {
    Ok(format!(".stockade-{:016x}", u64::from_ne_bytes(host::random()?)).into())
}
