//! A disk's file, and the loop device that shows it.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use rustix::fs::{
    CWD, FallocateFlags, FileType, FlockOperation, Mode, SeekFrom, flock, makedev, seek,
};
use rustix::mount::MountFlags;
use rustix::path::Arg;

use base::error::{Context, Result, bail, ensure, unless};
use base::units::show_size;
use linux::host;
use sys::loop_device;

/// For the kernel to write a disk out, after the last process that had it mounted.
const TO_UNMOUNT: Duration = Duration::from_secs(120);

/// Opens a disk for writing. A loop device holds the lock for as long as it shows the file, so no disk is ever mounted
/// twice, however its last sandbox ended.
pub fn lock(path: &Path) -> Result<File> {
    let (file, started) = (
        File::options().read(true).write(true).open(path)?,
        Instant::now(),
    );
    while unless(
        &[libc::EWOULDBLOCK],
        flock(&file, FlockOperation::NonBlockingLockExclusive),
    )?
    .is_none()
    {
        ensure!(
            started.elapsed() < TO_UNMOUNT,
            "{} is still mounted somewhere",
            path.display()
        );
        std::thread::sleep((started.elapsed() / 8).max(Duration::from_micros(200)));
    }
    Ok(file)
}

/// The nodes are made beside `at`, since a new device's may not be in `/dev` yet.
pub fn mount(file: &File, at: &Path, flags: MountFlags, options: &str) -> Result<()> {
    let node = at.with_file_name("device");
    let open = |kind, major, minor| -> Result<File> {
        let _ = fs::remove_file(&node);
        let mode = Mode::RUSR | Mode::WUSR;
        rustix::fs::mknodat(CWD, &node, kind, mode, makedev(major, minor))?;
        let device = File::options().read(true).write(true).open(&node);
        device.context("open a loop device")
    };
    let control = open(FileType::CharacterDevice, 10, 237)?;
    for _ in 0..1000 {
        let number = loop_device::free(control.as_fd()).context("find a free loop device")?;
        // With partitions, a device takes several minor numbers.
        let listed = fs::read_to_string(format!("/sys/block/loop{number}/dev")).ok();
        let minor = listed.and_then(|it| it.trim().strip_prefix("7:")?.parse().ok());
        let device = open(FileType::BlockDevice, 7, minor.unwrap_or(number))?;
        match loop_device::attach(device.as_fd(), file.as_fd()) {
            // Somebody else took it first.
            Err(Errno::EBUSY) => continue,
            attached => attached.context("attach a loop device")?,
        }
        let flags = flags | MountFlags::NODEV | MountFlags::NOATIME;
        let mounted =
            options.into_with_c_str(|it| rustix::mount::mount(&node, at, "ext4", flags, it));
        return mounted.context("mount it");
    }
    bail!("every free loop device was taken by another program")
}

/// The parts that have been written. Room that is only reserved counts as a hole.
fn written(file: &File) -> Result<Vec<Range<u64>>> {
    let (mut parts, mut end) = (Vec::new(), 0);
    while let Some(start) = unless(&[libc::ENXIO], seek(file, SeekFrom::Data(end)))? {
        end = seek(file, SeekFrom::Hole(start))?;
        parts.push(start..end);
    }
    Ok(parts)
}

/// Gives the host back what was reserved and never written. The disk must not be mounted.
pub fn trim(file: &File) -> Result<()> {
    let (size, mut next) = (file.metadata()?.len(), 0);
    for part in written(file)?
        .into_iter()
        .chain(std::iter::once(size..size))
    {
        if next < part.start {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(file, hole, next, part.start - next)?;
        }
        next = part.end;
    }
    Ok(())
}

/// Nothing may write to the disk meanwhile. Where the host's filesystem can share blocks, it does.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let (from, to) = (
        File::open(from)?,
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(to)?,
    );
    let parts = written(&from)?;
    let size = parts.iter().map(|it| it.end - it.start).sum::<u64>();
    ensure!(
        size + host::SPARED <= host::room(&to)?,
        "the host has no room for a copy of its {}",
        show_size(size)
    );
    to.set_len(from.metadata()?.len())?;
    for Range { mut start, end } in parts {
        while start < end {
            let (mut target, length) = (start, (end - start) as usize);
            let copied = rustix::fs::copy_file_range(
                &from,
                Some(&mut start),
                &to,
                Some(&mut target),
                length,
            )?;
            ensure!(copied > 0, "its disk has shrunk");
        }
    }
    Ok(())
}
