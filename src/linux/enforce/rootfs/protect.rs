//! Masked and read-only paths. One that does not exist needs no protection.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, makedev};

use super::{Root, attach, bind, clone_tree, mount_tmpfs};
use base::error::{Context, Result, ensure};
use base::fd;
use bundle::ContainerPath;
use sys::mount::{Attributes, set_attributes};

pub fn make_read_only(root: &Root, paths: &[ContainerPath]) -> Result<()> {
    for path in paths {
        let Some(place) = root.find(path)? else {
            continue;
        };
        let cover = || -> Result<()> {
            let tree = clone_tree(place.as_fd(), true)?;
            set_attributes(tree.as_fd(), true, Attributes::READ_ONLY)?;
            Ok(attach(tree.as_fd(), place.as_fd())?)
        };
        cover().with_context(|| format!("make {path} read-only"))?;
    }
    Ok(())
}

/// Covers a file with `/dev/null`, and a folder with an empty one. It changes the working folder.
pub fn mask(root: &Root, paths: &[ContainerPath], label: &str) -> Result<()> {
    mask_with(root, root, paths, label)
}

/// The same, with the `/dev/null` of another root.
pub fn mask_with(devices: &Root, root: &Root, paths: &[ContainerPath], label: &str) -> Result<()> {
    let (mut null, mut empty) = (None, None);
    for path in paths {
        let Some(place) = root.find(path)? else {
            continue;
        };
        let mut cover = || -> Result<()> {
            let source: &OwnedFd = match (fd::kind(&place)?.is_dir(), &mut empty, &mut null) {
                // One filesystem serves every folder: a bind is cheaper to make and to tear down.
                (true, Some(empty), _) => empty,
                (true, first, _) => {
                    mount_tmpfs(place.as_fd(), libc::MS_RDONLY, "", label)?;
                    return root.open(path).map(|empty| *first = Some(empty));
                }
                (false, _, Some(null)) => null,
                (false, _, first) => first.insert(open_null(devices)?),
            };
            Ok(bind(source.as_fd(), place.as_fd())?)
        };
        cover().with_context(|| format!("mask {path}"))?;
    }
    Ok(())
}

/// If the image could make this a link, masking would mount any file it chose, writable.
fn open_null(root: &Root) -> Result<OwnedFd> {
    let null = root.open(&ContainerPath::new("/dev/null"))?;
    let stat = rustix::fs::fstat(&null)?;
    let is_null =
        FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == makedev(1, 3);
    ensure!(is_null, "the container's /dev/null is not the null device");
    Ok(null)
}
