//! Opens the paths that a caller names, on which a workload may have left a link or a FIFO.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::error::{Context, Error, Result, ensure, unless};
use crate::system_folders;

/// As many as the kernel follows.
pub const MOST_LINKS: usize = 40;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// Which links are followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// Links in a folder that no workload is given to write.
    Systems,
    /// Root's links too, unless they are marked as a workload's. This is for the paths of an engine or an operator, who may
    /// have moved a folder anywhere.
    Roots,
}

/// Opens a path of the caller's. It follows only the system's own links.
pub fn open_unlinked(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    open_following(path, flags, mode, Links::Systems)
}

/// Each step is taken from a descriptor, so nothing can be swapped in between the check and the use.
pub fn open_following(path: &Path, flags: OFlags, mode: Mode, links: Links) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    let (mut start, mut rest) = (None::<OwnedFd>, path.to_owned());
    for _ in 0..=MOST_LINKS {
        let from = start.as_ref().map_or(CWD, AsFd::as_fd);
        match rustix::fs::openat2(from, &rest, flags, mode, ResolveFlags::NO_SYMLINKS) {
            Err(Errno::LOOP) => {}
            opened => return Ok(opened?),
        }
        let mut folder = rustix::fs::openat(from, ".", HANDLE, Mode::empty());
        let mut names = rest.iter();
        let found = loop {
            let Some(name) = names.next() else { break None };
            // An absolute path needs no right to the working folder.
            let from = match name == "/" {
                true => CWD,
                false => folder.as_ref().map_err(|errno| *errno)?.as_fd(),
            };
            let next = rustix::fs::openat(from, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
            if super::kind(&next)?.is_symlink() {
                break Some((name, next));
            }
            folder = Ok(next);
        };
        // The link has gone since.
        let Some((name, link)) = found else { continue };
        let (folder, after) = (folder?, names.as_path());
        let is_last = after.as_os_str().is_empty();
        (start, rest) = if rustix::fs::fstatfs(&folder)?.f_type == libc::PROC_SUPER_MAGIC {
            // The kernel made it, and its text may be no path.
            if is_last {
                return Ok(rustix::fs::openat(&folder, name, flags, mode)?);
            }
            let next = rustix::fs::openat(&folder, name, HANDLE, Mode::empty())?;
            (Some(next), after.into())
        } else {
            let place = name_of(&folder)?.join(name);
            let is_followed = links == Links::Roots
                && is_roots(&rustix::fs::fstat(&link)?)
                && !super::marks::is_workloads(&place);
            if !is_followed && !is_systems(&folder)? {
                return Err(untrusted_link(path, &place));
            }
            let target = rustix::fs::readlinkat(&link, "", Vec::new())?;
            let target = Path::new(std::ffi::OsStr::from_bytes(target.as_bytes()));
            let whole = match is_last {
                true => target.into(),
                false => target.join(after),
            };
            (Some(folder), whole)
        };
    }
    Err(Errno::LOOP.into())
}

fn untrusted_link(path: &Path, link: &Path) -> Error {
    // A file that is yet to be made has only a folder to resolve.
    let new = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let target = || link.with_file_name(fs::read_link(link).unwrap_or_default());
    let real = path.canonicalize().ok();
    let real = real.or_else(|| new().filter(|it| !it.is_symlink()));
    let real = real.unwrap_or_else(target);
    Error::new(format!(
        "there is a link on its way, {link:?}, which a workload could have made. If you mean {real:?}, give that real path"
    ))
}

fn name_of(file: impl AsFd) -> Result<PathBuf> {
    Ok(fs::read_link(super::path(&file))?)
}

fn is_systems(folder: &OwnedFd) -> Result<bool> {
    let real = name_of(folder)?;
    if !system_folders::is_systems(&real) {
        return Ok(false);
    }
    // A folder of another mount namespace has a name that means something else here.
    let named = rustix::fs::open(&real, HANDLE, Mode::empty());
    let Some(named) = unless(&[libc::ENOENT], named)? else {
        return Ok(false);
    };
    let is_closed = |it: &Path| rustix::fs::stat(it).is_ok_and(|stat| is_only_roots(&stat));
    Ok(super::is_same(named, folder)? && real.ancestors().all(is_closed))
}

/// In a user namespace the host's root goes by another number, which is that of the owner of `/`.
fn is_roots(stat: &Stat) -> bool {
    stat.st_uid == 0 || rustix::fs::stat("/").is_ok_and(|top| top.st_uid == stat.st_uid)
}

/// Whether nobody but root can change a file, or replace what root has put in a folder.
pub fn is_only_roots(stat: &Stat) -> bool {
    let is_link = FileType::from_raw_mode(stat.st_mode).is_symlink();
    is_roots(stat) && (is_link || stat.st_mode & 0o022 == 0 || stat.st_mode & libc::S_ISVTX != 0)
}

/// The path with no link in it. Whoever opens that later has to follow none.
pub fn real_path(path: &Path, links: Links) -> Result<PathBuf> {
    // Most paths are their own answer, and asking `/proc` is slow.
    let is_plain = path.is_absolute() && path.iter().all(|name| name != "..");
    let open = || rustix::fs::openat2(CWD, path, HANDLE, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    if is_plain && open().is_ok() {
        return Ok(path.components().collect());
    }
    let real = name_of(open_following(path, HANDLE, Mode::empty(), links)?)?;
    ensure!(real.is_absolute(), "it is no file or folder with a name");
    Ok(real)
}

/// Like [`real_path`], for a path whose last names need not exist yet.
pub fn real_path_to_be(path: &Path, links: Links) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    for known in path.ancestors() {
        if let Some(real) = unless(&[libc::ENOENT], real_path(known, links))? {
            let missing = path.iter().skip(known.iter().count());
            return Ok(real.iter().chain(missing).collect());
        }
    }
    Ok(path)
}

/// Opens a path of the caller's for reading. A pipe has to be one of the caller's own, since a FIFO that a workload left would never end.
pub fn open_input(path: &Path, links: Links) -> Result<File> {
    if is_own_stream(path) {
        return Ok(File::open(path)?);
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = open_following(path, flags, Mode::empty(), links)?;
    ensure!(
        !super::kind(&file)?.is_fifo() || rustix::fs::fstatfs(&file)?.f_type == PIPEFS_MAGIC,
        "it is a FIFO, which a workload could have made. If it is yours, give it as <(cat FILE)"
    );
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

/// Whether the path names one of the caller's descriptors, such as `/dev/stdout` or `/dev/fd/3`.
pub fn is_own_stream(path: &Path) -> bool {
    let folders = ["/dev", "/dev/fd", "/proc/self/fd"].map(Path::new);
    path.parent().is_some_and(|it| folders.contains(&it))
}

/// The folder that holds `path`, as [`open_following`] finds it, and a path to the same name through that.
pub fn beside(path: &Path, links: Links) -> Result<(OwnedFd, PathBuf)> {
    let name = path.file_name().context("it names no file")?;
    let parent = path.parent().filter(|it| *it != Path::new(""));
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    let folder = open_following(parent.unwrap_or(".".as_ref()), flags, Mode::empty(), links)?;
    let through = Path::new(&super::path(&folder)).join(name);
    Ok((folder, through))
}
