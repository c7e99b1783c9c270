//! Turns a folder into a mount of its own, and then into the process's root.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::process::{chdir, chroot, fchdir, pivot_root};

use super::{Host, Propagation, Root, Rootfs, Source, attach, clone_tree};
use crate::enforce::mount_table;
use base::error::{Context, Result};
use sys::mount::{Attributes, set_attributes};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Switch {
    /// `pivot_root`, after which the host's mounts are gone from the namespace.
    Pivot,
    /// Moves the root over the host's, for a host that runs from its initramfs.
    Move,
    /// `chroot`, for a container in the host's mount namespace.
    Chroot,
}

pub(super) fn propagate(mount: BorrowedFd, kind: u64, recursive: bool) -> Result<(), Errno> {
    let mut change = Attributes::flags(0, 0);
    change.propagation = kind;
    set_attributes(mount, recursive, change)
}

pub(super) fn prepare(plan: &Rootfs, switch: Switch, host: &dyn Host) -> Result<Root> {
    let asked = plan.propagation.map(|it| it.kind);
    let is_shared = asked == Some(libc::MS_SHARED);
    if switch != Switch::Chroot {
        // Unless the bundle asks for sharing, nothing that is mounted here may reach the host.
        let kind = asked.filter(|&kind| kind != libc::MS_UNBINDABLE);
        let recursive = !is_shared || plan.propagation.is_some_and(|it| it.recursive);
        let host_root = Root::at(Path::new("/"))?;
        propagate(host_root.as_fd(), kind.unwrap_or(libc::MS_SLAVE), recursive)
            .context("set the root's propagation")?;
    }
    let folder = Source::Root.open(plan, host);
    let folder = folder.context("open the root filesystem")?;
    if switch != Switch::Chroot && is_shared {
        stop_sharing_mount_of(&folder).context("make the root's parent mount a slave")?;
    }
    let tree = match host.leased() {
        Some(leased) => super::leased_root(folder.as_fd(), &plan.path, leased)?,
        None => clone_tree(folder.as_fd(), true).context("copy the root filesystem's mount")?,
    };
    attach(tree.as_fd(), folder.as_fd()).context("mount the root filesystem")?;
    if asked != Some(libc::MS_SLAVE) {
        // Otherwise what the host mounts in that folder later would appear in the container.
        propagate(tree.as_fd(), libc::MS_PRIVATE, false).context("make the root private")?;
    }
    Ok(Root::from(tree).leased(host.leased().map(|it| it.first)))
}

/// `pivot_root` refuses a new root whose parent mount is shared.
fn stop_sharing_mount_of(folder: &OwnedFd) -> Result<()> {
    let mut folder = folder.try_clone()?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    for _ in 0..libc::PATH_MAX {
        match propagate(folder.as_fd(), libc::MS_SLAVE, false) {
            // Not yet the top of its mount.
            Err(Errno::EINVAL) => folder = openat(&folder, "..", flags, Mode::empty())?,
            result => return Ok(result?),
        }
    }
    Err(Errno::EINVAL.into())
}

pub(super) fn enter(root: &Root, switch: Switch, propagation: Option<Propagation>) -> Result<()> {
    let shared = propagation.is_some_and(|wanted| wanted.kind == libc::MS_SHARED);
    let host_root = shared.then(|| Root::at(Path::new("/"))).transpose()?;
    if let (Some(host_root), Switch::Pivot | Switch::Move) = (&host_root, switch) {
        // Unmounting the old root must not spread to the host.
        propagate(host_root.as_fd(), libc::MS_SLAVE, false).context("make the old root a slave")?;
    }
    fchdir(root).context("enter the root filesystem")?;
    match switch {
        Switch::Pivot => {
            // The old root ends up mounted on top of the new one, so it needs no folder there.
            pivot_root(".", ".").context("pivot_root")?;
            if let Some(host_root) = &host_root {
                propagate(host_root.as_fd(), libc::MS_SLAVE, true)
                    .context("make the old root a slave")?;
            }
            rustix::mount::unmount(".", UnmountFlags::DETACH).context("unmount the old root")?;
        }
        Switch::Move => {
            hide_kernel_mounts()?;
            rustix::mount::mount_move(".", "/").context("move the root filesystem")?;
            chroot(".").context("chroot")?;
        }
        Switch::Chroot => chroot(".").context("chroot")?,
    }
    chdir("/").context("enter the new root")?;
    // A private root is private already, and doing it again would undo the options of its mounts.
    if let Some(wanted) = propagation.filter(|wanted| wanted.kind != libc::MS_PRIVATE) {
        propagate(root.as_fd(), wanted.kind, wanted.recursive)
            .context("set linux.rootfsPropagation")?;
    }
    Ok(())
}

/// While an uncovered proc or sysfs remains in the namespace, the kernel lets a user namespace
/// mount a fresh one, with nothing masked.
fn hide_kernel_mounts() -> Result<()> {
    let root = std::env::current_dir().context("find the root filesystem")?;
    let mut table = mount_table::read("self")?;
    table.retain(|it| matches!(it.kind.as_str(), "proc" | "sysfs") && !it.point.starts_with(&root));
    for entry in table.iter().rev() {
        let place = entry.point.to_string_lossy().into_owned();
        let slave = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        match rustix::mount::mount_change(&place, slave) {
            // It went with a mount above it, or is out of reach beneath one.
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::INVAL) => continue,
            result => result.with_context(|| format!("make {place} a slave"))?,
        }
        // A user namespace can't unmount what it inherited, but it can cover it.
        rustix::mount::unmount(&place, UnmountFlags::DETACH)
            .or_else(|_| super::cover(&place))
            .with_context(|| format!("hide {place}"))?;
    }
    Ok(())
}
