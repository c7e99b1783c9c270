//! The container's view of its cgroups.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode};

use super::{Flags, Mount, Root, attach, clone_tree, mount_on, open_source};
use crate::enforce::cgroup::Hierarchy;
use crate::enforce::labels;
use base::error::{Context, Result};
use sys::mount::{Attributes, set_attributes};

const HOST_FOLDER: &str = "/sys/fs/cgroup";

/// With `own_only`, a v2 tree shows the container's folder rather than the whole of the host's.
pub(super) fn mount(
    root: &Root,
    mount: &Mount,
    target: BorrowedFd,
    hierarchies: &[Hierarchy],
    own_only: bool,
    label: &str,
) -> Result<OwnedFd> {
    let own = match hierarchies {
        [] => None,
        [only] if only.name.is_empty() => Some(only.path.as_path()),
        _ => return mount_v1(root, mount, target, hierarchies, label),
    };
    let is_v2 =
        own.is_some() || rustix::fs::statfs(HOST_FOLDER)?.f_type == libc::CGROUP2_SUPER_MAGIC;
    // A user namespace may mount the filesystem only if it owns a cgroup namespace.
    if is_v2 && !own_only && mount_on(target, "cgroup", "cgroup2", mount.flags.set, "").is_ok() {
        return root.open(&mount.destination);
    }
    let folder = own.unwrap_or(Path::new(HOST_FOLDER));
    let source =
        open_source(None, folder, false).with_context(|| format!("open {}", folder.display()))?;
    let tree = clone_tree(source.as_fd(), true)?;
    restrict(tree.as_fd(), mount.flags)?;
    attach(tree.as_fd(), target)?;
    Ok(tree)
}

fn mount_v1(
    root: &Root,
    mount: &Mount,
    target: BorrowedFd,
    hierarchies: &[Hierarchy],
    label: &str,
) -> Result<OwnedFd> {
    mount_on(
        target,
        "tmpfs",
        "tmpfs",
        mount.writable(),
        &labels::in_options("mode=755", label),
    )?;
    let top = root.open(&mount.destination)?;
    // The image has no part in this new tmpfs, so names in it are safe to use.
    rustix::process::fchdir(&top)?;
    for Hierarchy { name, path, .. } in hierarchies {
        rustix::fs::mkdirat(CWD, name, Mode::from(0o755))
            .and_then(|()| rustix::mount::mount_bind(path, name))
            .with_context(|| format!("bind {}", path.display()))?;
        for controller in name.split(',').filter(|controller| controller != name) {
            rustix::fs::symlinkat(name, CWD, controller)
                .with_context(|| format!("link {controller}"))?;
        }
    }
    restrict(top.as_fd(), mount.flags)?;
    Ok(top)
}

fn restrict(tree: BorrowedFd, flags: Flags) -> Result<()> {
    let restrictions = libc::MS_RDONLY | libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    let (set, clear) = (flags.set & restrictions, 0);
    let change = Attributes::flags(Flags { set, clear }.to_attributes().set, 0);
    set_attributes(tree, true, change).context("set the mount's flags")
}
