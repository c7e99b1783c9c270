//! Opens the host's side of a mount.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Host, Rootfs, What, clone_tree};
use crate::error::{Context, Result};
use crate::sys::mount::{Attributes, set_attributes};

/// Names a host path of the plan, so that a request from inside the container can't name another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    Root,
    /// The source of the bind with this index.
    Bind(usize),
    /// That bind as a detached, idmapped mount, which only the host can make.
    Idmapped(usize),
}

impl Source {
    pub fn path(self, plan: &Rootfs) -> Result<&Path> {
        match self {
            Self::Root => Ok(&plan.path),
            Self::Bind(index) | Self::Idmapped(index) => {
                match plan.mounts.get(index).map(|m| &m.what) {
                    Some(What::Bind { source, .. }) => Ok(source),
                    _ => None.context("no such bind in the plan"),
                }
            }
        }
    }

    /// Opens it here, or asks the host if the user namespace lacks the permission.
    pub(super) fn open(self, plan: &Rootfs, host: &dyn Host) -> Result<OwnedFd> {
        let path = self.path(plan)?;
        match open_source(None, path, plan.strict) {
            Err(Errno::ACCESS) => host.open(self),
            result => result.with_context(|| format!("open {}", path.display())),
        }
    }
}

/// A handle to a host path, seen from `root` if that is another mount namespace's. With `strict`
/// no link is followed, since the policy checked a path that had none.
pub fn open_source(root: Option<BorrowedFd>, path: &Path, strict: bool) -> Result<OwnedFd, Errno> {
    let mut resolve = ResolveFlags::empty();
    resolve.set(ResolveFlags::NO_SYMLINKS, strict);
    resolve.set(ResolveFlags::IN_ROOT, root.is_some());
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(root.unwrap_or(CWD), path, flags, Mode::empty(), resolve)
}

/// The bind with this index as a detached mount that applies its mappings, or else `container`'s.
pub fn idmapped_tree(plan: &Rootfs, index: usize, container: BorrowedFd) -> Result<OwnedFd> {
    let Some(What::Bind {
        source,
        recursive,
        idmap: Some(idmap),
    }) = plan.mounts.get(index).map(|m| &m.what)
    else {
        return None.context("no such idmapped bind in the plan");
    };
    let file = open_source(None, source, plan.strict)
        .with_context(|| format!("open {}", source.display()))?;
    let tree = clone_tree(file.as_fd(), *recursive).context("copy the mount")?;
    // A copy made on the host is a peer of the host's mount, and would carry mounts back to it.
    if plan
        .propagation
        .is_none_or(|propagation| propagation.kind != libc::MS_SHARED)
    {
        let slave = Attributes {
            propagation: libc::MS_SLAVE,
            ..Attributes::default()
        };
        set_attributes(tree.as_fd(), true, slave).context("make the mount a slave")?;
    }
    let own = idmap.ids.as_ref().map(|ids| ids.namespace()).transpose()?;
    let mapping = Attributes {
        idmap: Some(own.as_ref().map_or(container, AsFd::as_fd)),
        ..Attributes::default()
    };
    set_attributes(tree.as_fd(), idmap.recursive, mapping).context("set MOUNT_ATTR_IDMAP")?;
    Ok(tree)
}
