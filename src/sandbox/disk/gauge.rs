//! Bounds an ordinary user's root. That is a plain folder, since only root can mount a disk, so no write fails for
//! its size. It is measured whenever the host has lost enough room for it to be too large.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

use base::error::{Result, ensure};
use base::input::MIB;
use base::units::show_size;
use linux::host;

const WHILE_USED: Duration = Duration::from_millis(50);
const AT_REST: Duration = Duration::from_millis(500);
/// Whoever has filled it needs a command to make room.
const SLACK: u64 = 4 * MIB;
/// Each level takes a descriptor.
const DEEPEST: usize = 512;

pub struct Gauge {
    folder: OwnedFd,
    size: u64,
    pub due: Option<Instant>,
    /// What it took when it was last measured. The first look has not seen it grow.
    taken: Option<u64>,
    /// The host's room at the last look, and the sum of its falls since the folder was measured.
    room: u64,
    lost: u64,
    most: u64,
}

impl Gauge {
    pub fn new(folder: &Path, size: u64) -> Result<Self> {
        let folder = OwnedFd::from(File::open(folder)?);
        Ok(Self {
            room: host::room(&folder)?,
            folder,
            size,
            due: None,
            taken: None,
            lost: 0,
            most: size,
        })
    }

    pub fn look(&mut self, is_used: bool) -> Result<()> {
        let (started, room) = (Instant::now(), host::room(&self.folder)?);
        self.lost += std::mem::replace(&mut self.room, room).saturating_sub(room);
        if self
            .taken
            .is_none_or(|it| it.saturating_add(self.lost) > self.most)
        {
            let mut is_whole = true;
            let seen = beneath(&self.folder, 0, &mut is_whole);
            let taken = match self.taken {
                // Whatever the host has lost may lie in the part that can't be seen.
                Some(before) if !is_whole => seen.max(before.saturating_add(self.lost)),
                None if !is_whole || seen > self.most => {
                    self.most = seen.saturating_add(SLACK);
                    seen
                }
                _ => seen,
            };
            (self.taken, self.lost) = (Some(taken), 0);
            ensure!(
                taken <= self.most,
                "its files have outgrown --disk of {}",
                show_size(self.size)
            );
        }
        // Measuring a large tree must leave the supervisor most of its time.
        let pause = if is_used { WHILE_USED } else { AT_REST };
        self.due = Some(Instant::now() + pause.max(4 * started.elapsed()));
        Ok(())
    }
}

/// What a folder and all in it take on the disk.
pub fn measure(folder: &Path) -> u64 {
    File::open(folder).map_or(0, |it| beneath(&it.into(), 0, &mut true))
}

/// What vanishes meanwhile takes nothing.
fn beneath(folder: &OwnedFd, depth: usize, is_whole: &mut bool) -> u64 {
    if depth > DEEPEST {
        *is_whole = false;
        return 0;
    }
    let size = |entry: rustix::fs::DirEntry| {
        let name = Some(entry.file_name()).filter(|it| *it != c"." && *it != c"..")?;
        let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let own = found.st_blocks as u64 * 512;
        if !FileType::from_raw_mode(found.st_mode).is_dir() {
            // An empty file still takes an inode.
            return Some(own.max(256) / (found.st_nlink as u64).max(1));
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inner = rustix::fs::openat(folder, name, flags, Mode::empty()).ok()?;
        Some(own.saturating_add(beneath(&inner, depth + 1, is_whole)))
    };
    let entries = Dir::read_from(folder).into_iter().flatten().flatten();
    entries.filter_map(size).fold(0, u64::saturating_add)
}
