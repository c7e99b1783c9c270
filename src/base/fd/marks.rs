//! Tells the links of root's that a workload may have made from those that the operator made.
//!
//! What a workload makes in a workspace of root's belongs to root, and so does a link that root copies out of a sandbox.

use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::{Errno, Result};

/// Only a process with `CAP_SYS_ADMIN` on the host can see or remove it. It moves with its file, and outlasts a reboot.
const MARK: &str = "trusted.stockade.workload";

/// Marks a link, or a folder with all that is beneath it.
pub fn mark_as_workloads(path: &Path) -> Result<()> {
    match rustix::fs::lsetxattr(path, MARK, b"1", XattrFlags::CREATE) {
        // An ordinary user can't, and makes no link of root's either. Some filesystems keep no attributes.
        Err(Errno::EXIST | Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP | Errno::ROFS) => Ok(()),
        marked => marked,
    }
}

pub(super) fn is_workloads(real: &Path) -> bool {
    let is_marked = |it| rustix::fs::lgetxattr(it, MARK, &mut [0u8; 0]).is_ok();
    real.ancestors().any(is_marked)
}
