//! Attributes of the calling process that neither rustix nor nix can set.

use std::ffi::CStr;
use std::ptr;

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

pub fn set_schedule(schedule: Schedule) -> Result<(), Errno> {
    let schedule = Schedule {
        size: size_of::<Schedule>() as u32,
        ..schedule
    };
    // SAFETY: the kernel reads `schedule.size` bytes, which is the size of `schedule`.
    Errno::result(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const schedule, 0) })
        .map(drop)
}

pub fn set_io_priority(class: i32, level: i32) -> Result<(), Errno> {
    const WHO_PROCESS: i32 = 1;
    // SAFETY: no pointers are passed.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, class << 13 | level)
    })
    .map(drop)
}

pub fn set_memory_policy(mode: i32, nodes: &[u64]) -> Result<(), Errno> {
    // SAFETY: the kernel reads one bit less than the count that it is given: exactly `nodes`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            mode,
            nodes.as_ptr(),
            nodes.len() * 64 + 1,
        )
    };
    Errno::result(result).map(drop)
}

pub fn set_personality(domain: u32) -> Result<(), Errno> {
    // SAFETY: no pointers are passed.
    Errno::result(unsafe { libc::personality(domain.into()) }).map(drop)
}

/// Joins the session keyring of this name, making it if need be, so that later processes can too.
pub fn join_session_keyring(name: &CStr) -> Result<(), Errno> {
    // Everything for whoever possesses it. Its owner may view, read, search and link.
    const PERMISSIONS: u32 = 0x3f1b_0000;
    // SAFETY: the kernel only reads `name`, which is a C string.
    let key = unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_JOIN_SESSION_KEYRING,
            name.as_ptr(),
        )
    };
    let key = Errno::result(key)?;
    // SAFETY: no pointers are passed.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SETPERM, key, PERMISSIONS)
    })
    .map(drop)
}

/// The kernel's version of Landlock, or 0. The landlock crate keeps its own probe private.
pub fn landlock_abi() -> u32 {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel requires a null pointer and a zero size, and reads nothing.
    let abi = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            ptr::null::<u8>(),
            0usize,
            VERSION,
        )
    };
    u32::try_from(abi).unwrap_or(0)
}
