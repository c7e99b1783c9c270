//! Signals through a process descriptor, by number: the safe wrappers know no real-time signals.

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

pub fn send_signal(pidfd: &OwnedFd, signal: i32) -> nix::Result<()> {
    let (pidfd, no_info) = (pidfd.as_raw_fd(), ptr::null::<libc::siginfo_t>());
    // SAFETY: the only pointer is null, which asks the kernel to fill in what `kill` would.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal, no_info, 0) };
    nix::Error::result(result).map(drop)
}
