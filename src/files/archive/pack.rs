//! Writes a tree that a workload has made as a tar archive. It follows no link, opens only files and folders, and its
//! bytes, entries and depth are bounded.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use tar::{Builder, EntryType, Header};

use super::{BLOCK, DEEPEST, MOST_ENTRIES, list};
use base::error::{Context, Result, ensure, unless};
use base::units::show_size;

/// In an entry's extended header: the folder hides what lower layers have in it, and the nanoseconds of its time.
pub(super) const OPAQUE: &str = "STOCKADE.opaque";
pub(super) const NANOSECONDS: &str = "STOCKADE.nanoseconds";

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Tree {
    /// An image's layer, in which a name that starts with `.wh.` is a whiteout.
    Layer,
    /// An overlay's upper folder, in which a device is a whiteout and every name is a name.
    Changes,
}

struct Packer<W: Write> {
    archive: Builder<W>,
    tree: Tree,
    is_users: bool,
    most: u64,
    bytes: u64,
    entries: u64,
    /// The first path of each file that has several.
    linked: BTreeMap<(u64, u64), PathBuf>,
}

/// `is_users` is whether an ordinary user stores the tree, and `most` bounds the archive's size. Sockets and extended attributes are left out, and a hole becomes zeros.
pub fn write(top: &Path, tree: Tree, is_users: bool, most: u64, output: impl Write) -> Result<()> {
    let mut packer = Packer {
        archive: Builder::new(output),
        tree,
        is_users,
        most,
        bytes: 0,
        entries: 0,
        linked: BTreeMap::new(),
    };
    packer.add_all(&File::open(top)?.into(), "".as_ref(), 1)?;
    Ok(packer.archive.into_inner()?.flush()?)
}

fn is_opaque(folder: &OwnedFd, is_users: bool) -> bool {
    let says_so = |name| {
        let mut value = [0; 1];
        rustix::fs::fgetxattr(folder, name, &mut value).is_ok() && value == *b"y"
    };
    // A workload can set the second, which counts only in an ordinary user's overlay.
    says_so(match is_users {
        true => "user.overlay.opaque",
        false => "trusted.overlay.opaque",
    })
}

impl<W: Write> Packer<W> {
    fn add_all(&mut self, folder: &OwnedFd, path: &Path, depth: usize) -> Result<()> {
        for (name, _) in list(folder)? {
            let path = path.join(&name);
            let shown = || {
                format!(
                    "pack {:?}",
                    String::from_iter(path.to_string_lossy().chars().take(200))
                )
            };
            if let Some((inner, found)) =
                self.add(folder, &name, &path, depth).with_context(shown)?
            {
                self.add_all(&inner, &path, depth + 1)?;
                // Filling a folder changes its time, so it comes again.
                if self.tree == Tree::Changes {
                    self.append(
                        EntryType::Directory,
                        &path,
                        &found,
                        false,
                        None,
                        io::empty(),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Returns a folder, whose contents come next.
    fn add(
        &mut self,
        folder: &OwnedFd,
        name: &OsStr,
        path: &Path,
        depth: usize,
    ) -> Result<Option<(OwnedFd, Stat)>> {
        let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        let Some(found) = unless(&[libc::ENOENT], found)? else {
            return Ok(None);
        };
        self.entries += 1;
        ensure!(
            self.entries <= MOST_ENTRIES,
            "there are more than {MOST_ENTRIES} entries"
        );
        ensure!(depth <= DEEPEST, "it lies more than {DEEPEST} folders deep");
        ensure!(
            self.tree == Tree::Changes || !name.as_bytes().starts_with(b".wh."),
            "an image takes that name for a deleted file"
        );
        let open = |flags| {
            let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::openat(folder, name, flags, Mode::empty())
        };
        let nothing = io::empty();
        match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory => {
                let inner = open(OFlags::DIRECTORY)?;
                let hides = self.tree == Tree::Changes && is_opaque(&inner, self.is_users);
                self.append(EntryType::Directory, path, &found, hides, None, nothing)?;
                return Ok(Some((inner, found)));
            }
            FileType::RegularFile => match self.first_path(&found, path) {
                Some(first) => {
                    self.append(EntryType::Link, path, &found, false, Some(&first), nothing)?
                }
                None => {
                    // A file that shrinks meanwhile must not shift the entries after it.
                    let data = File::from(open(OFlags::RDONLY)?).chain(io::repeat(0));
                    let data = data.take(found.st_size.unsigned_abs());
                    let size = data.limit().clamp(1, 1 << 18) as usize;
                    let data = io::BufReader::with_capacity(size, data);
                    self.append(EntryType::Regular, path, &found, false, None, data)?
                }
            },
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                self.append(
                    EntryType::Symlink,
                    path,
                    &found,
                    false,
                    Some(target),
                    nothing,
                )?
            }
            FileType::Fifo => self.append(EntryType::Fifo, path, &found, false, None, nothing)?,
            // What replaces a file of a lower layer has to hide it, even if it is left out.
            _ if self.tree == Tree::Changes => {
                self.append(EntryType::Char, path, &found, false, None, nothing)?
            }
            _ => {}
        }
        Ok(None)
    }

    fn first_path(&mut self, found: &Stat, path: &Path) -> Option<PathBuf> {
        match self.linked.entry((found.st_dev, found.st_ino)) {
            Entry::Occupied(first) => Some(first.get().clone()),
            Entry::Vacant(place) => (found.st_nlink > 1)
                .then(|| place.insert(path.into()))
                .and(None),
        }
    }

    fn append(
        &mut self,
        kind: EntryType,
        path: &Path,
        found: &Stat,
        is_opaque: bool,
        target: Option<&Path>,
        data: impl Read,
    ) -> Result<()> {
        let size = if kind.is_file() {
            found.st_size.unsigned_abs()
        } else {
            0
        };
        self.bytes = self.bytes.saturating_add(size).saturating_add(BLOCK);
        ensure!(
            self.bytes <= self.most,
            "the files take more than the {} that there is room for",
            show_size(self.most)
        );
        let nanoseconds = found.st_mtime_nsec.to_string();
        // The crate would tidy a link's target, as by dropping a slash.
        let more = [
            (self.tree == Tree::Changes).then_some((NANOSECONDS, nanoseconds.as_bytes())),
            is_opaque.then_some((OPAQUE, &b"y"[..])),
            target.map(|it| ("linkpath", it.as_os_str().as_bytes())),
        ];
        self.archive
            .append_pax_extensions(more.into_iter().flatten())?;
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(found.st_mode & 0o7777);
        // An ordinary user's files all have one owner, who is root in an image.
        let own = |id: u32| {
            if self.is_users { 0 } else { id.into() }
        };
        header.set_uid(own(found.st_uid));
        header.set_gid(own(found.st_gid));
        header.set_mtime(found.st_mtime.try_into().unwrap_or(0));
        Ok(self.archive.append_data(&mut header, path, data)?)
    }
}
