//! Resolves paths inside a root filesystem that somebody hostile may have made.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2};
use rustix::io::Errno;

use crate::enforce::ids;
use base::error::{Context, Error, Result, ensure, unless};
use base::{fd, input};
use bundle::ContainerPath;

/// As many symbolic links as the kernel follows.
const MAX_LINKS: u32 = 40;

/// A container's root folder. No link or `..` leads out of it, and what is opened through it is
/// from then on used by descriptor alone.
pub struct Root {
    folder: OwnedFd,
    /// The first of the container's leased ids.
    lease: Option<u32>,
    /// Whether it is the caller's own root, which no path can leave in any case.
    is_own: bool,
}

impl Root {
    /// Makes `path` the working folder. No link in `/proc` can lead that to the host.
    pub fn enter(&self, path: &ContainerPath) -> Result<()> {
        let folder = self.open_as(path, OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(rustix::process::fchdir(folder)?)
    }

    /// `path` is a folder on the host, or `/` once inside the container.
    pub fn at(path: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(path, flags, Mode::empty()).map(Self::from);
        root.with_context(|| format!("open the root filesystem {}", path.display()))
    }

    /// The caller's own root, for gVisor, which has no `openat2`. It follows the links in `/proc`.
    pub fn own() -> Result<Self> {
        let is_own = true;
        Self::at(Path::new("/")).map(|root| Self { is_own, ..root })
    }

    pub fn leased(self, lease: Option<u32>) -> Self {
        Self { lease, ..self }
    }

    /// Runs `work`, which makes files in `folder`. If one of the leased ids owns the folder, the files
    /// belong to the container's root, and otherwise to the caller.
    pub fn making_in<T>(&self, folder: impl AsFd, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(first) = self.lease else {
            return work();
        };
        let is_containers = bundle::lease::is_within(first, rustix::fs::fstat(folder)?.st_uid);
        ids::making_as(is_containers.then_some(first), work)
    }

    /// Whether `file` is the root itself.
    pub fn is(&self, file: BorrowedFd) -> Result<bool> {
        let wanted = StatxFlags::INO | StatxFlags::MNT_ID;
        let examine = |file| rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, wanted);
        let (ours, theirs) = (examine(self.as_fd())?, examine(file)?);
        Ok((ours.stx_mnt_id, ours.stx_ino) == (theirs.stx_mnt_id, theirs.stx_ino))
    }

    /// A handle (`O_PATH`) to what `path` leads to.
    pub fn open(&self, path: &ContainerPath) -> Result<OwnedFd> {
        self.open_as(path, OFlags::PATH)
    }

    pub fn open_as(&self, path: &ContainerPath, flags: OFlags) -> Result<OwnedFd> {
        self.resolve(path.as_str().as_bytes(), flags, ResolveFlags::empty())
            .with_context(|| format!("open {path}"))
    }

    /// Like `open`, for what may not exist.
    pub fn find(&self, path: &ContainerPath) -> Result<Option<OwnedFd>> {
        unless(&[libc::ENOENT, libc::ENOTDIR], self.open(path))
    }

    /// Reads a regular file of at most `limit` bytes, if there is one. Nothing else is opened for
    /// reading: a FIFO would block, and opening a device acts on the host.
    pub fn read(&self, path: &ContainerPath, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(handle) = self.find(path)? else {
            return Ok(None);
        };
        let kind = fd::kind(&handle)?;
        if kind == FileType::CharacterDevice {
            // Masked with /dev/null.
            return Ok(None);
        }
        let is_file = kind.is_file();
        ensure!(is_file, "the container's {path} is not a regular file");
        let file = self.open_as(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        ensure!(
            fd::is_same(&file, &handle)?,
            "the container's {path} was replaced while it was being opened"
        );
        let contents = input::read_bytes(File::from(file), limit).map(Some);
        contents.with_context(|| format!("read the container's {path}"))
    }

    /// Opens what is at `path`, making a folder and its parents if there is nothing.
    pub fn create_folder(&self, path: &ContainerPath) -> Result<OwnedFd> {
        let made = self.create(path.as_str().as_bytes(), FileType::Directory, MAX_LINKS);
        made.with_context(|| format!("make the folder {path}"))
    }

    /// For an archive, whose names need not be text. With `makes`, it is like `create_folder`.
    pub fn entry(&self, path: &Path, makes: bool) -> Result<OwnedFd> {
        let path = [b"/", path.as_os_str().as_encoded_bytes()].concat();
        Ok(match makes {
            true => self.create(&path, FileType::Directory, MAX_LINKS),
            false => self.resolve(&path, OFlags::PATH, ResolveFlags::empty()),
        }?)
    }

    /// Opens what is at `path`, making an empty file and its parents if there is nothing.
    pub fn create_file(&self, path: &ContainerPath) -> Result<OwnedFd> {
        let made = self.create(path.as_str().as_bytes(), FileType::RegularFile, MAX_LINKS);
        made.with_context(|| format!("make the file {path}"))
    }

    /// Like `create_folder`, where no part of the path may be a symbolic link.
    pub fn create_real_folder(&self, path: &ContainerPath) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        let open = || self.resolve(path.as_str().as_bytes(), flags, ResolveFlags::NO_SYMLINKS);
        let folder = match open() {
            Err(Errno::NOENT) => self.create_folder(path).map(|_| open())?,
            found => found,
        };
        folder.with_context(|| format!("{path} must be mounted on ordinary directory, not a link"))
    }

    fn resolve(&self, path: &[u8], flags: OFlags, extra: ResolveFlags) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | extra;
        let flags = flags | OFlags::CLOEXEC;
        if self.is_own {
            let mut flags = flags;
            flags.set(OFlags::NOFOLLOW, extra.contains(ResolveFlags::NO_SYMLINKS));
            return rustix::fs::open(path, flags, Mode::empty());
        }
        let open = || openat2(&self.folder, path, flags, Mode::empty(), resolve);
        // The kernel gives up on a `..` if anything on the host was renamed or mounted meanwhile.
        let is_final = |result: &Result<_, _>| !matches!(result, Err(Errno::AGAIN));
        let mut attempts = std::iter::repeat_with(open).take(1000);
        attempts.find(is_final).unwrap_or(Err(Errno::AGAIN))
    }

    fn create(&self, path: &[u8], kind: FileType, links: u32) -> Result<OwnedFd, Errno> {
        match self.resolve(path, OFlags::PATH, ResolveFlags::empty()) {
            Err(Errno::NOENT) => {}
            result => return result,
        }
        let slash = path.iter().rposition(|&byte| byte == b'/');
        let slash = slash.ok_or(Errno::NOENT)?;
        let (parent, name) = (&path[..slash.max(1)], &path[slash + 1..]);
        if parent == path {
            return Err(Errno::NOENT);
        }
        let folder = self.create(parent, FileType::Directory, links)?;
        let make = || match (name, kind) {
            (b"" | b"." | b"..", _) => Ok(()),
            (_, FileType::Directory) => rustix::fs::mkdirat(&folder, name, Mode::from(0o755)),
            _ => rustix::fs::mknodat(&folder, name, kind, Mode::from(0o644), 0),
        };
        let as_errno =
            |error: Error| Errno::from_raw_os_error(error.errno().unwrap_or(libc::EPERM));
        match self.making_in(&folder, || Ok(make())).map_err(as_errno)? {
            // A link to nothing yet: make what it names, still inside the root.
            Err(Errno::EXIST) => {
                if let Ok(target) = rustix::fs::readlinkat(&folder, name, Vec::new()) {
                    let is_absolute = target.as_bytes().starts_with(b"/");
                    let base = if is_absolute { &[] } else { &path[..=slash] };
                    let target = [base, target.as_bytes()].concat();
                    self.create(&target, kind, links.checked_sub(1).ok_or(Errno::LOOP)?)?;
                }
            }
            made => made?,
        }
        self.resolve(path, OFlags::PATH, ResolveFlags::empty())
    }
}

impl From<OwnedFd> for Root {
    fn from(folder: OwnedFd) -> Self {
        Self {
            folder,
            lease: None,
            is_own: false,
        }
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
