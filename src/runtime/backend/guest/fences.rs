//! The parts of a share that a container must not write or must not see.
//!
//! The guest covers them too, but only what the host's kernel does to the file server binds a guest that was broken
//! into.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::mount::UnmountFlags;

use base::error::{Context, Result};
use base::fd;
use bundle::{ContainerPath, Mount, Spec};
use linux::enforce::rootfs::{self, Root};

/// The guest's kernel provides what is in these.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// The paths are from the top of the share.
#[derive(Default, Hash)]
pub struct Fences {
    read_only: Vec<ContainerPath>,
    hidden: Vec<ContainerPath>,
}

pub fn is_masked(spec: &Spec, place: &ContainerPath) -> bool {
    let mut masked = spec.linux.masked_paths.iter();
    masked.any(|path| place.is_within(path.as_str()))
}

/// Makes each bind read-only that lies in a read-only path.
pub fn widen_read_only(spec: &mut Spec) {
    for mount in spec.mounts.iter_mut().filter(|it| it.is_bind()) {
        let mut paths = spec.linux.readonly_paths.iter();
        if paths.any(|path| mount.destination.is_within(path.as_str())) {
            mount.options.push("ro".into());
        }
    }
}

/// What is left of `path` after `top`, if it lies beneath that.
fn beneath(path: &str, top: &str) -> Option<ContainerPath> {
    let rest = Path::new(path).strip_prefix(top).ok()?.to_str()?;
    (!rest.is_empty()).then(|| ContainerPath::new(rest))
}

impl Fences {
    pub fn of_root(spec: &Spec) -> Self {
        let mut fences = Self::beneath(spec, "/");
        for paths in [&mut fences.read_only, &mut fences.hidden] {
            paths.retain(|path| !KERNEL_FOLDERS.iter().any(|it| path.is_within(it)));
        }
        fences
    }

    /// With `hides_covered`, what the container's later mounts cover is hidden too. In a pod that would keep containers
    /// from sharing a volume, unless they all had the same mounts in it.
    pub fn of_bind(spec: &Spec, index: usize, hides_covered: bool) -> Self {
        let outer = &spec.mounts[index];
        let mut fences = Self::beneath(spec, outer.destination.as_str());
        let place = |inner: &Mount| beneath(inner.destination.as_str(), outer.destination.as_str());
        for (inner, place) in spec.mounts[index..]
            .iter()
            .filter_map(|it| Some((it, place(it)?)))
        {
            // With `-v /proj:/w -v /proj/.git:/w/.git:ro`, the writable share would show `.git` too.
            let is_own_part =
                inner.is_bind() && beneath(&inner.source, &outer.source).as_ref() == Some(&place);
            match is_own_part {
                true if inner.is_read_only() && !outer.is_read_only() => {
                    fences.read_only.push(place)
                }
                false if hides_covered => fences.hidden.push(place),
                _ => {}
            }
        }
        fences
    }

    fn beneath(spec: &Spec, top: &str) -> Self {
        let each = |paths: &[ContainerPath]| {
            Vec::from_iter(paths.iter().filter_map(|it| beneath(it.as_str(), top)))
        };
        Self {
            read_only: each(&spec.linux.readonly_paths),
            hidden: each(&spec.linux.masked_paths),
        }
    }

    /// Returns a copy of `tree` that has the fences, unless it needs none. Nothing can be mounted on a detached tree,
    /// so meanwhile that covers its `source`, in the caller's mount namespace.
    pub fn apply(&self, tree: &OwnedFd, source: &OwnedFd) -> Result<Option<OwnedFd>> {
        if (self.read_only.is_empty() && self.hidden.is_empty()) || !fd::kind(tree)?.is_dir() {
            return Ok(None);
        }
        let (host, share) = (Root::at(Path::new("/"))?, Root::from(tree.try_clone()?));
        let mut paths = self.read_only.iter().chain(&self.hidden);
        if paths.all(|path| matches!(share.find(path), Ok(None))) {
            return Ok(None);
        }
        rootfs::attach(tree.as_fd(), source.as_fd()).context("mount it")?;
        rootfs::make_read_only(&share, &self.read_only)?;
        rootfs::mask_with(&host, &share, &self.hidden, "")?;
        let fenced = rootfs::clone_tree(tree.as_fd(), true)?;
        rustix::process::fchdir(tree)?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        rustix::process::fchdir(host)?;
        Ok(Some(fenced))
    }
}
