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
use super::{Entry, Kind, Side, Sink, Skipped, skip};
use crate::archive::draft::{Place, replace};
use crate::archive::unpack::{BLOCK, DEEPEST, MOST_ENTRIES};
use base::error::{Context, Result, bail, ensure, unless};
use base::fd;

/// As many symbolic links as the kernel follows.
const MOST_LINKS: usize = 40;

const AS_FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Receiver<'a> {
    target: PathBuf,
    side: Side,
    /// Whether only a folder's contents were asked for. A target that exists then keeps its mode.
    is_contents: bool,
    skipped: Skipped<'a>,
    /// From the target down to the folder that is being filled.
    folders: Vec<Folder>,
    /// The file that is being written, unless it has failed.
    file: Option<(PathBuf, Incoming)>,
    /// Where in that file the last write ended.
    position: u64,
    entries: u64,
    /// How many more bytes the copy may take.
    room: u64,
    /// Whether a hard link to the present entry may follow.
    is_shared: bool,
    /// The files that it has written and may link to. A link to any other could carry it into a workspace.
    shared: BTreeSet<(u64, u64)>,
}

/// It gets its mode and its time once it is full.
struct Folder {
    path: PathBuf,
    /// With none it could not be made, and what it holds is dropped.
    handle: Option<Rc<Place>>,
    mode: Option<u32>,
    modified: Option<(i64, u32)>,
}

impl<'a> Receiver<'a> {
    /// With a `name`, the copy goes into `target` if that is a folder, as for `cp`.
    pub fn new(target: &Path, name: Option<OsString>, side: Side, skipped: Skipped<'a>) -> Self {
        let is_into = target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(b"/");
        Self {
            is_contents: name.is_none(),
            target: name
                .filter(|_| is_into)
                .map_or(target.into(), |name| target.join(name)),
            side,
            skipped,
            folders: Vec::new(),
            file: None,
            position: 0,
            entries: 0,
            room: u64::MAX,
            is_shared: false,
            shared: BTreeSet::new(),
        }
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    fn begin_top(&mut self, entry: &Entry) -> Result<()> {
        ensure!(entry.path.is_empty(), "the copy lacks its first entry");
        if self.side == Side::Inside
            && let Some(parent) = self.target.parent().filter(|it| !it.exists())
        {
            fs::create_dir_all(parent)?;
        }
        let folder = match entry.kind {
            Kind::File(_) => {
                let (folder, name) = self.find_file()?;
                let folder = Place::new(folder);
                let file = Incoming::new(&folder, &name, entry, self.side)?;
                self.file = Some((PathBuf::new(), file));
                folder
            }
            Kind::Folder => {
                let is_new = !self.target.is_dir();
                let folder = Place::new(self.find_folder(is_new, entry)?);
                let mut top = Folder::new(entry, Some(folder.clone()));
                if self.is_contents && !is_new {
                    (top.mode, top.modified) = (None, None);
                }
                self.enter(top);
                folder
            }
            _ => bail!("the copy is neither a file nor a folder"),
        };
        if self.side == Side::Host {
            let disk = rustix::fs::fstatvfs(folder)?;
            self.room = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
        }
        Ok(())
    }

    /// The folder and the name that a single file goes to.
    fn find_file(&self) -> Result<(OwnedFd, OsString)> {
        let mut path = self.target.clone();
        if self.side == Side::Host {
            let (folder, through) = fd::beside(&path, fd::Links::Systems)?;
            ensure!(
                through
                    .symlink_metadata()
                    .ok()
                    .is_none_or(|it| it.is_file()),
                "it is a link, a folder or a device, and not a file to replace. - is standard output"
            );
            return Ok((folder, through.file_name().unwrap_or_default().into()));
        }
        for _ in 0..MOST_LINKS {
            let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
            let name = path.file_name().filter(|_| !is_folder);
            let name = name.ok_or(Errno::ISDIR)?.to_owned();
            let parent = Path::new(".").join(path.parent().unwrap_or(&path));
            match path.read_link() {
                Ok(target) => path = parent.join(target),
                Err(_) => return Ok((rustix::fs::open(parent, AS_FOLDER, Mode::empty())?, name)),
            }
        }
        Err(Errno::LOOP.into())
    }

    fn find_folder(&self, is_new: bool, entry: &Entry) -> Result<OwnedFd> {
        let make = |path: &Path| make_folder(CWD, path.as_ref(), entry);
        match self.side {
            Side::Host => {
                if is_new {
                    let (_parent, through) = fd::beside(&self.target, fd::Links::Systems)?;
                    make(&through)?;
                }
                fd::open_unlinked(&self.target, AS_FOLDER, Mode::empty())
            }
            Side::Inside => {
                if is_new {
                    make(&self.target)?;
                }
                Ok(rustix::fs::open(&self.target, AS_FOLDER, Mode::empty())?)
            }
        }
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
                replace(parent, name, |it| {
                    rustix::fs::symlinkat(target, parent, it)?;
                    if self.side == Side::Host {
                        fd::mark_as_workloads(&Path::new(&fd::path(parent)).join(it))?;
                    }
                    Ok(())
                })?;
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
        make_folder(parent, name, entry)?;
        match self.open_folder(parent, name, entry.path.as_ref()) {
            // An earlier copy may have left a link there.
            Err(error) if self.side == Side::Host && error.errno() == Some(libc::ENOTDIR) => {
                rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
                make_folder(parent, name, entry)?;
                self.open_folder(parent, name, entry.path.as_ref())
            }
            opened => opened,
        }
    }

    /// Inside, it follows a link that stays beneath the target, such as `/lib` in a copy to `/`.
    fn open_folder(&self, parent: BorrowedFd, name: &OsStr, path: &Path) -> Result<OwnedFd> {
        let open = |flags| rustix::fs::openat(parent, name, AS_FOLDER | flags, Mode::empty());
        let stays_beneath = || match (
            self.target.join(path).canonicalize(),
            self.target.canonicalize(),
        ) {
            (Ok(real), Ok(top)) => real.starts_with(top),
            _ => false,
        };
        Ok(match open(OFlags::NOFOLLOW) {
            Err(_) if self.side == Side::Inside && stays_beneath() => open(OFlags::empty()),
            opened => opened,
        }?)
    }

    /// The folder and the name of an entry that has been written.
    fn find_earlier<'p>(&self, path: &'p Path) -> Result<(OwnedFd, &'p OsStr)> {
        let (parent, name) = split(path)?;
        let top = self.folders.first().and_then(|it| it.handle.as_ref());
        let mut folder = top
            .context("the copy has no folder")?
            .as_fd()
            .try_clone_to_owned()?;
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

    fn enter(&mut self, folder: Folder) {
        // An earlier copy may have left it read-only. If it stays so, each entry says that.
        if let (Some(handle), Some(_)) = (&folder.handle, folder.mode)
            && let Ok(found) = rustix::fs::fstat(handle)
            && found.st_mode & 0o700 != 0o700
        {
            let _ = set_mode(handle.as_fd(), found.st_mode | 0o700);
        }
        self.folders.push(folder);
    }

    fn leave_to(&mut self, depth: usize) {
        while self.folders.len() > depth
            && let Some(folder) = self.folders.pop()
        {
            let Some(handle) = folder.handle.as_ref().map(AsFd::as_fd) else {
                continue;
            };
            let described = set_time(handle, ".".as_ref(), folder.modified)
                .and_then(|()| folder.mode.map_or(Ok(()), |it| set_mode(handle, it)));
            // It was there already, and is another user's or on a read-only mount.
            if let Err(cause) = unless(&[libc::EPERM, libc::EROFS], described) {
                skip(self.skipped, &folder.path, cause);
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

    fn take_room(&mut self, bytes: u64) -> Result<()> {
        self.room = (self.room.checked_sub(bytes))
            .context("it is larger than half of the room that is left there")?;
        Ok(())
    }
}

impl Sink for Receiver<'_> {
    fn begin(&mut self, entry: &Entry) -> Result<()> {
        ensure!(self.file.is_none(), "a file of the copy has no end");
        (self.entries, self.position) = (self.entries + 1, 0);
        self.is_shared = entry.is_shared;
        if self.entries == 1 {
            return self.begin_top(entry);
        }
        ensure!(
            self.entries <= MOST_ENTRIES || self.side == Side::Inside,
            "it has more than {MOST_ENTRIES} entries"
        );
        self.take_room(BLOCK)?;
        let (parent, name) = split(entry.path.as_ref())?;
        let depth = parent.components().count();
        ensure!(
            self.folders.get(depth).is_some_and(|it| it.path == parent),
            "the copy has an entry outside its folder"
        );
        self.leave_to(depth + 1);
        let (handle, outcome) = match self.add(entry, name) {
            Ok(handle) => (handle.map(Place::new), Ok(())),
            Err(cause) => (None, Err(cause)),
        };
        if matches!(entry.kind, Kind::Folder) {
            self.enter(Folder::new(entry, handle));
        }
        self.settle(entry.path.clone().into(), outcome)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let end = offset.checked_add(bytes.len() as u64);
        let end = (end.filter(|_| offset >= self.position))
            .context("a file of the copy is out of order")?;
        if bytes.is_empty() {
            return Ok(());
        }
        // A byte between two holes takes a whole block.
        let first = (offset / BLOCK).max(self.position.div_ceil(BLOCK));
        self.take_room((end.div_ceil(BLOCK) - first) * BLOCK)?;
        self.position = end;
        let Some((path, mut file)) = self.file.take() else {
            return Ok(());
        };
        match file.write(offset, bytes) {
            Ok(()) => self.file = Some((path, file)),
            failed => self.settle(path, failed)?,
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
        ensure!(
            self.entries > 0 && self.file.is_none(),
            "the copy has ended too soon"
        );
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

impl Folder {
    fn new(entry: &Entry, handle: Option<Rc<Place>>) -> Self {
        Self {
            path: entry.path.clone().into(),
            handle,
            mode: entry.mode,
            modified: entry.modified,
        }
    }
}

fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    let is_plain = path
        .components()
        .all(|it| matches!(it, Component::Normal(_)));
    ensure!(
        path.components().count() <= DEEPEST,
        "the copy is more than {DEEPEST} folders deep"
    );
    (path.parent().zip(path.file_name()))
        .filter(|_| is_plain)
        .context("the copy has a name that leads out of it")
}

fn identify(folder: BorrowedFd, name: &OsStr) -> Result<(u64, u64)> {
    let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok((found.st_dev, found.st_ino))
}

/// Until it is full it is private, since its own mode may be.
fn make_folder(parent: BorrowedFd, name: &OsStr, entry: &Entry) -> Result<()> {
    let mode = Mode::from(entry.mode.map_or(0o777, |_| 0o700));
    unless(&[libc::EEXIST], rustix::fs::mkdirat(parent, name, mode)).map(drop)
}

fn set_mode(folder: BorrowedFd, mode: u32) -> Result<()> {
    let set = |bits| rustix::fs::chmodat(folder, ".", Mode::from(mode & bits), AtFlags::empty());
    // A sandbox that writes a folder of root's may set setgid on nothing.
    Ok(set(0o3777).or_else(|_| set(0o1777))?)
}
