//! For kernels that can id-map an overlay's layers, and not the overlay.
//!
//! The engine's mount stays, and a second overlay is made of the same folders. It writes to the same
//! upper layer, so the engine finds the container's changes where it expects them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags, fsmount};

use super::{Root, attach, clone_tree, mount_on, open_source};
use crate::enforce::ids;
use crate::enforce::mount_table::{self, Entry};
use base::error::{Context, Result, ensure, unless};
use base::fd;
use bundle::ContainerPath;

/// The options that say how the layers are to be read.
const KEPT: [&str; 4] = ["metacopy=", "redirect_dir=", "userxattr", "xino="];

/// Inside the engine's work folder, which two overlays can't share.
const WORK: &str = "stockade";

pub fn is_overlay(folder: BorrowedFd) -> Result<bool> {
    Ok(rustix::fs::fstatfs(folder)?.f_type == libc::OVERLAYFS_SUPER_MAGIC)
}

/// Returns the second overlay, detached. `map` gives each layer the ids of the lease that begins at `first`.
pub fn of_mapped_layers(
    folder: BorrowedFd,
    first: u32,
    map: &dyn Fn(BorrowedFd, &Path) -> Result<()>,
) -> Result<OwnedFd> {
    let table = mount_table::read("self")?;
    let overlay = mount_table::holding(&table, folder)?.context("its mount is not listed")?;
    let is_whole = fd::is_mount(folder, "")? && overlay.root == Path::new("/");
    ensure!(is_whole, "the root is only a part of it");
    let (layers, options) = layout(overlay)?;
    let copy = |path: &PathBuf| {
        let layer = open_source(None, path, false).and_then(|it| clone_tree(it.as_fd(), false));
        let layer = layer.with_context(|| format!("open the layer {}", path.display()))?;
        map(layer.as_fd(), path).map(|()| layer)
    };
    let layers: Vec<OwnedFd> = layers.iter().map(copy).collect::<Result<_>>()?;

    // A layer has to be attached while the overlay is made.
    let tmpfs = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&tmpfs)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    let stage = Root::from(fsmount(&tmpfs, flags, MountAttrFlags::empty())?);
    attach(stage.as_fd(), folder)?;
    for (number, layer) in layers.iter().enumerate() {
        let place = stage.create_folder(&ContainerPath::new(&number.to_string()))?;
        attach(layer.as_fd(), place.as_fd())?;
    }
    let merged = ContainerPath::new("merged");
    let target = stage.create_folder(&merged)?;
    // The overlay does its own work in the name of whoever mounted it.
    let mount = || mount_on(target.as_fd(), "overlay", "overlay", 0, &options);
    ids::making_as(Some(first), mount).context("mount it")?;
    let tree = clone_tree(stage.open(&merged)?.as_fd(), false)?;
    rustix::process::fchdir(&stage)?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    Ok(tree)
}

/// The folders to map, and the options for an overlay that finds each at `../NUMBER`.
fn layout(overlay: &Entry) -> Result<(Vec<PathBuf>, String)> {
    let all = &overlay.filesystem_options;
    let values = |key: &'static str| all.iter().filter_map(move |it| it.strip_prefix(key));
    // With many layers, an engine names them from a folder above the upper layer or the mount.
    let near = values("upperdir=").map(Path::new).chain([&*overlay.point]);
    let near = Vec::from_iter(near.filter(|it| it.is_absolute()).flat_map(Path::ancestors));
    let find = |name: &str| {
        let found = near.iter().map(|it| it.join(name)).find(|it| it.is_dir());
        found.with_context(|| format!("the layer {name:?} can't be found"))
    };
    let joined = values("lowerdir=").flat_map(|it| it.split(':'));
    let lower = joined.chain(values("lowerdir+="));
    let mut layers: Vec<PathBuf> = lower.map(find).collect::<Result<_>>()?;
    let numbers = Vec::from_iter((0..layers.len()).map(|it| format!("../{it}")));
    // With an index, the kernel would refuse an upper layer that is in use.
    let mut options = vec![format!("lowerdir={},index=off", numbers.join(":"))];
    let is_kept = |option: &&String| KEPT.iter().any(|kept| option.starts_with(kept));
    options.extend(all.iter().filter(is_kept).cloned());
    // SELinux's label is quoted if it has a comma.
    let mut label = all.iter().skip_while(|it| !it.starts_with("context="));
    if let Some(mut whole) = label.next().cloned() {
        while whole.matches('"').count() == 1 {
            whole = format!("{whole},{}", label.next().context("its label has no end")?);
        }
        options.push(whole);
    }
    if let Some((upper, work)) = values("upperdir=").zip(values("workdir=")).next() {
        let (upper, work) = (find(upper)?, find(work)?.join(WORK));
        unless(&[libc::EEXIST], rustix::fs::mkdir(&work, Mode::RWXU))
            .context("make its work folder")?;
        // Both have to be on one mount.
        let common = upper.ancestors().find(|it| work.starts_with(it));
        let common = common.context("its layers share no folder")?;
        for (key, path) in [("upperdir", &upper), ("workdir", &work)] {
            let rest = PathBuf::from_iter(path.iter().skip(common.iter().count()));
            options.push(format!("{key}=../{}/{}", layers.len(), rest.display()));
        }
        layers.push(common.into());
    }
    Ok((layers, options.join(",")))
}
