//! `mount_setattr`, which neither rustix nor nix wraps.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

/// A change to a mount. The flags are the kernel's `MOUNT_ATTR_*`, and `MS_*` for propagation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a> {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    /// The user namespace whose mappings the mount is to apply.
    pub idmap: Option<BorrowedFd<'a>>,
}

impl Attributes<'_> {
    pub const READ_ONLY: Self = Self::flags(libc::MOUNT_ATTR_RDONLY, 0);

    pub const fn flags(set: u64, clear: u64) -> Self {
        Self {
            set,
            clear,
            propagation: 0,
            idmap: None,
        }
    }
}

/// Changes the mount whose root is `mount` and, if `recursive`, all the mounts beneath it.
pub fn set_attributes(mount: BorrowedFd, recursive: bool, change: Attributes) -> Result<(), Errno> {
    let attributes = libc::mount_attr {
        attr_set: change.set | change.idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: change.clear,
        propagation: change.propagation,
        userns_fd: change.idmap.map_or(0, |users| users.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the kernel only reads the empty C string and `attributes`, whose size is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    Errno::result(result).map(drop)
}
