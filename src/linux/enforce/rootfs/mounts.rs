//! Makes one mount of the plan.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use rustix::fs::{FileType, OFlags, PROC_SUPER_MAGIC};

use super::copy::copy_contents;
use super::switch::propagate;
use super::{Built, Flags, Host, Mount, Root, Source, What, attach, clone_tree, mount_on};
use crate::enforce::labels;
use base::error::{Context, Error, Result, ensure};
use base::fd;
use bundle::ContainerPath;
use sys::mount::{Attributes, set_attributes};

/// What may be mounted over inside `/proc`: figures that tools such as lxcfs replace. Covering
/// anything else could feed a forged file to a program that trusts `/proc`.
const PROC_OVERRIDES: [&str; 11] = [
    "/proc/cpuinfo",
    "/proc/diskstats",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/net/dev",
    "/proc/slabinfo",
    "/proc/stat",
    "/proc/swaps",
    "/proc/sys/crypto/fips_enabled",
    "/proc/sys/kernel/ns_last_pid",
    "/proc/uptime",
];

/// The flags that take something away, and that a strict plan never clears.
const RESTRICTIONS: u64 = libc::MOUNT_ATTR_RDONLY
    | libc::MOUNT_ATTR_NOSUID
    | libc::MOUNT_ATTR_NODEV
    | libc::MOUNT_ATTR_NOEXEC
    | libc::MOUNT_ATTR_NOSYMFOLLOW;

impl Built<'_> {
    pub(super) fn mount(&mut self, index: usize, host: &dyn Host) -> Result<()> {
        let (plan, root) = (self.plan, &self.root);
        let mount = &plan.mounts[index];
        let top = match &mount.what {
            What::Bind { .. } if mount.flags.set & libc::MS_REMOUNT != 0 => {
                let top = root.open(&mount.destination)?;
                set_bind_flags(top.as_fd(), mount.flags, plan.strict)?;
                top
            }
            What::Bind {
                recursive, idmap, ..
            } => {
                let tree = clone_tree(Source::Bind(index).open(plan, host)?.as_fd(), *recursive)?;
                if idmap.is_some() {
                    host.idmap(index, tree.as_fd())?;
                }
                bind(root, mount, tree, plan.strict)?
            }
            What::Filesystem {
                kind,
                source,
                data,
                copy_up,
            } => {
                let is_tmpfs = kind == "tmpfs";
                // A copy has to count against the container's memory limit.
                if kind == "cgroup2" || (is_tmpfs && *copy_up) {
                    host.cgroups()?;
                }
                let covered = filesystem(root, mount, kind, source, data)?;
                let top = root.open(&mount.destination)?;
                if is_tmpfs && *copy_up {
                    copy_contents(covered.as_fd(), top.as_fd()).context("tmpcopyup")?;
                }
                if is_tmpfs && mount.flags.set & libc::MS_RDONLY != 0 {
                    self.to_make_read_only.push(top.try_clone()?);
                }
                // An mqueue filesystem takes no label as an option.
                if kind == "mqueue" && !plan.label.is_empty() {
                    let readable = OFlags::RDONLY | OFlags::DIRECTORY;
                    labels::relabel(root.open_as(&mount.destination, readable)?, &plan.label)?;
                }
                top
            }
            What::Cgroups { in_namespace } => {
                let target = root.create_folder(&mount.destination)?;
                check_target(root, mount, target.as_fd(), false)?;
                let own_only = plan.strict && !in_namespace;
                self.mount_cgroups(mount, target.as_fd(), host.cgroups()?, own_only)?
            }
        };
        finish(top.as_fd(), mount, plan.strict)
    }
}

fn bind(root: &Root, mount: &Mount, tree: OwnedFd, strict: bool) -> Result<OwnedFd> {
    let target = match fd::kind(&tree)? {
        FileType::Directory => root.create_folder(&mount.destination)?,
        _ => root.create_file(&mount.destination)?,
    };
    let is_proc = mount.destination == *"/proc" && is_on_procfs(tree.as_fd())?;
    check_target(root, mount, target.as_fd(), is_proc)?;
    set_bind_flags(tree.as_fd(), mount.flags, strict)?;
    attach(tree.as_fd(), target.as_fd())?;
    Ok(tree)
}

/// A bind with no flags keeps those of its source. One that names any gets exactly those, as with
/// `mount -o remount,bind`, except for what a user namespace may not clear.
fn set_bind_flags(tree: BorrowedFd, flags: Flags, strict: bool) -> Result<()> {
    if (flags.set | flags.clear) & !libc::MS_REMOUNT == 0 {
        return Ok(());
    }
    let Flags { set, clear } = flags.to_attributes();
    let apply = |clear| set_attributes(tree, false, Attributes::flags(set, clear));
    let lifted = if strict { 0 } else { RESTRICTIONS };
    match apply(clear & !RESTRICTIONS | lifted) {
        Err(Errno::EPERM) if !strict => apply(clear | libc::MOUNT_ATTR_NOSYMFOLLOW),
        result => result,
    }
    .context("set the mount's flags")
}

/// Mounts a new filesystem, and returns the folder that it has covered.
fn filesystem(root: &Root, mount: &Mount, kind: &str, source: &str, data: &str) -> Result<OwnedFd> {
    let (mut flags, mut options) = (mount.flags.set, data.to_owned());
    if kind == "tmpfs" {
        flags = mount.writable();
        // A tmpfs takes the mode of the folder that it covers, unless its options have one.
        if !data.contains("mode=")
            && let Some(folder) = root.find(&mount.destination)?
        {
            let mode = rustix::fs::fstat(folder)?.st_mode & 0o7777;
            options = format!("mode={mode:o},{data}");
        }
    }
    let target = match kind {
        // Through a link, the image could choose where these go and what gets masked.
        "proc" | "sysfs" => root.create_real_folder(&mount.destination)?,
        _ => root.create_folder(&mount.destination)?,
    };
    check_target(root, mount, target.as_fd(), kind == "proc")?;
    match mount_on(target.as_fd(), source, kind, flags, &options) {
        // The kernel says no more of an option that it does not understand than EINVAL.
        Err(error) if error.errno() == Some(libc::EINVAL) && !data.is_empty() => {
            Err(error).with_context(|| format!("the filesystem rejects the options {data:?}"))
        }
        mounted => mounted.map(|()| target),
    }
}

/// Applies the options that can only be set on a mount that exists.
fn finish(top: BorrowedFd, mount: &Mount, strict: bool) -> Result<()> {
    for wanted in &mount.propagation {
        propagate(top, wanted.kind, wanted.recursive).context("set the propagation")?;
    }
    if mount.recursive != Flags::default() {
        let Flags { set, clear } = mount.recursive;
        let clear = if strict { clear & !RESTRICTIONS } else { clear };
        let change = Attributes::flags(set, clear);
        set_attributes(top, true, change).context("set the recursive options")?;
    }
    Ok(())
}

/// Judges the place by descriptor, so that a link in the image can't disguise it.
fn check_target(root: &Root, mount: &Mount, target: BorrowedFd, is_proc: bool) -> Result<()> {
    let at = &mount.destination;
    check_not_in_proc(at, is_proc)?;
    if !is_proc && !at.is_within("/proc") && is_on_procfs(target)? {
        return Err(inside_proc(at));
    }
    ensure!(!root.is(target)?, "mountpoint {at} is on the top of rootfs");
    Ok(())
}

/// Judges the place by its name. `is_proc` says that what is mounted there is a proc filesystem.
pub fn check_not_in_proc(at: &ContainerPath, is_proc: bool) -> Result<()> {
    let is_allowed = PROC_OVERRIDES.contains(&at.as_str()) || (is_proc && *at == *"/proc");
    match is_allowed || !at.is_within("/proc") {
        true => Ok(()),
        false => Err(inside_proc(at)),
    }
}

fn inside_proc(at: &ContainerPath) -> Error {
    Error::new(format!(
        "\"{at}\" cannot be mounted because it is inside /proc"
    ))
}

fn is_on_procfs(file: BorrowedFd) -> Result<bool> {
    Ok(rustix::fs::fstatfs(file)?.f_type == PROC_SUPER_MAGIC)
}
