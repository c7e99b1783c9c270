//! One file of a copy, from its first byte until it has its name.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::rc::Rc;

use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};

use super::{CHUNK, Entry, Side};
use crate::archive::draft::{Draft, Place};
use base::error::{Result, ensure, unless};

/// Where a file waits if its own folder takes no new one.
const WAITING_ROOMS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// All of a file's mode but setuid and setgid, which would give its new owner's rights to the sender's program.
const KEPT_BITS: u32 = 0o1777;

pub struct Incoming {
    draft: Draft,
    folder: Rc<Place>,
    name: OsString,
    mode: Option<u32>,
    /// What the draft was made with.
    first_mode: u32,
    modified: Option<(i64, u32)>,
    side: Side,
    /// The file that has the name, if it has to stay and get the new bytes.
    staying: Option<File>,
    length: u64,
}

impl Incoming {
    pub fn new(place: &Rc<Place>, name: &OsStr, entry: &Entry, side: Side) -> Result<Self> {
        let (folder, is_alone) = (place.as_fd(), entry.path.is_empty());
        // As for `cp`, a file that is named as the target has to be writable, and stays the same for all who use it.
        let old = match side == Side::Inside && is_alone {
            true => unless(&[libc::ENOENT], open_old(folder, name))?,
            false => None,
        };
        let found = old.as_ref().map(File::metadata).transpose()?;
        // The usual modes then need no later change, and nobody else can write the draft.
        let first_mode = entry.mode.map_or(0o666, |it| it & 0o755 | 0o600);
        let first_mode = found.as_ref().map_or(first_mode, |_| 0o600);
        let (draft, staying) = match Draft::within(place, first_mode) {
            Ok(draft) => {
                let is_equal = found.as_ref().is_none_or(|it| {
                    it.nlink() == 1 && give(&draft.file, it.uid(), it.gid()).is_ok()
                });
                (draft, old.filter(|_| !is_equal))
            }
            Err(error) if side == Side::Inside => {
                let staying = open_old(folder, name).map_err(|_| error.clone())?;
                let wait_in = |room: &&str| Draft::new(File::open(room).ok()?.into(), 0o600).ok();
                let draft = WAITING_ROOMS.iter().find_map(wait_in).ok_or(error)?;
                (draft, Some(staying))
            }
            Err(error) => return Err(error),
        };
        let old_mode = found.filter(|_| staying.is_none()).map(|it| it.mode());
        Ok(Self {
            draft,
            folder: place.clone(),
            name: name.into(),
            mode: entry.mode.or(old_mode),
            first_mode,
            modified: entry.modified,
            side,
            staying,
            length: 0,
        })
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.draft.file.write_all_at(bytes, offset)?;
            self.length = offset + bytes.len() as u64;
        }
        Ok(())
    }

    pub fn publish(mut self, size: u64) -> Result<()> {
        if size != self.length {
            self.draft.file.set_len(size)?;
        }
        let old = match self.staying.take() {
            Some(old) => old,
            None => {
                let has_mode =
                    self.mode == Some(self.first_mode) && self.draft.has_mode(self.first_mode)?;
                let new_mode = self.mode.filter(|_| !has_mode);
                describe(&self.draft.file, new_mode, self.modified)?;
                match self.draft.publish(&self.name) {
                    // It is a mount, or another user's in a sticky folder. Only an init can't be interrupted in this.
                    Err(error) if self.side == Side::Inside => {
                        open_old(self.folder.as_fd(), &self.name).map_err(|_| error)?
                    }
                    published => return published,
                }
            }
        };
        overwrite(&old, &self.draft.file, size)?;
        // Only its owner may.
        unless(&[libc::EPERM], describe(&old, self.mode, self.modified)).map(drop)
    }
}

pub fn describe(file: &File, mode: Option<u32>, modified: Option<(i64, u32)>) -> Result<()> {
    if let Some(mode) = mode {
        rustix::fs::fchmod(file, Mode::from(mode & KEPT_BITS))?;
    }
    Ok(modified.map_or(Ok(()), |it| rustix::fs::futimens(file, &timestamps(it)))?)
}

fn timestamps((seconds, nanoseconds): (i64, u32)) -> Timestamps {
    let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
    Timestamps {
        last_access: time(0, UTIME_OMIT),
        last_modification: time(seconds, nanoseconds.into()),
    }
}

/// Sets the time of what `name` itself is.
pub fn set_time(folder: BorrowedFd, name: &OsStr, modified: Option<(i64, u32)>) -> Result<()> {
    let set = |it| rustix::fs::utimensat(folder, name, &timestamps(it), AtFlags::SYMLINK_NOFOLLOW);
    Ok(modified.map_or(Ok(()), set)?)
}

fn open_old(folder: BorrowedFd, name: &OsStr) -> Result<File> {
    let flags =
        OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(folder, name, flags, Mode::empty())?);
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    Ok(file)
}

fn give(file: &File, uid: u32, gid: u32) -> Result<()> {
    let found = file.metadata()?;
    if (found.uid(), found.gid()) != (uid, gid) {
        fchown(file, Some(uid), Some(gid))?;
    }
    Ok(())
}

/// The room is taken first, so that a full disk leaves the old bytes as they are.
fn overwrite(old: &File, new: &File, size: u64) -> Result<()> {
    let before = old.metadata()?.len();
    if size > 0 {
        let reserved = rustix::fs::fallocate(old, FallocateFlags::empty(), 0, size);
        unless(&[libc::EOPNOTSUPP, libc::ENODEV], reserved)
            .or_else(|error| old.set_len(before).map_err(Into::into).and(Err(error)))?;
    }
    let mut buffer = vec![0; CHUNK];
    for offset in (0..size).step_by(CHUNK) {
        let part = &mut buffer[..(size - offset).min(CHUNK as u64) as usize];
        new.read_exact_at(part, offset)?;
        old.write_all_at(part, offset)?;
    }
    Ok(old.set_len(size)?)
}
