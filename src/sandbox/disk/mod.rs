//! Where a sandbox's own changes to its root are stored.

mod ballast;
mod device;
mod gauge;
mod links;
mod reserver;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use rustix::fs::{IFlags, Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags};

pub use device::{copy, lock};
pub use gauge::measure;
pub use links::may_have_hard_links;

use self::ballast::Ballast;
use self::gauge::Gauge;
use self::reserver::Reserver;
use base::error::{Context, Result, ensure};
use base::input::MIB;
use base::units::show_size;
use files::layers::{self, DISK, FILES};
use linux::host::{self, DATA};
use policy::Storage;

/// These keep its file sparse.
const FORMAT: &str = "-qF -t ext4 -m 0 -O ^resize_inode,sparse_super2 -E nodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0";
/// A loop device makes a hole in its file when it is told to discard or to zero blocks, which would give away room
/// that is reserved. So there is no `discard`, and `dioread_nolock` has ext4 split an unwritten extent, not zero it.
const OPTIONS: &str = "noinit_itable,noauto_da_alloc,nodiscard,dioread_nolock";

/// What keeps a sandbox within its size, and needs looking after.
pub enum Bound {
    Reserver(Reserver),
    Gauge(Gauge),
}

impl Bound {
    /// No workload may write until this has returned.
    pub fn await_ready(&mut self) -> Result<()> {
        match self {
            Self::Reserver(it) => it.await_ballast(),
            Self::Gauge(_) => Ok(()),
        }
    }

    /// When to [`Self::look`] again.
    pub fn due(&mut self) -> &mut Option<Instant> {
        match self {
            Self::Reserver(it) => &mut it.due,
            Self::Gauge(it) => &mut it.due,
        }
    }

    /// `is_used` is whether a command or a copy is under way. It fails if the sandbox has to stop.
    pub fn look(&mut self, is_used: bool) -> Result<()> {
        match self {
            Self::Reserver(it) => it.look(is_used),
            Self::Gauge(it) => it.look(is_used)?,
        }
        Ok(())
    }
}

/// Storage that is mounted, and has the two folders of an overlay.
pub struct Own {
    pub folder: PathBuf,
    /// What it is, in words.
    pub what: String,
    pub bound: Option<Bound>,
}

/// Mounts it at `place/disk`. It is in the folder `kept`, or else the kernel frees it with the last process.
pub fn mount(place: &Path, storage: Storage, kept: Option<&Path>) -> Result<Own> {
    let folder = place.join("disk");
    fs::create_dir(&folder)?;
    kept.iter().try_for_each(fs::create_dir_all)?;
    let (what, bound) = match (storage, kept) {
        (Storage::Memory(size), _) => {
            layers::mount_tmpfs(&folder, size)?;
            (
                format!("in at most {} of its memory", show_size(size)),
                None,
            )
        }
        (Storage::Disk(size), Some(kept)) if host::is_rootless() => {
            rustix::mount::mount_bind(kept, &folder)?;
            let gauge = Gauge::new(&folder, size)?;
            (
                format!("in a folder of at most {}", show_size(size)),
                Some(Bound::Gauge(gauge)),
            )
        }
        (Storage::Disk(asked), _) => {
            let make = || {
                let file =
                    kept.map_or_else(|| make_unnamed(asked), |it| open_or_make(it, asked))?;
                device::mount(&file, &folder, MountFlags::empty(), OPTIONS)?;
                Ok((file.metadata()?.len(), Reserver::new(&folder, file)?))
            };
            let made: Result<_> = make();
            let (size, reserver) = made.context("make the sandbox's disk")?;
            (
                format!("on a disk of {}", show_size(size)),
                Some(Bound::Reserver(reserver)),
            )
        }
    };
    [FILES, "work"]
        .iter()
        .try_for_each(|it| fs::create_dir_all(folder.join(it)))?;
    Ok(Own {
        folder,
        what: format!("its own, {what}"),
        bound,
    })
}

/// Returns the folder with the files of a layer, or `None` if it has none. One that is a disk is mounted at `at`.
pub fn open_layer(layer: &Path, at: &Path) -> Result<Option<PathBuf>> {
    if layer.join(FILES).exists() {
        return Ok(Some(layer.join(FILES)));
    }
    let Some(file) = base::error::unless(&[libc::ENOENT], File::open(layer.join(DISK)))? else {
        return Ok(None);
    };
    fs::create_dir_all(at)?;
    device::mount(&file, at, MountFlags::RDONLY, "")?;
    Ok(Some(at.join(FILES)).filter(|it| it.exists()))
}

/// Readies the storage in `folder` to lie unused or to be a layer: all of it is written, a disk's journal is replayed,
/// and the host gets back the room that was reserved. `place` is a tmpfs of this process's own. Returns whether there is any.
pub fn settle(folder: &Path, place: &Path) -> Result<bool> {
    if !folder.join(DISK).exists() {
        let files = base::error::unless(&[libc::ENOENT], File::open(folder.join(FILES)))?;
        return Ok(files.map(rustix::fs::syncfs).transpose()?.is_some());
    }
    let (file, at) = (lock(&folder.join(DISK))?, place.join("settling"));
    fs::create_dir_all(&at)?;
    device::mount(&file, &at, MountFlags::empty(), OPTIONS)?;
    let reclaimed = Ballast::new(&at, file).and_then(|it| it.reclaim(it.free()?));
    rustix::mount::unmount(&at, UnmountFlags::empty())?;
    let file = reclaimed.and_then(|()| lock(&folder.join(DISK)))?;
    device::trim(&file)?;
    Ok(file.sync_all().map(|()| true)?)
}

/// The same for a disk that is mounted at `at`, and that nothing uses. It is read-only afterwards.
pub fn settle_mounted(folder: &Path, at: &Path) -> Result<()> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(folder.join(DISK))?;
    Ballast::new(at, file.try_clone()?).and_then(|it| it.reclaim(it.free()?))?;
    rustix::mount::mount_remount(at, MountFlags::RDONLY | MountFlags::NODEV, "")?;
    device::trim(&file)?;
    Ok(file.sync_all()?)
}

/// Whether `folder` has a disk that can be mounted read-only.
pub fn is_clean(folder: &Path) -> bool {
    // The superblock's incompatible features, one of which is that the journal needs recovery.
    let (mut features, at, needs_recovery) = ([0], 1024 + 0x60, 4);
    let read = File::open(folder.join(DISK)).and_then(|it| it.read_exact_at(&mut features, at));
    read.is_ok() && features[0] & needs_recovery == 0
}

/// Whether the host has so little room that the sandboxes' disks can't grow.
pub fn is_host_full() -> bool {
    let room = || host::room(File::open(DATA)?);
    !host::is_rootless() && room().is_ok_and(|it| it < host::SPARED + reserver::LEAST)
}

/// Its contents never outlive a crash, so it has no journal.
fn make_unnamed(asked: u64) -> Result<File> {
    let (size, flags) = (
        host::disk_size(asked)?,
        OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
    );
    let file = rustix::fs::open(DATA, flags, Mode::RUSR | Mode::WUSR);
    let file = File::from(file.with_context(|| format!("make a file in {DATA}"))?);
    format(&file, size, &["-O", "^has_journal"]).map(|()| file)
}

fn open_or_make(folder: &Path, asked: u64) -> Result<File> {
    let (path, draft) = (folder.join(DISK), folder.join("disk.new"));
    if !path.exists() {
        let size = host::disk_size(asked)?;
        // A larger disk would get a larger journal, all of which is reserved on the host.
        let journal: &[&str] = if size >= 1024 * MIB {
            &["-J", "size=16"]
        } else {
            &[]
        };
        let flags = OFlags::CREATE | OFlags::TRUNC | OFlags::RDWR | OFlags::CLOEXEC;
        format(
            &rustix::fs::open(&draft, flags, Mode::RUSR | Mode::WUSR)?.into(),
            size,
            journal,
        )?;
        fs::rename(draft, &path)?;
        folder
            .ancestors()
            .take(2)
            .try_for_each(|it| File::open(it)?.sync_all())?;
    }
    lock(&path)
}

/// mke2fs returns once its work is on the disk.
fn format(file: &File, size: u64, more: &[&str]) -> Result<()> {
    // Otherwise btrfs needs new room for each write to a block but the first. Other filesystems refuse the flag.
    let _ = rustix::fs::ioctl_getflags(file)
        .and_then(|flags| rustix::fs::ioctl_setflags(file, flags | IFlags::NOCOW));
    file.set_len(size)?;
    let program = host::find_program("mke2fs").context("mke2fs is missing. Install e2fsprogs")?;
    let output = Command::new(program)
        .args(FORMAT.split(' '))
        .args(more)
        .arg("/proc/self/fd/0")
        .env_clear()
        .stdin(file.try_clone()?)
        .stdout(Stdio::null())
        .output()
        .context("run mke2fs")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "mke2fs failed: {}", errors.trim());
    Ok(())
}
