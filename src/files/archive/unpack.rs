//! Unpacks an image's layers beneath one folder, through descriptors. No name or link leads out of it, no device or
//! extended attribute is made, and the bytes, the entries and the depth are bounded.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::pack::{NANOSECONDS, OPAQUE, Tree};
use super::{BLOCK, DEEPEST, MOST_ENTRIES, list};
use base::error::{Context, Result, bail, ensure, unless};
use base::input::MIB;
use base::units::show_size;
use linux::enforce::rootfs::Root;

const MOST_BYTES: u64 = 64 << 30;
/// What the `tar` crate may read for one entry's headers, all of which it keeps in memory.
const HEADERS: u64 = MIB;

/// Entries, each by its [`key`].
type Keys = BTreeSet<(u64, u64)>;

/// What an image's layers have made so far. The limits are for all of them together.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub bytes: u64,
    entries: u64,
}

pub struct Unpacker {
    root: Root,
    pub tree: Tree,
    keeps_owners: bool,
    room: u64,
    /// The blocks and the inodes that have to stay free.
    spared: (u64, u64),
    pub used: Usage,
    /// This layer's entries, since a whiteout hides only what lies in the lower ones.
    made: Keys,
}

/// Shows all that is read to a function, which may fail the read.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        (self.1)(&buffer[..count]).map(|()| count)
    }
}

impl Unpacker {
    /// It may fill half of the room that the folder's filesystem has.
    pub fn new(folder: OwnedFd, used: Usage) -> Result<Self> {
        let disk = rustix::fs::fstatvfs(&folder)?;
        Ok(Self {
            root: folder.into(),
            tree: Tree::Layer,
            keeps_owners: !linux::host::is_rootless(),
            room: MOST_BYTES.min(
                disk.f_bavail
                    .saturating_mul(disk.f_frsize)
                    .saturating_add(used.bytes)
                    / 2
                    / MIB
                    * MIB,
            ),
            spared: (disk.f_bavail / 2, disk.f_ffree / 2),
            used,
            made: BTreeSet::new(),
        })
    }

    /// Reads `stream` to its end, and returns its hash.
    pub fn unpack(&mut self, stream: impl Read) -> Result<Sha256> {
        let (allowed, mut hash) = (Cell::new(HEADERS), Sha256::new());
        let watch = |bytes: &[u8]| {
            hash.update(bytes);
            let left = allowed.get().checked_sub(bytes.len() as u64);
            allowed.set(left.ok_or_else(|| io::Error::other("an entry's headers are too long"))?);
            Ok(())
        };
        let mut archive = tar::Archive::new(Watched(stream, watch));
        self.made.clear();
        for entry in archive.entries()? {
            let mut entry = entry.context("read the archive")?;
            let path = entry.path()?.into_owned();
            self.used.bytes = self
                .used
                .bytes
                .saturating_add(entry.size())
                .saturating_add(BLOCK);
            self.used.entries += 1;
            if self.used.bytes > self.room {
                let room = show_size(self.room);
                bail!("it unpacks to more than the {room} that it may take here");
            }
            if self.used.entries > MOST_ENTRIES {
                bail!("it has more than {MOST_ENTRIES} entries");
            }
            allowed.set(entry.size() + HEADERS);
            let shown = || String::from_iter(path.to_string_lossy().chars().take(200));
            let added = self.add(&path, &mut entry);
            added.with_context(|| format!("unpack {:?}", shown()))?;
            io::copy(&mut entry, &mut io::sink())?;
            allowed.set(HEADERS);
        }
        let rest = io::copy(&mut archive.into_inner(), &mut io::sink());
        rest.map(|_| hash).context("read the end of the archive")
    }

    /// Opens the folder at `path`, and makes it if it is missing.
    fn make_folder(&mut self, path: &Path) -> Result<OwnedFd> {
        if let Ok(folder) = self.root.entry(path, false) {
            return Ok(folder);
        }
        // An archive need not name the folders that it makes, and with links one name can make any number.
        let folder = self.root.entry(path, true)?;
        let depth = self.depth(&folder)?;
        self.used.bytes += BLOCK * depth;
        self.used.entries += depth;
        let disk = rustix::fs::fstatvfs(&folder)?;
        ensure!(
            disk.f_bavail >= self.spared.0 && disk.f_ffree >= self.spared.1,
            "its folders take more than half of the room that is left here"
        );
        Ok(folder)
    }

    /// Through links, a short name can lead deeper than anything could remove again. That is an error.
    fn depth(&self, folder: &OwnedFd) -> Result<u64> {
        let top = rustix::fs::fstat(&self.root)?.st_ino;
        let mut upwards = PathBuf::from(".");
        for depth in 0..=2 * DEEPEST as u64 {
            if rustix::fs::statat(folder, &upwards, AtFlags::empty())?.st_ino == top {
                return Ok(depth);
            }
            upwards.push("..");
        }
        bail!("it lies too deep")
    }

    fn add(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        let Some((parent, name)) = split(path)?.filter(|_| !kind.is_pax_global_extensions()) else {
            return Ok(());
        };
        let folder = &self.make_folder(parent)?;
        let (mut is_opaque, mut nanoseconds) = (false, 0);
        if self.tree == Tree::Changes {
            for field in entry.pax_extensions()?.into_iter().flatten().flatten() {
                is_opaque |= field.key() == Ok(OPAQUE);
                let number = field
                    .value()
                    .ok()
                    .filter(|_| field.key() == Ok(NANOSECONDS));
                nanoseconds = number.and_then(|it| it.parse().ok()).unwrap_or(nanoseconds);
            }
        }
        match name
            .as_bytes()
            .strip_prefix(b".wh.")
            .filter(|_| self.tree == Tree::Layer)
        {
            Some(b".wh..opq") => return clear(folder, ".".as_ref(), &self.made),
            Some(b"" | b"." | b"..") => bail!("it is a whiteout of no file"),
            Some(hidden) => return remove(folder, OsStr::from_bytes(hidden), &self.made),
            None if kind.is_dir()
                && !is_opaque
                && kind_at(folder, name)?.is_some_and(FileType::is_dir) => {}
            None => remove(folder, name, &Keys::new())?,
        }
        let target = || entry.link_name()?.context("it links to nothing");
        match kind {
            EntryType::Directory => {
                self.depth(folder)?;
                let made = rustix::fs::mkdirat(folder, name, Mode::RWXU);
                unless(&[libc::EEXIST], made)?;
            }
            EntryType::Symlink => rustix::fs::symlinkat(&*target()?, folder, name)?,
            EntryType::Link => {
                let target = target()?;
                let (parent, known) = split(&target)?.context("it links to the top")?;
                let from = self.root.entry(parent, false)?;
                rustix::fs::linkat(from, known, folder, name, AtFlags::empty())?
            }
            EntryType::Fifo => rustix::fs::mknodat(folder, name, FileType::Fifo, Mode::RUSR, 0)?,
            EntryType::Regular | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = rustix::fs::openat(folder, name, flags, Mode::RUSR)?;
                let written = match self.tree {
                    Tree::Layer => io::copy(entry, &mut File::from(file))?,
                    Tree::Changes => write_with_holes(entry, &file.into())?,
                };
                ensure!(written == entry.size(), "the archive ends within it");
            }
            // A device is left out, and still replaces what was there.
            _ => return Ok(()),
        }
        self.made.insert(key(folder, name)?);
        match kind {
            EntryType::Link => Ok(()),
            _ => self.describe(folder, name, entry.header(), nanoseconds),
        }
    }

    /// Nobody else writes in the cache, so `name` is still what has just been made.
    fn describe(
        &self,
        folder: &OwnedFd,
        name: &OsStr,
        header: &tar::Header,
        tv_nsec: i64,
    ) -> Result<()> {
        let (kind, itself) = (header.entry_type(), AtFlags::SYMLINK_NOFOLLOW);
        if self.keeps_owners {
            let id = |id: u64| {
                let valid = u32::try_from(id).ok().filter(|&it| it < u32::MAX);
                valid.with_context(|| format!("{id} is no valid id"))
            };
            let uid = Uid::from_raw(id(header.uid()?)?);
            let gid = Gid::from_raw(id(header.gid()?)?);
            rustix::fs::chownat(folder, name, Some(uid), Some(gid), itself)?;
        }
        // An ordinary user has to be able to fill a folder, and to remove it again.
        let mode = match self.keeps_owners || self.tree == Tree::Changes {
            true => header.mode()? & 0o7777,
            false => header.mode()? & 0o1777 | if kind.is_dir() { 0o700 } else { 0o400 },
        };
        if !kind.is_symlink() {
            rustix::fs::chmodat(folder, name, Mode::from(mode), AtFlags::empty())?;
        }
        let tv_sec = header.mtime()?.try_into().unwrap_or(0);
        let times = Timestamps {
            last_access: Timespec { tv_sec, tv_nsec },
            last_modification: Timespec { tv_sec, tv_nsec },
        };
        Ok(rustix::fs::utimensat(folder, name, &times, itself)?)
    }
}

/// A block of zeros takes no room, so that changes take no more here than where they were made. Returns the size.
fn write_with_holes(entry: &mut tar::Entry<impl Read>, file: &File) -> io::Result<u64> {
    let (mut piece, mut size) = (Vec::with_capacity(entry.size().min(MIB) as usize), 0);
    let is_empty = |block: &[u8]| *block == [0; BLOCK as usize][..block.len()];
    while entry.by_ref().take(MIB).read_to_end(&mut piece)? > 0 {
        let (blocks, mut start) = (
            Vec::from_iter(piece.chunks(BLOCK as usize).map(is_empty)),
            0,
        );
        for run in blocks.chunk_by(|a, b| a == b) {
            let end = piece.len().min(start + run.len() * BLOCK as usize);
            if !run[0] {
                file.write_all_at(&piece[start..end], size + start as u64)?;
            }
            start = end;
        }
        size += piece.len() as u64;
        piece.clear();
    }
    file.set_len(size).map(|()| size)
}

/// The folder that holds `path`, and its name there. The top has none.
fn split(path: &Path) -> Result<Option<(&Path, &OsStr)>> {
    let climbs = path.components().any(|it| it == Component::ParentDir);
    ensure!(!climbs, "its name has .. in it");
    let is_shallow = path.components().count() <= DEEPEST;
    ensure!(is_shallow, "it lies more than {DEEPEST} folders deep");
    Ok(path.parent().zip(path.file_name()))
}

/// The inode of its folder, and a hash of its name. Its own inode would stand for each of its hard links too.
fn key(folder: &OwnedFd, name: &OsStr) -> Result<(u64, u64)> {
    let name = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
    Ok((rustix::fs::fstat(folder)?.st_ino, name))
}

fn kind_at(folder: &OwnedFd, name: &OsStr) -> Result<Option<FileType>> {
    let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
    Ok(unless(&[libc::ENOENT], found)?.map(|it| FileType::from_raw_mode(it.st_mode)))
}

/// Removes all in the folder `name` but what is `kept`.
fn clear(parent: &OwnedFd, name: &OsStr, kept: &Keys) -> Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = rustix::fs::openat(parent, name, flags, Mode::empty())?;
    (list(&folder)?.iter()).try_for_each(|(name, _)| remove(&folder, name, kept))
}

/// Removes all at `name` but what is `kept`, since a whiteout may come after its layer's own entries.
fn remove(folder: &OwnedFd, name: &OsStr, kept: &Keys) -> Result<()> {
    let flags = match kind_at(folder, name)? {
        None => return Ok(()),
        Some(FileType::Directory) => clear(folder, name, kept).map(|()| AtFlags::REMOVEDIR)?,
        Some(_) => AtFlags::empty(),
    };
    if kept.contains(&key(folder, name)?) {
        return Ok(());
    }
    // A layer need not name the folders of its files.
    let removed = rustix::fs::unlinkat(folder, name, flags);
    unless(&[libc::ENOTEMPTY], removed).map(drop)
}
