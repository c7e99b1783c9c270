//! The file of `--result`. Whenever Stockade is killed, it has what it had before or the whole result.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, Mode, OFlags};

use base::error::{Context, Result, unless};
use base::fd;
use files::archive::Draft;

const MODE: u32 = 0o666;

/// An old file that is longer than this was no result, and is replaced rather than written over.
const LONGEST_REUSED: u64 = 1 << 20;

pub struct ResultFile<'a> {
    path: &'a Path,
    old: Option<File>,
}

impl<'a> ResultFile<'a> {
    /// Fails if it can't be written, and changes nothing.
    pub fn open(path: &'a Path) -> Result<Self> {
        let opened = fd::open_unlinked(path, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty());
        let old = match fd::is_own_stream(path) {
            true => Some(opened?),
            false => unless(&[libc::ENOENT], opened)?,
        };
        if old.is_none() {
            Draft::new(fd::beside(path, fd::Links::Systems)?.0, MODE)?;
        }
        Ok(Self {
            path,
            old: old.map(File::from),
        })
    }

    pub fn write(self, line: &str) -> Result<()> {
        let Some(mut old) = self.old.as_ref() else {
            return self.replace(line);
        };
        let found = old.metadata()?;
        if !found.is_file() {
            return Ok(old.write_all(line.as_bytes())?);
        }
        if fd::is_own_stream(self.path) {
            old.set_len(0)?;
            return overwrite(old, line);
        }
        // In a workspace, the command may have put a file of its own there.
        let (_folder, through) = fd::beside(self.path, fd::Links::Systems)?;
        let now = through.symlink_metadata();
        let is_there = now.is_ok_and(|it| it.ino() == found.ino());
        match is_there && found.len() <= LONGEST_REUSED {
            // The caller may hold it open, or have no right to its folder.
            true => overwrite(old, line),
            false => self.replace(line),
        }
    }

    fn replace(&self, line: &str) -> Result<()> {
        let (folder, through) = fd::beside(self.path, fd::Links::Systems)?;
        let mut draft = Draft::new(folder, MODE)?;
        draft.file.write_all(line.as_bytes())?;
        draft.publish(through.file_name().context("it names no file")?)
    }
}

/// One write covers all of the old bytes, since JSON may end in spaces. Its room is taken first.
fn overwrite(file: &File, line: &str) -> Result<()> {
    let mut bytes = Vec::from(line);
    bytes.resize(line.len().max(file.metadata()?.len() as usize), b' ');
    let reserved = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes.len() as u64);
    unless(&[libc::EOPNOTSUPP], reserved)?;
    file.write_all_at(&bytes, 0)?;
    Ok(file.set_len(line.len() as u64)?)
}
