//! Unpacks an image's layers beneath one folder, through descriptors. No name or link leads out of it, no device or
//! extended attribute is made, and the bytes, the entries and the depth are bounded.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use tar::EntryType;

use base::error::{Context, Result, bail, ensure, unless};
use base::fd;
use base::input::{self, MIB};
use base::units::show_size;
use linux::enforce::rootfs::Root;

const MOST_BYTES: u64 = 64 << 30;
pub(super) const MOST_ENTRIES: u64 = 2_000_000;
pub(super) const DEEPEST: usize = 256;
/// What the `tar` crate may read for one entry's headers, all of which it keeps in memory.
const HEADERS: u64 = MIB;
/// What each entry counts for beside its contents.
pub(super) const BLOCK: u64 = 4096;

pub struct Unpacker {
    root: Root,
    keeps_owners: bool,
    room: u64,
    /// The blocks and the inodes that have to stay free.
    spared: (u64, u64),
    pub used: u64,
    entries: u64,
    /// The `key` of each entry of this layer, since a whiteout hides only what lies in the lower ones.
    made: BTreeSet<(u64, u64)>,
}

/// Fails once it has given what it was allowed.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.set(
            self.1
                .get()
                .checked_sub(count as u64)
                .ok_or_else(|| io::Error::other("an entry's headers are too long"))?,
        );
        Ok(count)
    }
}

impl Unpacker {
    /// It may fill half of the room that the folder's filesystem has.
    pub fn new(folder: OwnedFd) -> Result<Self> {
        let disk = rustix::fs::fstatvfs(&folder)?;
        Ok(Self {
            root: folder.into(),
            keeps_owners: !linux::host::is_rootless(),
            room: MOST_BYTES.min(disk.f_bavail.saturating_mul(disk.f_frsize) / 2 / MIB * MIB),
            spared: (disk.f_bavail / 2, disk.f_ffree / 2),
            used: 0,
            entries: 0,
            made: BTreeSet::new(),
        })
    }

    /// Reads `stream` to its end.
    pub fn unpack(&mut self, stream: impl Read) -> Result<()> {
        let allowed = Cell::new(HEADERS);
        let mut archive = tar::Archive::new(Metered(stream, &allowed));
        self.made.clear();
        for entry in archive.entries()? {
            let mut entry = entry.context("read the archive")?;
            let path = entry.path()?.into_owned();
            self.used = self.used.saturating_add(entry.size()).saturating_add(BLOCK);
            self.entries += 1;
            ensure!(
                self.used <= self.room,
                "it unpacks to more than the {} that it may take here",
                show_size(self.room)
            );
            ensure!(
                self.entries <= MOST_ENTRIES,
                "it has more than {MOST_ENTRIES} entries"
            );
            allowed.set(entry.size() + HEADERS);
            self.add(&path, &mut entry).with_context(|| {
                format!(
                    "unpack {:?}",
                    String::from_iter(path.to_string_lossy().chars().take(200))
                )
            })?;
            io::copy(&mut entry, &mut io::sink())?;
            allowed.set(HEADERS);
        }
        io::copy(&mut archive.into_inner(), &mut io::sink())
            .map(drop)
            .context("read the end of the archive")
    }

    /// The folder that holds `path`, and its name there. The top has none.
    fn place<'a>(&mut self, path: &'a Path, makes: bool) -> Result<Option<(OwnedFd, &'a OsStr)>> {
        ensure!(
            path.components().all(|it| it != Component::ParentDir),
            "its name has .. in it"
        );
        ensure!(
            path.components().count() <= DEEPEST,
            "it lies more than {DEEPEST} folders deep"
        );
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Ok(None);
        };
        let (folder, is_new) = match self.root.entry(parent, false) {
            Err(_) if makes => (self.root.entry(parent, true)?, true),
            found => (found?, false),
        };
        let depth = fs::read_link(fd::path(&folder))?.components().count();
        if is_new {
            // An archive need not name the folders that it makes, and with links one name can make any number.
            self.used += BLOCK * depth as u64;
            self.entries += depth as u64;
            let disk = rustix::fs::fstatvfs(&folder)?;
            ensure!(
                disk.f_bavail >= self.spared.0 && disk.f_ffree >= self.spared.1,
                "its folders take more than half of the room that is left here"
            );
        }
        // Through links, a short name can lead deeper than anything could remove again.
        ensure!(depth <= 2 * DEEPEST, "it lies too deep");
        Ok(Some((folder, name)))
    }

    fn add(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        let is_wanted = kind.is_file()
            || kind.is_dir()
            || kind.is_symlink()
            || kind.is_hard_link()
            || kind.is_gnu_sparse()
            || kind.is_fifo();
        let Some((folder, name)) = self
            .place(path, true)?
            .filter(|_| !kind.is_pax_global_extensions())
        else {
            return Ok(());
        };
        let at = Path::new(&fd::path(&folder)).join(name);
        match name.as_bytes().strip_prefix(b".wh.") {
            Some(b".wh..opq") => return self.make_opaque(fd::path(&folder).as_ref()),
            Some(b"" | b"." | b"..") => bail!("it is a whiteout of no file"),
            Some(hidden) => return self.hide(&at.with_file_name(OsStr::from_bytes(hidden))),
            // A device is left out, and still replaces what was there.
            None if !is_wanted => return remove(&at),
            None => {}
        }
        let is_folder = at.symlink_metadata().is_ok_and(|it| it.is_dir());
        if !(is_folder && kind.is_dir()) {
            remove(&at)?;
        }
        let target = || {
            entry
                .link_name()?
                .map(PathBuf::from)
                .context("it links to nothing")
        };
        match kind {
            EntryType::Directory => drop(unless(
                &[libc::EEXIST],
                rustix::fs::mkdirat(&folder, name, Mode::RWXU),
            )?),
            EntryType::Symlink => rustix::fs::symlinkat(target()?, &folder, name)?,
            EntryType::Link => {
                let target = target()?;
                let (from, known) = self.place(&target, false)?.context("it links to the top")?;
                rustix::fs::linkat(from, known, &folder, name, AtFlags::empty())?
            }
            EntryType::Fifo => rustix::fs::mknodat(&folder, name, FileType::Fifo, Mode::RUSR, 0)?,
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let written = io::copy(
                    entry,
                    &mut File::from(rustix::fs::openat(&folder, name, flags, Mode::RUSR)?),
                )?;
                ensure!(written == entry.size(), "the archive ends within it");
            }
        }
        // Whoever else can write in the folder may have put a link there since.
        let made = rustix::fs::openat(
            &folder,
            name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        self.made.insert(key(&at)?);
        if kind.is_hard_link() {
            Ok(())
        } else {
            self.describe(&made, entry.header())
        }
    }

    fn describe(&self, made: &OwnedFd, header: &tar::Header) -> Result<()> {
        if self.keeps_owners {
            let id = |id: u64| {
                u32::try_from(id)
                    .ok()
                    .filter(|&it| it < u32::MAX)
                    .with_context(|| format!("{id} is no valid id"))
            };
            let uid = Uid::from_raw(id(header.uid()?)?);
            let gid = Gid::from_raw(id(header.gid()?)?);
            rustix::fs::chownat(made, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        }
        let kind = fd::kind(made.as_fd())?;
        if kind.is_symlink() {
            return Ok(());
        }
        // An ordinary user has to be able to fill a folder, and to remove it again.
        let mode = match self.keeps_owners {
            true => header.mode()? & 0o7777,
            false => header.mode()? & 0o1777 | if kind.is_dir() { 0o700 } else { 0o400 },
        };
        rustix::fs::chmod(fd::path(made), Mode::from(mode))?;
        let time = Timespec {
            tv_sec: header.mtime()?.try_into().unwrap_or(0),
            tv_nsec: 0,
        };
        Ok(rustix::fs::utimensat(
            rustix::fs::CWD,
            fd::path(made),
            &Timestamps {
                last_access: time,
                last_modification: time,
            },
            AtFlags::empty(),
        )?)
    }

    fn make_opaque(&self, folder: &Path) -> Result<()> {
        input::list(folder)?.iter().try_for_each(|it| self.hide(it))
    }

    /// Removes what the lower layers have at `path`. A whiteout may come before or after this layer's own entries.
    fn hide(&self, path: &Path) -> Result<()> {
        let Some(found) = unless(&[libc::ENOENT], path.symlink_metadata())? else {
            return Ok(());
        };
        if found.is_dir() {
            self.make_opaque(path)?;
        }
        match (self.made.contains(&key(path)?), found.is_dir()) {
            (true, _) => Ok(()),
            // A layer need not name the folders of its files.
            (false, true) => unless(&[libc::ENOTEMPTY], fs::remove_dir(path)).map(drop),
            (false, false) => Ok(fs::remove_file(path)?),
        }
    }
}

/// The inode of its folder, and a hash of its name. Its own inode would stand for each of its hard links too.
fn key(path: &Path) -> Result<(u64, u64)> {
    let name = BuildHasherDefault::<DefaultHasher>::default().hash_one(path.file_name());
    Ok((rustix::fs::stat(path.with_file_name("."))?.st_ino, name))
}

/// Follows no link at the end of `path`.
fn remove(path: &Path) -> Result<()> {
    match unless(&[libc::ENOENT], path.symlink_metadata())? {
        Some(found) if found.is_dir() => Ok(fs::remove_dir_all(path)?),
        Some(_) => Ok(fs::remove_file(path)?),
        None => Ok(()),
    }
}
