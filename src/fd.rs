//! Small things that are done with a descriptor.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, MemfdFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;

use crate::error::{Context, Result, bail};

/// A path that leads to the same file, and that is short enough for a socket's address.
pub fn path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub fn kind(fd: impl AsFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

/// Whether both are one file, as standard output and error are after `2>&1`.
pub fn is_same(a: impl AsFd, b: impl AsFd) -> Result<bool> {
    let (a, b) = (rustix::fs::fstat(a)?, rustix::fs::fstat(b)?);
    Ok((a.st_dev, a.st_ino) == (b.st_dev, b.st_ino))
}

/// Whether `name` in a folder, or with no name the file itself, is the top of a mount.
pub fn is_mount(fd: impl AsFd, name: &str) -> Result<bool> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let stat = rustix::fs::statx(fd, name, flags, StatxFlags::empty())?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// A file in memory. As a program's stream it can't block anybody, as a pipe could.
pub fn scratch() -> Result<File> {
    let file =
        rustix::fs::memfd_create("stockade", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    file.map(File::from).context("make a file in memory")
}

/// What was written to the first `limit` bytes of a file.
pub fn text(file: &File, limit: usize) -> Result<String> {
    let mut bytes = vec![0; limit];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).trim().into())
}

/// Opens a path of the caller's, on which a workload may have left a link, as in a workspace. It follows only a link
/// that lies in the host's root itself, and those that name the caller's own descriptors.
pub fn open_unlinked(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    if is_own_stream(path) {
        return Ok(rustix::fs::open(path, flags, mode)?);
    }
    let mut parts = path.components();
    let top = if path.is_absolute() {
        PathBuf::from_iter(parts.by_ref().take(2))
    } else {
        PathBuf::new()
    };
    let path = PathBuf::from_iter(top.canonicalize().unwrap_or(top).components().chain(parts));
    match rustix::fs::openat2(CWD, &path, flags, mode, ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP) => bail!(
            "there is a link on its way, which a workload could have made. Give its real path"
        ),
        opened => Ok(opened?),
    }
}

/// Such as `/dev/stdout` or `/dev/fd/3`.
pub fn is_own_stream(path: &Path) -> bool {
    path.parent().is_some_and(|it| {
        ["/dev", "/dev/fd", "/proc/self/fd"]
            .iter()
            .any(|known| it == Path::new(known))
    })
}

/// The folder that holds `path`, as [`open_unlinked`] finds it, and a path to the same name through that.
pub fn beside(path: &Path) -> Result<(OwnedFd, PathBuf)> {
    let name = path.file_name().context("it names no file")?;
    let parent = path
        .parent()
        .filter(|it| *it != Path::new(""))
        .unwrap_or(".".as_ref());
    let folder = open_unlinked(parent, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
    let through = Path::new(&self::path(&folder)).join(name);
    Ok((folder, through))
}
