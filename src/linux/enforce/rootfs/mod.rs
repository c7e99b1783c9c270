//! Builds a container's filesystem. Everything is made and mounted through descriptors that were
//! resolved inside the root.

mod cgroupfs;
mod copy;
mod devices;
mod idmap;
mod mounts;
mod operation;
mod overlay;
mod protect;
mod root;
mod source;
mod switch;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, Gid, Mode, Uid, chownat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::path::Arg;

pub use copy::copy_contents;
pub use devices::{Node, populate};
pub use idmap::{Mapper, leased_root};
pub use mounts::check_not_in_proc;
pub use operation::{Flags, IdMap, Mount, Propagation, What};
pub use protect::{make_read_only, mask, mask_with};
pub use root::Root;
pub use source::{Source, idmapped, open_source};
pub use switch::Switch;

use super::cgroup::Hierarchy;
use super::ids::Leased;
use super::labels;
use base::error::{Context, Result};
use bundle::ContainerPath;
use sys::mount::{Attributes, set_attributes};

/// The filesystem of one container, as a list of things to do.
#[derive(Clone, Debug)]
pub struct Rootfs {
    pub path: PathBuf,
    pub read_only: bool,
    pub propagation: Option<Propagation>,
    pub mounts: Vec<Mount>,
    /// `None` if `/dev` is a bind, which is left as it is.
    pub devices: Option<Vec<Node>>,
    pub read_only_paths: Vec<ContainerPath>,
    pub masked_paths: Vec<ContainerPath>,
    /// SELinux's, for the filesystems that are made for it. It may be empty.
    pub label: String,
    /// Follow no link in a host path, and show nothing of the host's cgroups but the container's.
    pub strict: bool,
}

/// What building a root needs from outside the container.
pub trait Host {
    /// Opens a path on the host that the container's user namespace may not reach.
    fn open(&self, source: Source) -> Result<OwnedFd>;

    /// Applies the mappings of the bind with this index to `tree`, which only the host may do.
    fn idmap(&self, index: usize, tree: BorrowedFd) -> Result<()>;

    /// The container's leased ids, if its files are to have them.
    fn leased(&self) -> Option<&Leased>;
    /// Enters the container's cgroups if the process is not there yet, and returns them.
    fn cgroups(&self) -> Result<&[Hierarchy]>;
}

/// A root whose mounts are made, and that the process has not yet entered.
pub struct Built<'a> {
    plan: &'a Rootfs,
    pub root: Root,
    /// Mounts that had to stay writable while mount points were made in them.
    to_make_read_only: Vec<OwnedFd>,
}

impl Rootfs {
    /// Makes every mount and device, in the caller's mount namespace.
    pub fn build(&self, switch: Switch, host: &dyn Host) -> Result<Built<'_>> {
        let umask = rustix::process::umask(Mode::empty());
        let mut built = Built {
            plan: self,
            root: switch::prepare(self, switch, host)?,
            to_make_read_only: Vec::new(),
        };
        for (index, mount) in self.mounts.iter().enumerate() {
            built.mount(index, host).with_context(|| mount.describe())?;
        }
        if let Some(nodes) = &self.devices {
            devices::populate(&built.root, nodes)?;
        }
        rustix::process::umask(umask);
        Ok(built)
    }
}

impl Built<'_> {
    /// Makes the folder if it is missing, while the root can still be written.
    pub fn make_working_folder(&self, path: &ContainerPath) -> Result<()> {
        let umask = rustix::process::umask(Mode::empty());
        let made = self.root.create_folder(path);
        rustix::process::umask(umask);
        made.map(drop).context("make the working folder")
    }

    /// Makes it the process's root, applies what is read-only or masked, and returns it.
    pub fn enter(self, switch: Switch) -> Result<Root> {
        let (plan, root) = (self.plan, self.root);
        switch::enter(&root, switch, plan.propagation)?;
        let mounts = self.to_make_read_only.iter().map(AsFd::as_fd);
        for mount in mounts.chain(plan.read_only.then(|| root.as_fd())) {
            set_attributes(mount, false, Attributes::READ_ONLY)
                .context("make a mount read-only")?;
        }
        make_read_only(&root, &plan.read_only_paths)?;
        mask(&root, &plan.masked_paths, &plan.label)?;
        Ok(root)
    }
}

/// A detached copy of the mount at `source`, and with `recursive` of those beneath it.
pub fn clone_tree(source: BorrowedFd, recursive: bool) -> Result<OwnedFd, Errno> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    rustix::mount::open_tree(source, c"", flags)
}

/// Attaches a detached mount. Its descriptor then refers to the attached mount.
pub fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<(), Errno> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(tree, c"", target, c"", flags)
}

pub fn bind(source: BorrowedFd, target: BorrowedFd) -> Result<(), Errno> {
    attach(clone_tree(source, false)?.as_fd(), target)
}

/// Hides `folder` under an empty, read-only one. It goes by name, so use it only on a path that no
/// image controls, or inside a guest.
pub fn cover(folder: &str) -> Result<(), Errno> {
    rustix::mount::mount("tmpfs", folder, "tmpfs", MountFlags::RDONLY, None)
}

/// `mount(2)` on a folder given by descriptor. It changes the working folder.
fn mount_on(folder: BorrowedFd, source: &str, kind: &str, flags: u64, data: &str) -> Result<()> {
    rustix::process::fchdir(folder)?;
    let flags = MountFlags::from_bits_retain(flags as u32);
    Ok(data.into_with_c_str(|data| rustix::mount::mount(source, ".", kind, flags, data))?)
}

/// Mounts a tmpfs in that way, with these options and this SELinux label.
fn mount_tmpfs(folder: BorrowedFd, flags: u64, options: &str, label: &str) -> Result<()> {
    let data = labels::in_options(options, label);
    mount_on(folder, "tmpfs", "tmpfs", flags, &data)
}

/// Changes the owner of `name` in `folder`, and follows no link.
fn chown(folder: BorrowedFd, name: impl Arg, uid: u32, gid: u32) -> Result<()> {
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    Ok(chownat(folder, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
}
