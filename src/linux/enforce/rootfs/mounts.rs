//! Makes one mount of the plan.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use rustix::fs::{OFlags, PROC_SUPER_MAGIC};

use super::switch::propagate;
use super::{
    Built, Flags, Host, Mount, Propagation, Root, Source, What, attach, cgroupfs, clone_tree, copy,
    mount_on,
};
use crate::enforce::labels;
use base::error::{Context, Error, Result, ensure};
use base::fd;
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

pub(super) fn mount(built: &mut Built, index: usize, host: &dyn Host) -> Result<()> {
    let plan = built.plan;
    let mount = &plan.mounts[index];
    let is_plain = mount.recursive == Flags::default() && mount.propagation.is_empty();
    let top = match &mount.what {
        What::Bind { .. } if mount.flags.set & libc::MS_REMOUNT != 0 => {
            let top = built.root.open(&mount.destination)?;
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
            bind(&built.root, mount, tree, plan.strict)?
        }
        What::Filesystem {
            kind,
            source,
            data,
            copy_up,
        } if kind == "tmpfs" => {
            if *copy_up {
                // The copy has to count against the container's memory limit.
                host.cgroups()?;
            }
            let covered = tmpfs(&built.root, mount, source, data)?;
            let is_read_only = mount.flags.set & libc::MS_RDONLY != 0;
            if is_plain && !copy_up && !is_read_only {
                return Ok(());
            }
            let top = built
                .root
                .open_as(&mount.destination, OFlags::PATH | OFlags::DIRECTORY)?;
            if *copy_up {
                copy::copy_contents(covered.as_fd(), top.as_fd()).context("tmpcopyup")?;
            }
            if is_read_only {
                built.to_seal.push(top.try_clone()?);
            }
            top
        }
        What::Filesystem {
            kind, source, data, ..
        } => {
            let target = match kind.as_str() {
                // Through a link, the image could choose where these go and what gets masked.
                "proc" | "sysfs" => built.root.create_real_folder(&mount.destination)?,
                _ => built.root.create_folder(&mount.destination)?,
            };
            check_target(&built.root, mount, target.as_fd(), kind == "proc")?;
            if kind == "cgroup2" {
                host.cgroups()?;
            }
            naming(
                data,
                mount_on(target.as_fd(), source, kind, mount.flags.set, data),
            )?;
            // It takes no label as an option.
            if kind == "mqueue" && !plan.label.is_empty() {
                labels::relabel(
                    built
                        .root
                        .open_as(&mount.destination, OFlags::RDONLY | OFlags::DIRECTORY)?,
                    &plan.label,
                )?;
            }
            if is_plain {
                return Ok(());
            }
            built.root.open(&mount.destination)?
        }
        What::Cgroups { in_namespace } => {
            let target = built.root.create_folder(&mount.destination)?;
            check_target(&built.root, mount, target.as_fd(), false)?;
            let own_only = plan.strict && !in_namespace;
            cgroupfs::mount(
                &built.root,
                mount,
                target.as_fd(),
                host.cgroups()?,
                own_only,
                &plan.label,
            )?
        }
    };
    finish(top.as_fd(), mount, plan.strict)
}

fn bind(root: &Root, mount: &Mount, tree: OwnedFd, strict: bool) -> Result<OwnedFd> {
    let create = if fd::kind(&tree)?.is_dir() {
        Root::create_folder
    } else {
        Root::create_file
    };
    let target = create(root, &mount.destination)?;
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
    match if strict {
        apply(clear & !RESTRICTIONS)
    } else {
        apply(clear | RESTRICTIONS)
    } {
        Err(Errno::EPERM) if !strict => apply(clear | libc::MOUNT_ATTR_NOSYMFOLLOW),
        result => result,
    }
    .context("set the mount's flags")
}

/// Returns the folder that it has covered.
fn tmpfs(root: &Root, mount: &Mount, source: &str, data: &str) -> Result<OwnedFd> {
    let existing = root.find(&mount.destination)?;
    let (given, mut data) = (data, data.to_owned());
    // A tmpfs takes the mode of the folder that it covers, unless its options have one.
    if let Some(folder) = existing.as_ref().filter(|_| !data.contains("mode=")) {
        data = format!(
            "mode={:o},{data}",
            rustix::fs::fstat(folder)?.st_mode & 0o7777
        );
    }
    let target = existing.map_or_else(|| root.create_folder(&mount.destination), Ok)?;
    check_target(root, mount, target.as_fd(), false)?;
    naming(
        given,
        mount_on(target.as_fd(), source, "tmpfs", mount.writable(), &data),
    )?;
    Ok(target)
}

/// The kernel says no more of an option that it does not understand than EINVAL.
fn naming(options: &str, mounted: Result<(), impl Into<Error>>) -> Result<()> {
    match mounted.map_err(Into::into) {
        Err(error) if error.errno() == Some(libc::EINVAL) && !options.is_empty() => {
            Err(error).with_context(|| format!("the filesystem rejects the options {options:?}"))
        }
        mounted => mounted,
    }
}

/// Applies the options that can only be set on a mount that exists.
fn finish(top: BorrowedFd, mount: &Mount, strict: bool) -> Result<()> {
    for &Propagation { kind, recursive } in &mount.propagation {
        propagate(top, kind, recursive).context("set the propagation")?;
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
    let allowed = PROC_OVERRIDES.contains(&at.as_str()) || (is_proc && *at == *"/proc");
    if !allowed {
        let covers_proc = at.is_within("/proc") || (is_on_procfs(target)? && !is_proc);
        ensure!(
            !covers_proc,
            "\"{at}\" cannot be mounted because it is inside /proc"
        );
    }
    ensure!(!root.is(target)?, "mountpoint {at} is on the top of rootfs");
    Ok(())
}

fn is_on_procfs(file: BorrowedFd) -> Result<bool> {
    Ok(rustix::fs::fstatfs(file)?.f_type == PROC_SUPER_MAGIC)
}
