//! The descriptor table as a whole.
//!
//! Closing or replacing a descriptor by number pulls it from under any Rust value that owns it. So
//! apart from the standard streams, which have no owner, that is allowed only in a child of
//! [`crate::process::clone`], which never returns to the frames that own what it inherited. The
//! child itself must list in `kept` each descriptor that it will still use or drop.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering;

use nix::errno::Errno;

fn ensure_cloned() -> io::Result<()> {
    let is_cloned = crate::process::IS_CLONED.load(Ordering::Relaxed);
    let refusal = || io::Error::other("only a cloned child may close descriptors by number");
    is_cloned.then_some(()).ok_or_else(refusal)
}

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
pub fn keep_only(mut first: u32, mut kept: Vec<RawFd>) -> io::Result<()> {
    ensure_cloned()?;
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

/// Makes `number` an inheritable copy of `fd`. A value that owns `number` then has the new file.
pub fn place(fd: BorrowedFd, number: RawFd) -> io::Result<()> {
    if number > 2 {
        ensure_cloned()?;
    }
    // SAFETY: no pointers are passed, and `number` is open at every moment, so no owner is left with a closed one.
    Ok(Errno::result(unsafe { libc::dup3(fd.as_raw_fd(), number, 0) }).map(drop)?)
}

/// Whether the caller passed a descriptor with this number. This program's own close on exec.
pub fn is_inherited(number: RawFd) -> bool {
    // SAFETY: F_GETFD takes no pointer and changes nothing, whatever the number.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// Takes ownership of a descriptor, other than a standard stream, that the caller passed. It tells
/// those by their being inheritable, so call it before [`place`] or anything else makes one that is.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cloned_child_can_close_or_replace_an_owned_descriptor() {
        let owned = std::fs::File::open("/dev/null").unwrap();
        assert!(keep_only(3, Vec::new()).is_err());
        assert!(place(rustix::stdio::stderr(), owned.as_raw_fd()).is_err());
        assert!(adopt(owned.as_raw_fd()).is_err());
    }
}
