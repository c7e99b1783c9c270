//! Where a file's blocks lie on its device.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

const FIEMAP: libc::Ioctl = 0xc020_660b_u32 as libc::Ioctl;
const BATCH: usize = 256;

/// The kernel's `struct fiemap`, and after it room for each `struct fiemap_extent`.
#[repr(C)]
struct Map {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    reserved: u32,
    /// Its offset in the file, its offset on the device, its length, and what is not needed here.
    extents: [[u64; 7]; BATCH],
}

/// The bytes of the device that hold this part of `file`, in the file's order.
pub fn on_device(file: BorrowedFd, mut part: Range<u64>) -> Result<Vec<Range<u64>>, Errno> {
    let mut found = Vec::new();
    while !part.is_empty() {
        let mut map = Map {
            start: part.start,
            length: part.end - part.start,
            flags: 0,
            mapped: 0,
            room: BATCH as u32,
            reserved: 0,
            extents: [[0; 7]; BATCH],
        };
        // SAFETY: the kernel writes the header and at most `room` extents of 56 bytes, which `map` has room for.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FIEMAP, &raw mut map) })?;
        if map.mapped == 0 {
            break;
        }
        for &[offset, place, length, ..] in &map.extents[..map.mapped as usize] {
            // The first and the last may reach beyond what was asked for.
            let (start, end) = (offset.max(part.start), part.end.min(offset + length));
            found.push(place + (start - offset)..place + (end - offset));
            part.start = end;
        }
    }
    Ok(found)
}
