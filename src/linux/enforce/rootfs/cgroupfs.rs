//! The container's view of its cgroups.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode};

use super::{Built, Flags, Mount, attach, clone_tree, mount_on, mount_tmpfs, open_source};
use crate::enforce::cgroup::{Hierarchy, MOUNT};
use base::error::{Context, Result};
use sys::mount::{Attributes, set_attributes};

impl Built<'_> {
    /// With `own_only`, a v2 tree shows the container's folder rather than the whole of the host's.
    pub(super) fn mount_cgroups(
        &self,
        mount: &Mount,
        target: BorrowedFd,
        hierarchies: &[Hierarchy],
        own_only: bool,
    ) -> Result<OwnedFd> {
        let own = match hierarchies {
            [] => None,
            [only] if only.name.is_empty() => Some(only.path.as_path()),
            _ => {
                mount_tmpfs(target, mount.writable(), "mode=755", &self.plan.label)?;
                let top = self.root.open(&mount.destination)?;
                bind_each(top.as_fd(), hierarchies)?;
                return restrict(top.as_fd(), mount.flags).map(|()| top);
            }
        };
        let is_v2 = own.is_some() || rustix::fs::statfs(MOUNT)?.f_type == libc::CGROUP2_SUPER_MAGIC;
        // A user namespace may mount the filesystem only if it owns a cgroup namespace.
        if is_v2 && !own_only && mount_on(target, "cgroup", "cgroup2", mount.flags.set, "").is_ok()
        {
            return self.root.open(&mount.destination);
        }
        let folder = own.unwrap_or(Path::new(MOUNT));
        let source = open_source(None, folder, false)
            .with_context(|| format!("open {}", folder.display()))?;
        let tree = clone_tree(source.as_fd(), true)?;
        restrict(tree.as_fd(), mount.flags)?;
        attach(tree.as_fd(), target)?;
        Ok(tree)
    }
}

/// The image has no part in `tmpfs`, which is new, so names in it are safe to use.
fn bind_each(tmpfs: BorrowedFd, hierarchies: &[Hierarchy]) -> Result<()> {
    rustix::process::fchdir(tmpfs)?;
    for Hierarchy { name, path, .. } in hierarchies {
        rustix::fs::mkdirat(CWD, name, Mode::from(0o755))
            .and_then(|()| rustix::mount::mount_bind(path, name))
            .with_context(|| format!("bind {}", path.display()))?;
        for controller in name.split(',').filter(|controller| controller != name) {
            rustix::fs::symlinkat(name, CWD, controller)
                .with_context(|| format!("link {controller}"))?;
        }
    }
    Ok(())
}

fn restrict(tree: BorrowedFd, flags: Flags) -> Result<()> {
    let restrictions = libc::MS_RDONLY | libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    let change = Attributes::flags(super::operation::as_attributes(flags.set & restrictions), 0);
    set_attributes(tree, true, change).context("set the mount's flags")
}
