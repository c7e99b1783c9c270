//! Writes a copy beneath one target, a name at a time and through descriptors. On the host no name or link leads out
//! of it, and the bytes, the entries and the depth are bounded.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use super::incoming::{Incoming, set_time};
use super::{Entry, Kind, Side, Sink, Skipped, Target, means_folder, skip};
use crate::archive::draft::{Place, replace};
use crate::archive::{BLOCK, DEEPEST, MOST_ENTRIES};
use crate::jail::Linker;
use base::error::{Context, Result, bail, ensure, unless};
use base::fd::MOST_LINKS;

pub const AS_FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Receiver<'a> {
    target: Target,
    side: Side,
    link: Linker<'a>,
    skipped: Skipped<'a>,
    /// From the target down to the folder that is being filled.
    folders: Vec<Folder>,
    /// The file that is being written, unless it has failed.
    file: Option<(PathBuf, Incoming)>,
    entries: u64,
    room: Room,
    /// Whether a hard link to the present entry may follow.
    is_shared: bool,
    /// The files that it has written and may link to. A link to any other could carry it into a workspace.
    shared: BTreeSet<(u64, u64)>,
}

/// It gets its mode and its time once it is full.
struct Folder {
    entry: Entry,
    /// With none it could not be made, and what it holds is dropped.
    handle: Option<Rc<Place>>,
}

/// Counts the blocks that a copy takes.
pub struct Room {
    left: u64,
    /// Where in the present file the last write ended.
    position: u64,
}

impl Room {
    fn of(left: u64) -> Self {
        Self { left, position: 0 }
    }

    pub fn half_of(file: impl AsFd) -> Result<Self> {
        Ok(Self::of(linux::host::room(file)? / 2))
    }

    fn take(&mut self, bytes: u64) -> Result<()> {
        self.left = (self.left.checked_sub(bytes))
            .context("it is larger than half of the room that is left there")?;
        Ok(())
    }

    pub fn take_for(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let end = offset.checked_add(bytes.len() as u64);
        let end = (end.filter(|_| offset >= self.position))
            .context("a file of the copy is out of order")?;
        if !bytes.is_empty() {
            // A byte between two holes takes a whole block.
            let first = (offset / BLOCK).max(self.position.div_ceil(BLOCK));
            self.take((end.div_ceil(BLOCK) - first) * BLOCK)?;
            self.position = end;
        }
        Ok(())
    }
}

impl<'a> Receiver<'a> {
    pub fn inside(target: Target, skipped: Skipped<'a>) -> Self {
        let link: Linker = &|folder, name, target| {
            replace(folder, name, |it| rustix::fs::symlinkat(target, folder, it))
        };
        let mut receiver = Self::on_host(target, link, skipped);
        receiver.side = Side::Inside;
        receiver
    }

    /// It takes only a folder.
    pub(super) fn on_host(target: Target, link: Linker<'a>, skipped: Skipped<'a>) -> Self {
        Self {
            target,
            side: Side::Host,
            link,
            skipped,
            folders: Vec::new(),
            file: None,
            entries: 0,
            room: Room::of(u64::MAX),
            is_shared: false,
            shared: BTreeSet::new(),
        }
    }

    fn begin_top(&mut self, entry: &Entry) -> Result<()> {
        ensure!(entry.path.is_empty(), "the copy lacks its first entry");
        let (path, is_inside) = (self.target.path(), self.side == Side::Inside);
        if is_inside && let Some(parent) = path.parent().filter(|it| !it.exists()) {
            fs::create_dir_all(parent)?;
        }
        match entry.kind {
            Kind::File(_) if is_inside => {
                let (folder, name) = find_file(path.into())?;
                let file = Incoming::new(&Place::new(folder), &name, entry, self.side)?;
                self.file = Some((PathBuf::new(), file));
            }
            Kind::Folder => {
                make_folder(CWD, path.as_ref(), first_mode(entry))?;
                let folder = rustix::fs::openat(CWD, path, AS_FOLDER, Mode::empty())?;
                if !is_inside {
                    self.room = Room::half_of(&folder)?;
                }
                let mut top = entry.clone();
                if self.target.keeps_mode {
                    (top.mode, top.modified) = (None, None);
                }
                self.enter(top, Some(folder));
            }
            _ => bail!("the copy is neither a file nor a folder"),
        }
        Ok(())
    }

    /// Returns the folder that it has made, if it is one.
    fn add(&mut self, entry: &Entry, name: &OsStr) -> Result<Option<OwnedFd>> {
        let Some(place) = self.folders.last().and_then(|it| it.handle.as_ref()) else {
            return Ok(None);
        };
        let parent = place.as_fd();
        match &entry.kind {
            Kind::Folder => return self.add_folder(parent, name, entry).map(Some),
            Kind::File(_) => {
                let file = Incoming::new(place, name, entry, self.side)?;
                self.file = Some((entry.path.clone().into(), file));
            }
            Kind::Link(target) => {
                (self.link)(parent, name, target)?;
                set_time(parent, name, entry.modified)?;
                self.remember(name)?;
            }
            Kind::HardLink(first) => {
                let (from, known) = self.find_earlier(first.as_ref())?;
                replace(parent, name, |it| {
                    rustix::fs::linkat(&from, known, parent, it, AtFlags::empty())
                })?;
            }
        }
        Ok(None)
    }

    fn add_folder(&self, parent: BorrowedFd, name: &OsStr, entry: &Entry) -> Result<OwnedFd> {
        make_folder(parent, name, first_mode(entry))?;
        match self.open_folder(parent, name, entry.path.as_ref()) {
            // An earlier copy may have left a link there.
            Err(error) if self.side == Side::Host && error.errno() == Some(libc::ENOTDIR) => {
                rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
                make_folder(parent, name, first_mode(entry))?;
                self.open_folder(parent, name, entry.path.as_ref())
            }
            opened => opened,
        }
    }

    /// Inside, it follows a link that stays beneath the target, such as `/lib` in a copy to `/`.
    fn open_folder(&self, parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<OwnedFd> {
        let open = |flags| rustix::fs::openat(parent, name, AS_FOLDER | flags, Mode::empty());
        let is_beneath = |top: PathBuf| {
            let real = top.join(path).canonicalize();
            real.is_ok_and(|it| it.starts_with(top))
        };
        let stays_beneath = || self.target.path().canonicalize().is_ok_and(is_beneath);
        Ok(match open(OFlags::NOFOLLOW) {
            Err(_) if self.side == Side::Inside && stays_beneath() => open(OFlags::empty()),
            opened => opened,
        }?)
    }

    /// The folder and the name of an entry that has been written.
    fn find_earlier<'p>(&self, path: &'p Path) -> Result<(OwnedFd, &'p OsStr)> {
        let (parent, name) = split(path)?;
        let top = self.folders.first().and_then(|it| it.handle.as_ref());
        let top = top.context("the copy has no folder")?;
        let mut folder = top.as_fd().try_clone_to_owned()?;
        let mut walked = PathBuf::new();
        for part in parent {
            walked.push(part);
            folder = self.open_folder(folder.as_fd(), part, &walked)?;
        }
        let is_own = identify(folder.as_fd(), name).is_ok_and(|it| self.shared.contains(&it));
        ensure!(is_own, "it is a hard link to a file that was not copied");
        Ok((folder, name))
    }

    /// Notes the entry that has just got its name.
    fn remember(&mut self, name: &OsStr) -> Result<()> {
        let parent = self.folders.last().and_then(|it| it.handle.as_ref());
        if let Some(parent) = parent.filter(|_| self.is_shared) {
            self.shared.insert(identify(parent.as_fd(), name)?);
        }
        Ok(())
    }

    fn enter(&mut self, entry: Entry, handle: Option<OwnedFd>) {
        // An earlier copy may have left it read-only. If it stays so, each entry says that.
        if let (Some(handle), Some(_)) = (&handle, entry.mode)
            && let Ok(found) = rustix::fs::fstat(handle)
            && found.st_mode & 0o700 != 0o700
        {
            let _ = set_mode(handle.as_fd(), found.st_mode | 0o700);
        }
        let handle = handle.map(Place::new);
        self.folders.push(Folder { entry, handle });
    }

    fn leave_to(&mut self, depth: usize) {
        while self.folders.len() > depth
            && let Some(Folder { entry, handle }) = self.folders.pop()
        {
            let Some(handle) = handle.as_ref().map(AsFd::as_fd) else {
                continue;
            };
            let described = set_time(handle, ".".as_ref(), entry.modified)
                .and_then(|()| entry.mode.map_or(Ok(()), |it| set_mode(handle, it)));
            // It was there already, and is another user's or on a read-only mount.
            if let Err(cause) = unless(&[libc::EPERM, libc::EROFS], described) {
                skip(self.skipped, entry.path.as_ref(), cause);
            }
        }
    }

    /// The failure of an entry within a folder does not end the copy.
    fn settle(&mut self, path: PathBuf, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(cause) if !self.folders.is_empty() => {
                skip(self.skipped, &path, cause);
                Ok(())
            }
            outcome => outcome,
        }
    }
}

impl Sink for Receiver<'_> {
    fn begin(&mut self, entry: &Entry) -> Result<()> {
        ensure!(self.file.is_none(), "a file of the copy has no end");
        self.entries += 1;
        self.room.position = 0;
        self.is_shared = entry.is_shared;
        if self.entries == 1 {
            return self.begin_top(entry);
        }
        let is_few_enough = self.entries <= MOST_ENTRIES || self.side == Side::Inside;
        ensure!(is_few_enough, "it has more than {MOST_ENTRIES} entries");
        self.room.take(BLOCK)?;
        let (parent, name) = split(entry.path.as_ref())?;
        let depth = parent.components().count();
        let folder = self.folders.get(depth);
        let is_within = folder.is_some_and(|it| Path::new(&it.entry.path) == parent);
        ensure!(is_within, "the copy has an entry outside its folder");
        self.leave_to(depth + 1);
        let (handle, outcome) = match self.add(entry, name) {
            Ok(handle) => (handle, Ok(())),
            Err(cause) => (None, Err(cause)),
        };
        if matches!(entry.kind, Kind::Folder) {
            self.enter(entry.clone(), handle);
        }
        self.settle(entry.path.clone().into(), outcome)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.room.take_for(offset, bytes)?;
        if let Some((path, mut file)) = self.file.take() {
            match file.write(offset, bytes) {
                Ok(()) => self.file = Some((path, file)),
                failed => self.settle(path, failed)?,
            }
        }
        Ok(())
    }

    fn end(&mut self, size: Option<u64>) -> Result<()> {
        match (self.file.take(), size) {
            (Some((path, file)), Some(size)) => {
                let name = path.file_name().unwrap_or_default();
                let published = file.publish(size).and_then(|()| self.remember(name));
                self.settle(path, published)
            }
            // Whoever gave it up has said why.
            _ => Ok(()),
        }
    }

    fn finish(&mut self) -> Result<()> {
        let is_whole = self.entries > 0 && self.file.is_none();
        ensure!(is_whole, "the copy has ended too soon");
        self.leave_to(0);
        Ok(())
    }
}

impl Drop for Receiver<'_> {
    /// The folders of a copy that was cut short get their modes too.
    fn drop(&mut self) {
        self.file = None;
        self.leave_to(0);
    }
}

/// The folder and the name that a single file goes to, behind any links.
fn find_file(mut path: PathBuf) -> Result<(OwnedFd, OsString)> {
    for _ in 0..MOST_LINKS {
        let name = path.file_name().filter(|_| !means_folder(&path));
        let name = name.ok_or(Errno::ISDIR)?.to_owned();
        let parent = Path::new(".").join(path.parent().unwrap_or(&path));
        match path.read_link() {
            Ok(target) => path = parent.join(target),
            Err(_) => return Ok((rustix::fs::open(parent, AS_FOLDER, Mode::empty())?, name)),
        }
    }
    Err(Errno::LOOP.into())
}

fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    let is_shallow = path.components().count() <= DEEPEST;
    ensure!(is_shallow, "the copy is more than {DEEPEST} folders deep");
    let is_plain = (path.components()).all(|it| matches!(it, Component::Normal(_)));
    (path.parent().zip(path.file_name()))
        .filter(|_| is_plain)
        .context("the copy has a name that leads out of it")
}

fn identify(folder: BorrowedFd, name: &OsStr) -> Result<(u64, u64)> {
    let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok((found.st_dev, found.st_ino))
}

/// Until a folder is full it is private, since its own mode may be.
fn first_mode(folder: &Entry) -> u32 {
    folder.mode.map_or(0o777, |_| 0o700)
}

pub fn make_folder(parent: BorrowedFd, name: &OsStr, mode: u32) -> Result<()> {
    let made = rustix::fs::mkdirat(parent, name, Mode::from(mode));
    unless(&[libc::EEXIST], made).map(drop)
}

fn set_mode(folder: BorrowedFd, mode: u32) -> Result<()> {
    let set = |bits| rustix::fs::chmodat(folder, ".", Mode::from(mode & bits), AtFlags::empty());
    // A sandbox that writes a folder of root's may set setgid on nothing.
    Ok(set(0o3777).or_else(|_| set(0o1777))?)
}
