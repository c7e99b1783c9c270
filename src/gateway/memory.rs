//! How the gateway's heap stays within its cgroup. `docs/egress.md` has the whole budget, under "Memory".
//!
//! Each connection has small buffers, and reads no more than its other end takes. But parsers and HTTP/2 hold what a
//! peer makes them hold, so the heap itself is counted, and as it fills the gateway takes on less.

use std::io;

use sys::heap;

/// Beyond this, a connection's further requests wait.
const BUSY: usize = 48 << 20;
/// Beyond this, they are refused.
const CROWDED: usize = 184 << 20;
/// Beyond this, a connection that brings more is cut. The rest of the cgroup is for code and for gaps in the heap.
const FULL: usize = 208 << 20;

pub const REASON: &str = "the gateway's memory is full";

/// `promised` is what has been taken on and is not in the heap yet.
pub fn is_busy(promised: usize) -> bool {
    heap::used() + promised > BUSY
}

pub fn is_crowded(promised: usize) -> bool {
    heap::used() + promised > CROWDED
}

/// Call it before taking in more of a peer's bytes.
pub fn check() -> io::Result<()> {
    match heap::used() > FULL {
        true => Err(io::ErrorKind::OutOfMemory.into()),
        false => Ok(()),
    }
}
