//! Keeps a sandbox's filesystem from handing out a block that the host has no room for.
//!
//! A loop device learns that the host is full only when it writes the cache back, long after `write` has
//! succeeded. So every block of the disk is either allocated in the host's file, or belongs to the ballast: a file
//! beside the root that is never written. Each step here keeps that true wherever it is cut short.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;

use base::error::{Context, Result, unless};
use base::input::MIB;
use linux::host::room;
use sys::extents;

pub struct Ballast {
    file: File,
    /// The host's file that the loop device shows.
    backing: File,
}

impl Ballast {
    /// That of the filesystem at `disk`. A new one is empty.
    pub fn new(disk: &Path, backing: File) -> Result<Self> {
        // The file needs a name. Otherwise it would be freed with its last descriptor while the sandbox still ran.
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(disk.join("ballast"))?;
        Ok(Self { file, backing })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.backing.as_fd()]
    }

    /// Takes all of the filesystem but `free` bytes, and has the host allocate all else.
    pub fn lay(&self, free: u64) -> Result<()> {
        let now = self.free()?;
        self.extend(now.saturating_sub(free))?;
        self.file.set_len(
            self.size()?
                .saturating_sub(free.saturating_sub(now) / MIB * MIB),
        )?;
        let mut taken = extents::on_device(self.file.as_fd(), 0..self.size()?)?;
        taken.sort_by_key(|it| it.start);
        let mut next = 0;
        for part in taken {
            self.allocate(next..part.start)?;
            next = part.end;
        }
        self.allocate(next..self.backing.metadata()?.len())
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// What the sandbox can write now.
    pub fn free(&self) -> Result<u64> {
        room(&self.file)
    }

    pub fn host_room(&self) -> Result<u64> {
        room(&self.backing)
    }

    /// Moves up to `bytes` of the host's room to the sandbox.
    pub fn release(&self, bytes: u64) -> Result<()> {
        let size = self.size()?;
        let rest = size.saturating_sub(bytes / MIB * MIB);
        for part in extents::on_device(self.file.as_fd(), rest..size)? {
            self.allocate(part)?;
        }
        Ok(self.file.set_len(rest)?)
    }

    /// Moves up to `bytes` of the sandbox's free room back to the host.
    pub fn reclaim(&self, bytes: u64) -> Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let mut taken = self.extend(bytes)?.into_iter();
        taken.try_for_each(|part| change(&self.backing, hole, part))
    }

    /// Returns where the new blocks lie.
    fn extend(&self, bytes: u64) -> Result<Vec<Range<u64>>> {
        let size = self.size()?;
        let more = size..size + bytes / MIB * MIB;
        // The workload may have taken the free blocks first.
        let extended = change(&self.file, FallocateFlags::empty(), more);
        unless(&[libc::ENOSPC], extended)?;
        Ok(extents::on_device(self.file.as_fd(), size..self.size()?)?)
    }

    fn allocate(&self, part: Range<u64>) -> Result<()> {
        change(&self.backing, FallocateFlags::empty(), part).context("reserve room on the host")
    }
}

fn change(file: &File, how: FallocateFlags, part: Range<u64>) -> Result<()> {
    if !part.is_empty() {
        retry_on_intr(|| fallocate(file, how, part.start, part.end - part.start))?;
    }
    Ok(())
}
