//! Opens the host's side of a mount.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Host, IdMap, Rootfs, What};
use base::error::{Context, Result};

/// Names a host path of the plan, so that a request from inside the container can't name another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    Root,
    /// The source of the bind with this index.
    Bind(usize),
}

impl Source {
    pub fn path(self, plan: &Rootfs) -> Result<&Path> {
        match self {
            Self::Root => Ok(&plan.path),
            Self::Bind(index) => match plan.mounts.get(index).map(|m| &m.what) {
                Some(What::Bind { source, .. }) => Ok(source),
                _ => None.context("no such bind in the plan"),
            },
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

/// The source and the mappings of the id-mapped bind with this index.
pub fn idmapped(plan: &Rootfs, index: usize) -> Result<(&Path, &IdMap)> {
    match plan.mounts.get(index).map(|it| &it.what) {
        Some(What::Bind {
            source,
            idmap: Some(idmap),
            ..
        }) => Ok((source, idmap)),
        _ => None.context("no such idmapped bind in the plan"),
    }
}
