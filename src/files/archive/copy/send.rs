//! Reads a file or a folder into a [`Sink`]. It follows no link, even one that appears meanwhile.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, SeekFrom, Statx, StatxFlags};
use rustix::io::Errno;

use super::{CHUNK, Entry, Kind, Sink, Skipped, skip};
use crate::archive::{BLOCK, DEEPEST, list};
use base::error::{Error, Result, bail, ensure};

pub enum Source<'a> {
    /// A file or a folder, with its mode and its time.
    Named(File),
    /// Only the bytes that it gives.
    Stream(&'a mut dyn Read),
}

pub struct Sender<'a> {
    sink: &'a mut dyn Sink,
    skipped: Skipped<'a>,
    /// For gVisor, which shows no file's holes. Every block of zeros is then taken for one.
    pub guesses_holes: bool,
    /// Whether a file that grows is read to its new end, as `cat` does.
    pub follows_growth: bool,
    /// The first path of each file that has several.
    shared: BTreeMap<Version, PathBuf>,
    buffer: Vec<u8>,
}

/// A file as it was at one time. Its number alone may pass to another file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    file: (u32, u32, u64),
    size: u64,
    modified: (i64, u32),
}

/// What has been opened, and can be sent.
enum Opened {
    /// With each name that it holds, and whether that was listed as a file.
    Folder(File, Vec<(OsString, bool)>),
    File(File),
    Link(OsString),
    HardLink(OsString),
}

/// The outer error is the sink's, and ends the copy. The inner one is about this entry alone.
type Sent = Result<Result<()>>;

impl<'a> Sender<'a> {
    pub fn new(sink: &'a mut dyn Sink, skipped: Skipped<'a>) -> Self {
        Self {
            sink,
            skipped,
            guesses_holes: false,
            follows_growth: false,
            shared: BTreeMap::new(),
            buffer: vec![0; CHUNK],
        }
    }

    /// Within a folder, it goes on after what can't be read.
    pub fn send(mut self, source: Source) -> Result<()> {
        match source {
            Source::Named(file) => {
                let (found, opened) = Opened::of(file)?;
                self.add(Path::new(""), &found, opened)??
            }
            Source::Stream(input) => {
                self.sink.begin(&Entry {
                    kind: Kind::File(0),
                    ..Entry::default()
                })?;
                self.add_stream(input)?
            }
        }
        self.sink.finish()
    }

    fn open(&self, folder: &File, name: &OsStr, is_file: bool) -> Result<(Statx, Opened)> {
        let (found, opened) = match is_file {
            true => Opened::at(folder, name),
            false => Opened::whatever_is_at(folder, name),
        }?;
        let first = self.shared.get(&Version::of(&found));
        let opened = first.map_or(opened, |it| Opened::HardLink(it.into()));
        Ok((found, opened))
    }

    fn add(&mut self, path: &Path, found: &Statx, opened: Opened) -> Sent {
        if path.components().count() > DEEPEST {
            let cause = format!("it lies more than {DEEPEST} folders deep");
            return Ok(Err(Error::new(cause)));
        }
        let version = Version::of(found);
        self.sink.begin(&Entry {
            path: path.into(),
            kind: match &opened {
                Opened::Folder(..) => Kind::Folder,
                Opened::File(_) => Kind::File(version.size),
                Opened::Link(target) => Kind::Link(target.clone()),
                Opened::HardLink(first) => Kind::HardLink(first.clone()),
            },
            mode: Some(u32::from(found.stx_mode) & 0o7777),
            modified: Some(version.modified),
            is_shared: found.stx_nlink > 1,
            owner: (found.stx_uid, found.stx_gid),
        })?;
        let sent = match opened {
            Opened::Folder(folder, names) => return self.add_all(path, &folder, &names).map(Ok),
            Opened::HardLink(_) => return Ok(Ok(())),
            Opened::File(file) => self.add_content(&file, found)?,
            Opened::Link(_) => Ok(()),
        };
        if sent.is_ok() && found.stx_nlink > 1 {
            self.shared.insert(version, path.into());
        }
        Ok(sent)
    }

    fn add_all(&mut self, path: &Path, folder: &File, names: &[(OsString, bool)]) -> Result<()> {
        for (name, is_file) in names {
            let path = path.join(name);
            let sent = match self.open(folder, name, *is_file) {
                Ok((found, opened)) => self.add(&path, &found, opened)?,
                Err(cause) => Err(cause),
            };
            sent.unwrap_or_else(|cause| skip(self.skipped, &path, cause));
        }
        Ok(())
    }

    fn add_stream(&mut self, input: &mut dyn Read) -> Result<()> {
        let mut offset = 0;
        loop {
            match input.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) => return self.sink.end(Some(offset)),
                count => {
                    let bytes = &self.buffer[..count?];
                    self.sink.write(offset, bytes)?;
                    offset += bytes.len() as u64;
                }
            }
        }
    }

    fn add_content(&mut self, mut file: &File, found: &Statx) -> Sent {
        let size = found.stx_size;
        let shows_holes = found.stx_blocks.saturating_mul(512) < size;
        let has_holes = shows_holes || self.guesses_holes;
        let may_grow = self.follows_growth;
        let check = || ensure_unchanged(file, found, may_grow);
        let mut offset = 0;
        let read = loop {
            if shows_holes && offset < size {
                match rustix::fs::seek(file, SeekFrom::Data(offset)) {
                    Ok(data) => offset = data,
                    Err(Errno::NXIO) => break check().map(|()| size),
                    Err(_) => {}
                }
            }
            let count = match Read::read(&mut file, &mut self.buffer) {
                Ok(0) => break check().map(|()| offset),
                Ok(count) => count,
                Err(error) => break Err(error.into()),
            };
            write_data(self.sink, offset, &self.buffer[..count], has_holes)?;
            offset += count as u64;
            // The check shows that no more would come.
            if offset == size && count < CHUNK && !may_grow {
                break check().map(|()| size);
            }
            // Or it might never catch up.
            if offset > size
                && let Err(cause) = check()
            {
                break Err(cause);
            }
        };
        self.sink.end(read.as_ref().ok().copied())?;
        Ok(read.map(drop))
    }
}

impl Opened {
    /// It looks first, since opening a device can have an effect.
    fn whatever_is_at(folder: &File, name: &OsStr) -> Result<(Statx, Self)> {
        let found = examine(folder, name)?;
        match kind_of(&found) {
            FileType::Directory | FileType::RegularFile => Self::at(folder, name),
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
                Ok((found, Self::Link(OsString::from_vec(target.into()))))
            }
            FileType::Fifo => bail!("it is a FIFO"),
            FileType::Socket => bail!("it is a socket"),
            _ => bail!("it is a device"),
        }
    }

    fn at(folder: &File, name: &OsStr) -> Result<(Statx, Self)> {
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Self::of(rustix::fs::openat(folder, name, flags, Mode::empty())?.into())
    }

    fn of(file: File) -> Result<(Statx, Self)> {
        let found = examine(&file, "".as_ref())?;
        match kind_of(&found) {
            FileType::RegularFile => return Ok((found, Self::File(file))),
            FileType::Directory => {}
            _ => bail!("it is neither a file nor a folder"),
        }
        // All at once, since the copy may be going into this very folder.
        let names = list(&file)?;
        Ok((found, Self::Folder(file, names)))
    }
}

impl Version {
    fn of(found: &Statx) -> Self {
        let time = found.stx_mtime;
        Self {
            file: (found.stx_dev_major, found.stx_dev_minor, found.stx_ino),
            size: found.stx_size,
            modified: match time.tv_nsec.cast_signed() {
                // gVisor counts both parts backwards from 1970.
                nanos @ ..0 => (time.tv_sec - 1, (1_000_000_000 + nanos).cast_unsigned()),
                _ => (time.tv_sec, time.tv_nsec),
            },
        }
    }
}

/// A microVM's cache of a shared file's size would make a change of the past look like one of now.
fn examine(at: &File, name: &OsStr) -> Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    Ok(rustix::fs::statx(at, name, flags, StatxFlags::BASIC_STATS)?)
}

fn kind_of(found: &Statx) -> FileType {
    FileType::from_raw_mode(found.stx_mode.into())
}

fn ensure_unchanged(file: &File, before: &Statx, may_grow: bool) -> Result<()> {
    let [before, now] = [before, &examine(file, "".as_ref())?].map(Version::of);
    ensure!(now.size >= before.size, "it shrank while it was read");
    let has_grown = now.size > before.size;
    ensure!(may_grow || !has_grown, "it grew while it was read");
    let is_same = now.modified == before.modified;
    ensure!(is_same || has_grown, "it changed while it was read");
    Ok(())
}

/// With `has_holes`, it leaves out each block of zeros.
fn write_data(sink: &mut dyn Sink, offset: u64, bytes: &[u8], has_holes: bool) -> Result<()> {
    const ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];
    let mut start = 0;
    for (index, block) in bytes.chunks(ZEROS.len()).enumerate() {
        if has_holes && *block == ZEROS[..block.len()] {
            let hole = index * ZEROS.len();
            if start < hole {
                sink.write(offset + start as u64, &bytes[start..hole])?;
            }
            start = hole + block.len();
        }
    }
    // Even with no bytes, or a reader that has gone would not be noticed within a large hole.
    sink.write(offset + start as u64, &bytes[start..])
}
