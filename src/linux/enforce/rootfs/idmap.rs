//! Shows a mount's files under other owners, with no change to the files.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;

use super::{IdMap, clone_tree, overlay};
use crate::enforce::ids::Leased;
use crate::enforce::mount_table;
use crate::enforce::namespaces::{Handle, IdMaps};
use base::error::{Context, Error, Result};
use sys::mount::{Attributes, set_attributes};

/// Keeps the user namespace of each mapping, since each takes a process to make.
#[derive(Default)]
pub struct Mapper(RefCell<Vec<(IdMaps, Handle)>>);

impl Mapper {
    /// `tree` is a detached copy of `source`. Without mappings of its own it gets `container`'s.
    pub fn apply(
        &self,
        idmap: &IdMap,
        source: &Path,
        tree: BorrowedFd,
        container: Option<BorrowedFd>,
    ) -> Result<()> {
        let mut known = self.0.borrow_mut();
        if let Some(ids) = &idmap.ids
            && known.iter().all(|(it, _)| it != ids)
        {
            known.push((ids.clone(), ids.namespace()?));
        }
        let own = known.iter().find(|(it, _)| Some(it) == idmap.ids.as_ref());
        let namespace = own.map(|(_, handle)| handle.as_fd()).or(container);
        let namespace = namespace.context("it has no user namespace")?;
        match map(tree, idmap.recursive, namespace) {
            Err(Errno::EINVAL) if idmap.is_optional => Ok(()),
            mapped => mapped.map_err(|errno| explain(errno, source)),
        }
    }
}

/// A detached copy of a root filesystem, in which the image's root is the lease's. The caller must have a
/// mount namespace of its own.
pub fn leased_root(folder: BorrowedFd, path: &Path, leased: &Leased) -> Result<OwnedFd> {
    let tree = clone_tree(folder, true).context("copy the root filesystem's mount")?;
    match map(tree.as_fd(), false, leased.as_fd()) {
        Ok(()) => Ok(tree),
        Err(Errno::EINVAL) if overlay::is_overlay(folder)? => {
            let rebuilt = overlay::of_mapped_layers(folder, leased.first, &|layer, path| {
                map(layer, false, leased.as_fd()).map_err(|errno| explain(errno, path))
            });
            rebuilt
                .context("this kernel can't id-map an overlay, nor make it anew from its layers")
                .map_err(Error::unenforceable)
        }
        Err(errno) => Err(explain(errno, path)),
    }
}

fn map(tree: BorrowedFd, recursive: bool, namespace: BorrowedFd) -> Result<(), Errno> {
    let change = Attributes {
        idmap: Some(namespace),
        ..Attributes::default()
    };
    set_attributes(tree, recursive, change)
}

fn explain(errno: Errno, path: &Path) -> Error {
    let kind = || {
        let table = mount_table::read("self").ok()?;
        let file = super::open_source(None, path, false).ok()?;
        Some(mount_table::holding(&table, file).ok()??.kind.clone())
    };
    let cause = match kind().filter(|_| errno == Errno::EINVAL) {
        Some(kind) => format!("this kernel can't id-map its filesystem, {kind}"),
        None => format!("set MOUNT_ATTR_IDMAP: {}", Error::from(errno)),
    };
    let path = path.display();
    Error::new(format!("make an id-mapped mount of {path}: {cause}")).unenforceable()
}
