//! One container's folder. It is held by descriptor, so that a command can't stray into a newer
//! container that took the same id.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation::{
    LockExclusive, NonBlockingLockExclusive, NonBlockingLockShared, Unlock,
};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, flock};
use rustix::io::{Errno, retry_on_intr};

use base::error::{Context, Result, unless};
use base::input::{self, MIB};

#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    fd: OwnedFd,
}

impl Folder {
    pub(super) fn open(path: PathBuf) -> Result<Option<Self>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&path, flags, Mode::empty());
        let fd = unless(&[libc::ENOENT], opened);
        let fd = fd.with_context(|| format!("open {}", path.display()))?;
        Ok(fd.map(|fd| Self { path, fd }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A name that no other folder has while this one exists.
    pub(super) fn unique_name(&self) -> Result<String> {
        let stat = rustix::fs::fstat(&self.fd)?;
        Ok(format!("{}-{}", stat.st_dev, stat.st_ino))
    }

    /// The same folder, by a descriptor that has no share in this one's lock.
    pub fn reopen(&self) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.fd, ".", flags, Mode::empty());
        Ok(Self {
            fd: fd.with_context(|| format!("open {}", self.path.display()))?,
            path: self.path.clone(),
        })
    }

    /// Waits for the lock. Returns false if the folder has been deleted meanwhile.
    pub fn lock(&self) -> Result<bool> {
        let failed = || format!("lock {}", self.path.display());
        retry_on_intr(|| flock(&self.fd, LockExclusive)).with_context(failed)?;
        self.is_in_place()
    }

    /// Like `lock`, but returns false rather than wait for more than a command that is only looking.
    pub fn take(&self) -> Result<bool> {
        for _ in 0..100 {
            let locked = flock(&self.fd, NonBlockingLockExclusive);
            if unless(&[libc::EWOULDBLOCK], locked)?.is_some() {
                return self.is_in_place();
            }
            if self.is_busy() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(false)
    }

    fn is_in_place(&self) -> Result<bool> {
        let ours = rustix::fs::fstat(&self.fd)
            .with_context(|| format!("examine {}", self.path.display()))?;
        Ok(rustix::fs::stat(&self.path)
            .is_ok_and(|now| (now.st_dev, now.st_ino) == (ours.st_dev, ours.st_ino)))
    }

    /// Releases the lock for the children that inherited it too, as closing would not.
    pub fn unlock(&self) -> Result<()> {
        flock(&self.fd, Unlock).with_context(|| format!("unlock {}", self.path.display()))
    }

    /// Whether a command, even this one, holds the lock.
    pub fn is_busy(&self) -> bool {
        let try_lock = |probe| flock(probe, NonBlockingLockShared);
        self.reopen().map(try_lock) == Ok(Err(Errno::WOULDBLOCK))
    }

    pub fn has(&self, name: &str) -> bool {
        rustix::fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let failed = || format!("read {}", self.path.join(name).display());
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.fd, name, flags, Mode::empty());
        let read = file
            .map_err(Into::into)
            .and_then(|it| input::read_bytes(File::from(it), 64 * MIB));
        unless(&[libc::ENOENT], read).with_context(failed)
    }

    /// Writes a file with exactly this mode. A reader may see it empty.
    pub fn write(&self, name: &str, contents: &[u8], mode: u32) -> Result<()> {
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let write = || -> Result<()> {
            let file = rustix::fs::openat(&self.fd, name, flags, Mode::from(mode))?;
            if mode & 0o077 != 0 {
                // The caller's umask may have taken those bits away.
                rustix::fs::fchmod(&file, Mode::from(mode))?;
            }
            Ok(File::from(file).write_all(contents)?)
        };
        write().with_context(|| format!("write {}", self.path.join(name).display()))
    }

    /// Writes a private file so that a reader sees all of it or what was there before.
    pub fn replace(&self, name: &str, contents: &[u8]) -> Result<()> {
        self.replace_after(name, contents, || Ok(()))
    }

    /// Like `replace`, for a file that records `change`. That is made only once the new contents are on the disk.
    pub fn replace_after(
        &self,
        name: &str,
        contents: &[u8],
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let draft = format!("{name}.new");
        let changed = self.write(&draft, contents, 0o600).and_then(|()| change());
        // A draft that stays is never read, and goes with the folder.
        changed.inspect_err(|_| _ = rustix::fs::unlinkat(&self.fd, &draft, AtFlags::empty()))?;
        rustix::fs::renameat(&self.fd, &draft, &self.fd, name)
            .with_context(|| format!("replace {}", self.path.join(name).display()))
    }

    /// Call it with the lock held. Returns false if that name is taken.
    pub fn rename(&mut self, name: &str) -> Result<bool> {
        let path = self.path.with_file_name(name);
        let renamed =
            rustix::fs::renameat_with(CWD, &self.path, CWD, &path, RenameFlags::NOREPLACE);
        Ok(unless(&[libc::EEXIST], renamed)?
            .map(|()| self.path = path)
            .is_some())
    }

    /// Call it with the lock held.
    pub fn remove(&self) -> Result<()> {
        let removed = unless(&[libc::ENOENT], std::fs::remove_dir_all(&self.path));
        removed
            .map(drop)
            .with_context(|| format!("remove {}", self.path.display()))
    }
}

/// Waits for the lock on a registry's folder, and holds it while the file is open.
pub(super) fn lock_registry(path: &Path) -> Result<File> {
    let registry = File::open(path)?;
    retry_on_intr(|| flock(&registry, LockExclusive))?;
    Ok(registry)
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
