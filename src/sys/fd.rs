//! The descriptor table as a whole.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

fn close_range(first: u32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: no pointers are passed. The callers say why nothing uses a closed descriptor.
    let result = unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) };
    Ok(Errno::result(result).map(drop)?)
}

/// Marks every descriptor from `first` on as close-on-exec. None is closed.
pub fn close_on_exec_from(first: u32) -> io::Result<()> {
    close_range(first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

/// Closes every descriptor from `first` on, except those in `kept`.
///
/// This is for the child of [`super::process::clone`], to shed what it inherited. The owners of
/// those descriptors are in its parent's stack frames, which it never returns to or drops.
pub fn keep_only(mut first: u32, mut kept: Vec<RawFd>) -> io::Result<()> {
    kept.sort_unstable();
    for fd in kept.into_iter().map(RawFd::unsigned_abs) {
        if fd > first {
            close_range(first, fd - 1, 0)?;
        }
        first = first.max(fd + 1);
    }
    // gVisor takes no larger number, and no descriptor has one.
    close_range(first, i32::MAX as u32, 0)
}

/// Makes `number` an inheritable copy of `fd`. Like [`keep_only`], it is for a cloned child.
pub fn place(fd: BorrowedFd, number: RawFd) -> io::Result<()> {
    // SAFETY: no pointers are passed. Whatever `number` was belongs to a frame of the parent.
    Ok(Errno::result(unsafe { libc::dup3(fd.as_raw_fd(), number, 0) }).map(drop)?)
}

/// Whether the caller passed a descriptor with this number. This program's own close on exec.
pub fn is_inherited(number: RawFd) -> bool {
    // SAFETY: F_GETFD takes no pointer and changes nothing, whatever the number.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// Takes ownership of a descriptor, other than a standard stream, that the caller passed.
pub fn adopt(number: RawFd) -> io::Result<OwnedFd> {
    if number < 3 || !is_inherited(number) {
        return Err(Errno::EBADF.into());
    }
    // SAFETY: it is open and has no owner: every descriptor that this program owns is
    // close-on-exec, as this one is from the next line on.
    let fd = unsafe { OwnedFd::from_raw_fd(number) };
    rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)?;
    Ok(fd)
}
