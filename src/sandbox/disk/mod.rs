//! The storage of a sandbox's own root. It is mounted in one mount namespace alone, and a disk's file has no
//! name, so the kernel frees both with the last process, even after a crash.

mod ballast;
mod reserver;

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::errno::Errno;
use rustix::fs::{CWD, FileType, IFlags, Mode, OFlags, makedev};
use rustix::mount::MountFlags;
use rustix::path::Arg;

pub use reserver::Reserver;

use base::error::{Context, Result, bail, ensure};
use base::units::show_size;
use linux::host::{self, DATA};
use policy::Storage;
use sys::loop_device;

/// Its contents never outlive a crash, so it has no journal. These also keep its file sparse.
const FORMAT: &str = "-qF -t ext4 -m 0 -O ^has_journal,^resize_inode,sparse_super2 -E nodiscard,lazy_itable_init=1,num_backup_sb=0";
/// A loop device makes a hole in its file when it is told to discard or to zero blocks, which would give away room
/// that is reserved. So there is no `discard`, and `dioread_nolock` has ext4 split an unwritten extent, not zero it.
const OPTIONS: &str = "noinit_itable,nobarrier,noauto_da_alloc,nodiscard,dioread_nolock";

/// Where an overlay's changes are, beneath its `place`.
pub const UPPER: &str = "disk/upper";

/// Mounts it at `place/disk`, and says what it is. A disk grows only while its reserver is looked after.
pub fn mount(place: &Path, storage: Storage) -> Result<(String, Option<Reserver>)> {
    let disk = place.join("disk");
    match storage {
        Storage::Memory(size) => {
            files::layers::mount_tmpfs(&disk, size)?;
            let what = format!("its own, in at most {} of its memory", show_size(size));
            Ok((what, None))
        }
        Storage::Disk(asked) => {
            let size = host::disk_size(asked)?;
            let make = || {
                let file = format(size)?;
                mount_file(&file, place, &disk)?;
                Reserver::new(&disk, file)
            };
            let reserver = make().context("make the sandbox's disk")?;
            let what = format!("its own, on a disk of {}", show_size(size));
            Ok((what, Some(reserver)))
        }
    }
}

fn mount_new(source: &Path, at: &Path, kind: &str, flags: MountFlags, options: &str) -> Result<()> {
    Ok(options.into_with_c_str(|it| rustix::mount::mount(source, at, kind, flags, it))?)
}

/// Whether the host has so little room that the sandboxes' disks can't grow.
pub fn is_host_full() -> bool {
    let room = || host::room(File::open(DATA)?);
    !host::is_rootless() && room().is_ok_and(|it| it < host::SPARED + reserver::LEAST)
}

fn format(size: u64) -> Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = rustix::fs::open(DATA, flags, Mode::RUSR | Mode::WUSR);
    let file = File::from(file.with_context(|| format!("make a file in {DATA}"))?);
    // Otherwise btrfs needs new room for each write to a block but the first. Other filesystems refuse the flag.
    let _ = rustix::fs::ioctl_getflags(&file)
        .and_then(|flags| rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW));
    file.set_len(size)?;
    let program = host::find_program("mke2fs").context("mke2fs is missing. Install e2fsprogs")?;
    let output = Command::new(program)
        .args(FORMAT.split(' '))
        .arg("/proc/self/fd/0")
        .env_clear()
        .stdin(file.try_clone()?)
        .stdout(Stdio::null())
        .output()
        .context("run mke2fs")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "mke2fs failed: {}", errors.trim());
    Ok(file)
}

/// The nodes are made in `place`, since a new device's may not be in `/dev` yet.
fn mount_file(file: &File, place: &Path, disk: &Path) -> Result<()> {
    let node = place.join("device");
    let open = |kind, major, minor| -> Result<File> {
        let _ = fs::remove_file(&node);
        let mode = Mode::RUSR | Mode::WUSR;
        rustix::fs::mknodat(CWD, &node, kind, mode, makedev(major, minor))?;
        let device = File::options().read(true).write(true).open(&node);
        device.context("open a loop device")
    };
    let control = open(FileType::CharacterDevice, 10, 237)?;
    fs::create_dir(disk)?;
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
        let flags = MountFlags::NODEV | MountFlags::NOATIME;
        return mount_new(&node, disk, "ext4", flags, OPTIONS).context("mount it");
    }
    bail!("every free loop device was taken by another program")
}
