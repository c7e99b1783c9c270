//! Confinement for Stockade's own processes that stay beside a guest and parse what it sends.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use sys::mount::Attributes;

use crate::error::{Context, Error, Result, ensure};

/// Where a jail has the one folder or file of the host's that its helper works on.
pub const TARGET: &str = "/target";

static IS_FREE_OF_SECRETS: AtomicBool = AtomicBool::new(false);

/// What all of them need. None can start a program or make a process.
const COMMON_CALLS: &[i64] = &[
    // Descriptors that are open already.
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_ppoll,
    libc::SYS_close,
    libc::SYS_fcntl,
    // The allocator.
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_madvise,
    // Time limits, and being stopped and continued.
    libc::SYS_clock_gettime,
    libc::SYS_restart_syscall,
    libc::SYS_exit_group,
];

/// A terminal's size, a pipe's contents, and non-blocking mode.
const IOCTLS: [u64; 3] = [libc::TIOCGWINSZ, libc::FIONREAD, libc::FIONBIO];

/// Gives this process a mount namespace whose mounts never reach the host.
pub fn own_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    let slave = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", slave).context("keep mounts from reaching the host")
}

/// Makes an ordinary user `uid` and `gid` in a user namespace of their own.
pub fn enter_own_users(uid: u32, gid: u32) -> Result<()> {
    let own = [geteuid().as_raw(), getegid().as_raw()];
    unshare(CloneFlags::CLONE_NEWUSER).context("create a user namespace")?;
    map_own_ids([uid, gid], own)
}

pub(super) fn map_own_ids([uid, gid]: [u32; 2], [own_uid, own_gid]: [u32; 2]) -> Result<()> {
    let files = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{uid} {own_uid} 1")),
        ("gid_map", format!("{gid} {own_gid} 1")),
    ];
    files.iter().try_for_each(|(name, text): &(_, String)| {
        std::fs::write(format!("/proc/self/{name}"), text)
            .with_context(|| format!("write the user namespace's {name}"))
    })
}

/// Says that this process has never had a secret's value in its memory. Only such a process and its forks may
/// enter a jail, since what they read there could make them give their memory away.
pub fn declare_free_of_secrets() {
    IS_FREE_OF_SECRETS.store(true, Ordering::Relaxed);
}

/// Leaves this process with a root that is empty but for `target`, no capabilities but `kept`, and only the
/// common system calls and those in `calls`. Any other fails with EPERM.
///
/// The empty root matters to engines too: one that copies files through `/proc/PID/root` of the
/// pid that it was given must not find the host's there.
pub fn enter(calls: &[i64], kept: CapabilitySet, target: Option<&Path>) -> Result<()> {
    ensure!(
        IS_FREE_OF_SECRETS.load(Ordering::Relaxed),
        "it is a fork of a process that may hold secrets"
    );
    // It will start no program that could inherit the higher limit.
    super::descriptors::raise_limit();
    if !geteuid().is_root() {
        enter_own_users(geteuid().as_raw(), getegid().as_raw())?;
    }
    // Processes that this one started may still be using its namespace.
    own_mounts()?;
    empty_root(target).context("enter an empty root")?;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, sets).context("drop the capabilities")?;
    install_filter(calls).map_err(|error| Error::new(format!("install a seccomp filter: {error}")))
}

fn empty_root(target: Option<&Path>) -> Result<()> {
    let target = target.map(copy_tree).transpose()?;
    let tmpfs = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&tmpfs)?;
    let mut flags = MountAttrFlags::empty();
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, target.is_none());
    let empty = rustix::mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    // Any folder will do as the place, and this one exists wherever Stockade runs.
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    rustix::mount::move_mount(&empty, c"", CWD, "/proc", flags)?;
    if let Some((tree, is_folder)) = target {
        match is_folder {
            true => rustix::fs::mkdirat(&empty, &TARGET[1..], Mode::RWXU)?,
            false => {
                rustix::fs::mknodat(&empty, &TARGET[1..], FileType::RegularFile, Mode::RUSR, 0)?
            }
        }
        rustix::mount::move_mount(&tree, c"", &empty, &TARGET[1..], flags)?;
        sys::mount::set_attributes(empty.as_fd(), false, Attributes::READ_ONLY)?;
    }
    rustix::process::fchdir(&empty)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
}

/// Also returns whether it is a folder. No device beneath a folder can be opened.
fn copy_tree(path: &Path) -> Result<(OwnedFd, bool)> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = rustix::mount::open_tree(CWD, path, flags | OpenTreeFlags::AT_RECURSIVE)?;
    let is_folder = crate::fd::kind(tree.as_fd())?.is_dir();
    if is_folder {
        sys::mount::set_attributes(
            tree.as_fd(),
            true,
            Attributes::flags(libc::MOUNT_ATTR_NODEV, 0),
        )?;
    }
    Ok((tree, is_folder))
}

fn install_filter(calls: &[i64]) -> Result<(), seccompiler::Error> {
    let rule = |argument, value| {
        let (width, test) = (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq);
        SeccompRule::new(vec![SeccompCondition::new(argument, width, test, value)?])
    };
    let calls = COMMON_CALLS.iter().chain(calls);
    let mut allowed = BTreeMap::from_iter(calls.map(|&call| (call, Vec::new())));
    for request in IOCTLS {
        allowed
            .entry(libc::SYS_ioctl)
            .or_default()
            .push(rule(1, request)?);
    }
    // Other families, such as vsock, are not bound by a network namespace.
    if let Some(rules) = allowed.get_mut(&libc::SYS_socket) {
        rules.push(rule(0, libc::AF_INET as u64)?);
    }
    let denied = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(allowed, denied, SeccompAction::Allow, architecture)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
