//! Loop devices.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

const GET_FREE: libc::Ioctl = 0x4c82;
const CONFIGURE: libc::Ioctl = 0x4c0a;
const AUTOCLEAR: u32 = 4;

/// The number of one that is free now. `control` is `/dev/loop-control`.
pub fn free(control: BorrowedFd) -> Result<u32, Errno> {
    // SAFETY: the request takes no argument.
    Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), GET_FREE) }).map(i32::unsigned_abs)
}

/// Makes `device` show `file`, until nothing has it open or mounted.
pub fn attach(device: BorrowedFd, file: BorrowedFd) -> Result<(), Errno> {
    // The kernel's `struct loop_config`: the descriptor comes first, and the flags 60 bytes in.
    let mut config = [0u32; 76];
    (config[0], config[15]) = (file.as_raw_fd().unsigned_abs(), AUTOCLEAR);
    // SAFETY: the kernel only reads the structure, which has 304 bytes, as `config` has.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), CONFIGURE, config.as_ptr()) }).map(drop)
}
