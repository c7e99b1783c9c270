//! Appends whole lines to the log, and reads them back.
//!
//! The file is opened for each line, so it can be rotated at any time. One appending write keeps
//! the lines of concurrent runtimes apart, and needs no lock that a stuck runtime could hold.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Access, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use base::error::{Context, Result, unless};

/// More than the line of any ordinary container.
const ROOM: u64 = 16 << 10;

/// What a torn line is overwritten with. JSON allows it before a value, and never has it inside one.
const BLANK: u8 = b'\t';

pub fn append(path: &Path, line: &[u8]) -> Result<()> {
    let (mut file, size) = open(path)?;
    let mended;
    let line = if is_torn(&file, size)? {
        mended = [b"\n", line].concat();
        &mended
    } else {
        line
    };
    let written = file.write(line)?;
    if written < line.len() {
        // If this fails too, the next writer starts a new line.
        let _ = blank_out(&file, &line[..written]);
        return Err(Errno::NOSPC.into());
    }
    Ok(())
}

/// Has the filesystem set room aside for the next line.
pub fn reserve(path: &Path) -> Result<()> {
    let (file, size) = open(path)?;
    // A device such as /dev/full rejects even this.
    rustix::io::write(&file, b"")?;
    match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, size, ROOM) {
        Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
        // Not every file can do this. Then the line itself will tell.
        _ => Ok(()),
    }
}

/// Whether the log could be written or made. It changes nothing.
pub fn foresee(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    for place in path.ancestors() {
        match rustix::fs::access(place, Access::WRITE_OK) {
            Err(Errno::NOENT) => continue,
            access => access?,
        }
        let disk = rustix::fs::statvfs(place)?;
        if disk.f_blocks > 0 && disk.f_bavail == 0 && !has_reserve(place, path) {
            return Err(Errno::NOSPC.into());
        }
        break;
    }
    Ok(())
}

/// Whether this user may still take blocks that the filesystem keeps back. No count says so: `f_bfree` includes
/// some that nobody gets.
fn has_reserve(place: &Path, log: &Path) -> bool {
    let folder = log.parent().filter(|_| place == log).unwrap_or(place);
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let taken = rustix::fs::open(folder, flags, Mode::empty())
        .and_then(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, ROOM));
    !matches!(taken, Err(Errno::NOSPC | Errno::DQUOT))
}

/// Parses only the lines whose text `is_wanted`. A torn one is passed over.
pub fn each_line<T: DeserializeOwned>(
    path: &Path,
    is_wanted: impl Fn(&str) -> bool,
    mut see: impl FnMut(T),
) -> Result<()> {
    let failed = || format!("read the audit log {}", path.display());
    // It may be a FIFO or a device, which keeps nothing.
    let found = unless(&[libc::ENOENT], path.metadata()).with_context(failed)?;
    if found.is_none_or(|it| !it.is_file()) {
        return Ok(());
    }
    for line in BufReader::new(File::open(path).with_context(failed)?).split(b'\n') {
        let line = line.with_context(failed)?;
        let text = String::from_utf8_lossy(&line);
        if is_wanted(&text)
            && let Ok(line) = serde_json::from_str(&text)
        {
            see(line);
        }
    }
    Ok(())
}

/// The log, and its size.
fn open(path: &Path) -> io::Result<(File, u64)> {
    // Without O_NONBLOCK, a FIFO with no reader would hang every start.
    let open = |read| {
        OpenOptions::new()
            .read(read)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)
    };
    let file = open(true).or_else(|error| match (error.kind(), path.parent()) {
        (ErrorKind::NotFound, Some(folder)) => fs::create_dir_all(folder).and_then(|()| open(true)),
        _ => Err(error),
    })?;
    match file.metadata()? {
        facts if facts.is_file() => Ok((file, facts.len())),
        // As a FIFO's own reader, this process would not notice that it has no other.
        _ => Ok((open(false)?, 0)),
    }
}

/// Whether the file ends in part of a line, as it may after a crash.
fn is_torn(file: &File, size: u64) -> io::Result<bool> {
    let mut last = [b'\n'];
    if size > 0 {
        file.read_at(&mut last, size - 1)?;
    }
    if matches!(last, [b'\n' | BLANK]) {
        return Ok(false);
    }
    // Another runtime's line may be half way in. An empty write waits for that one to finish.
    rustix::io::write(file, b"")?;
    Ok(file.metadata()?.len() == size)
}

/// Cutting the part off instead could take a later line of another runtime with it.
fn blank_out(mut file: &File, part: &[u8]) -> io::Result<()> {
    let start = file.stream_position()?.saturating_sub(part.len() as u64);
    let blank = |&byte: &u8| if byte == b'\n' { byte } else { BLANK };
    // With O_APPEND, Linux ignores the offset.
    rustix::fs::fcntl_setfl(file, OFlags::empty())?;
    file.write_all_at(&part.iter().map(blank).collect::<Vec<_>>(), start)
}
