//! Puts a file under its name in one step, so that the name has the old file or the whole new one.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::OnceLock;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use rustix::mount::OpenTreeFlags;

use base::error::{Result, unless};
use base::fd;
use linux::host;

static OWN_DESCRIPTORS: OnceLock<OwnedFd> = OnceLock::new();

/// An unnamed file gets its name through `/proc/self/fd`. This keeps that folder for a process that is about to
/// enter a jail, as a mount by itself, from which `..` leads nowhere.
pub(super) fn do_without_proc() -> Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let folder = rustix::mount::open_tree(CWD, "/proc/self/fd", flags)?;
    OWN_DESCRIPTORS.get_or_init(|| folder);
    Ok(())
}

/// A folder, and what its earlier drafts have shown. Under gVisor a copy's time is that of its system calls.
pub(super) struct Place {
    folder: OwnedFd,
    /// The number in the last draft's name, if its drafts need one.
    number: Cell<Option<u64>>,
    /// The bits of a new file's mode that neither the umask nor a default ACL has taken away.
    unmasked: Cell<u32>,
}

impl Place {
    pub fn new(folder: OwnedFd) -> Rc<Self> {
        Rc::new(Self {
            folder,
            number: Cell::new(None),
            unmasked: Cell::new(0),
        })
    }
}

impl AsFd for Place {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

/// A file that is still being written. Dropping it removes it.
pub struct Draft {
    pub file: File,
    folder: Rc<Place>,
    /// Only where a file can't be without one, as under gVisor or on NFS.
    name: Option<OsString>,
}

impl Draft {
    /// The umask applies to `mode`.
    pub fn new(folder: OwnedFd, mode: u32) -> Result<Self> {
        Self::within(&Place::new(folder), mode)
    }

    pub(super) fn within(folder: &Rc<Place>, mode: u32) -> Result<Self> {
        let open = |name: &OsStr, flags| {
            let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
            rustix::fs::openat(folder, name, flags, Mode::from(mode))
        };
        let last = folder.number.get();
        let unnamed = last.is_none().then(|| open(".".as_ref(), OFlags::TMPFILE));
        let (file, name) = match unnamed {
            None | Some(Err(Errno::OPNOTSUPP | Errno::ISDIR)) => {
                let number = last.map_or_else(random_number, |it| Ok(it.wrapping_add(1)))?;
                folder.number.set(Some(number));
                let name = spare_name(number);
                (open(&name, OFlags::CREATE | OFlags::EXCL)?, Some(name))
            }
            Some(file) => (file?, None),
        };
        let (file, folder) = (file.into(), folder.clone());
        Ok(Self { file, folder, name })
    }

    /// Whether it got all of the `mode` that it was made with.
    pub(super) fn has_mode(&self, mode: u32) -> Result<bool> {
        let unmasked = &self.folder.unmasked;
        if mode & !unmasked.get() != 0 {
            if rustix::fs::fstat(&self.file)?.st_mode & 0o7777 != mode {
                return Ok(false);
            }
            unmasked.set(unmasked.get() | mode);
        }
        Ok(true)
    }

    /// It takes the place of whatever has that name in its folder, unless that is a folder.
    pub fn publish(&mut self, name: &OsStr) -> Result<()> {
        let folder = self.folder.as_fd();
        let Some(own) = &self.name else {
            let (from, path) = match OWN_DESCRIPTORS.get() {
                Some(list) => (list.as_fd(), self.file.as_raw_fd().to_string()),
                None => (CWD, fd::path(&self.file)),
            };
            return replace(folder, name, |name| {
                rustix::fs::linkat(from, &path, folder, name, AtFlags::SYMLINK_FOLLOW)
            });
        };
        rustix::fs::renameat_with(folder, own, folder, name, RenameFlags::empty())?;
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
    let spare = spare_name(random_number()?);
    make(&spare)?;
    let renamed = rustix::fs::renameat_with(folder, &spare, folder, name, RenameFlags::empty());
    // It is also still there if both names are links to one file.
    let removed = rustix::fs::unlinkat(folder, &spare, AtFlags::empty());
    renamed?;
    unless(&[libc::ENOENT], removed).map(drop)
}

fn random_number() -> Result<u64> {
    host::random().map(u64::from_ne_bytes)
}

fn spare_name(number: u64) -> OsString {
    format!(".stockade-{number:016x}").into()
}
