//! Confinement for Stockade's own processes that stay beside a guest and parse what it sends.

use std::collections::BTreeMap;

use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags,
};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::error::{Context, Error, Result};

/// What all of them need. None can open a file, start a program or make a process.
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

/// Leaves this process with an empty root, no capabilities but `kept`, and only the common system calls
/// and those in `calls`. Any other fails with EPERM.
///
/// The empty root matters to engines too: one that copies files through `/proc/PID/root` of the
/// pid that it was given must not find the host's there.
pub fn enter(calls: &[i64], kept: CapabilitySet) -> Result<()> {
    super::forget::all()?;
    // It will start no program that could inherit the higher limit.
    super::descriptors::raise_limit();
    // Processes that this one started may still be using its namespace.
    own_mounts()?;
    empty_root().context("enter an empty root")?;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, sets).context("drop the capabilities")?;
    install_filter(calls).map_err(|error| Error::new(format!("install a seccomp filter: {error}")))
}

fn empty_root() -> Result<()> {
    let tmpfs = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&tmpfs)?;
    let empty = rustix::mount::fsmount(
        &tmpfs,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
    )?;
    // Any folder will do as the place, and this one exists wherever Stockade runs.
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    rustix::mount::move_mount(&empty, c"", CWD, "/proc", flags)?;
    rustix::process::fchdir(&empty)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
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
