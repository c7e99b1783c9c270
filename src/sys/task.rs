//! Attributes of the calling process that neither rustix nor nix can set.

use std::ffi::CStr;
use std::ptr;

use libc::{KEYCTL_JOIN_SESSION_KEYRING, KEYCTL_SETPERM, SYS_keyctl, syscall};
use nix::errno::Errno;

/// The kernel's `struct sched_attr`, in its first version.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Schedule {
    pub size: u32,
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

pub fn set_schedule(mut schedule: Schedule) -> Result<(), Errno> {
    schedule.size = size_of::<Schedule>() as u32;
    // SAFETY: the kernel reads `schedule.size` bytes, which is the size of `schedule`.
    let result = unsafe { syscall(libc::SYS_sched_setattr, 0, &raw const schedule, 0) };
    Errno::result(result).map(drop)
}

pub fn set_io_priority(class: i32, level: i32) -> Result<(), Errno> {
    const WHO_PROCESS: i32 = 1;
    // SAFETY: no pointers are passed.
    let result = unsafe { syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, class << 13 | level) };
    Errno::result(result).map(drop)
}

pub fn set_memory_policy(mode: i32, nodes: &[u64]) -> Result<(), Errno> {
    let bits = nodes.len() * 64 + 1;
    // SAFETY: the kernel reads one bit less than the count that it is given: exactly `nodes`.
    let result = unsafe { syscall(libc::SYS_set_mempolicy, mode, nodes.as_ptr(), bits) };
    Errno::result(result).map(drop)
}

/// Joins the session keyring of this name, making it if need be, so that later processes can too.
pub fn join_session_keyring(name: &CStr) -> Result<(), Errno> {
    // Everything for whoever possesses it. Its owner may view, read, search and link.
    const PERMISSIONS: u32 = 0x3f1b_0000;
    // SAFETY: the kernel only reads `name`, which is a C string.
    let joined = unsafe { syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, name.as_ptr()) };
    let key = Errno::result(joined)?;
    // SAFETY: no pointers are passed.
    Errno::result(unsafe { syscall(SYS_keyctl, KEYCTL_SETPERM, key, PERMISSIONS) }).map(drop)
}

/// The kernel's version of Landlock, or 0. The landlock crate keeps its own probe private.
pub fn landlock_abi() -> u32 {
    const VERSION: u32 = 1;
    let no_rules = ptr::null::<u8>();
    // SAFETY: with this flag the kernel requires a null pointer and a zero size, and reads nothing.
    let abi = unsafe { syscall(libc::SYS_landlock_create_ruleset, no_rules, 0usize, VERSION) };
    u32::try_from(abi).unwrap_or(0)
}
