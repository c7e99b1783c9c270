//! `seccomp(2)`, with flags and without setting no_new_privs.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{SECCOMP_SET_MODE_FILTER, SYS_seccomp};
use nix::errno::Errno;

/// The kernel's `struct sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

/// Adds a filter to the calling thread. Returns the listener if `flags` asks for one.
pub fn set_filter(program: &[Instruction], flags: libc::c_ulong) -> io::Result<Option<OwnedFd>> {
    // With TSYNC, a positive result is a failure: the id of a thread that could not be confined.
    if flags & libc::SECCOMP_FILTER_FLAG_TSYNC != 0 {
        return Err(Errno::EINVAL.into());
    }
    let header = libc::sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::EINVAL)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: `header` points to `len` instructions with the layout of `sock_filter`. The kernel
    // only reads them, and keeps no pointer.
    let result = unsafe { libc::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &header) };
    let listener = Errno::result(result)? as RawFd;
    let has_listener = flags & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0;
    // SAFETY: with this flag, the result is a new descriptor that nothing else owns.
    Ok(has_listener.then(|| unsafe { OwnedFd::from_raw_fd(listener) }))
}
