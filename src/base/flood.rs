//! Lets a flood of output gather in its pipe, where waking a process costs as much as copying many pages.

use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Whether this process runs on such a kernel, which gVisor is.
pub static IS_WORTH_IT: AtomicBool = AtomicBool::new(false);

/// A workload that has written this much since its last input is not waiting for an answer.
const FLOOD: u64 = 1 << 20;
/// Less than this is left to grow for a moment.
const TRICKLE: u64 = 128 << 10;
const MOMENT: Duration = Duration::from_millis(1);

/// It counts what one stream has carried since the workload's last input.
#[derive(Default)]
pub struct Flood(u64);

impl Flood {
    /// Call it before each read. Returns whether the stream is a flood.
    pub fn gather(&mut self, pipe: BorrowedFd) -> bool {
        if !IS_WORTH_IT.load(Ordering::Relaxed) {
            return false;
        }
        let (before, held) = (self.0, rustix::io::ioctl_fionread(pipe).unwrap_or(0));
        self.0 = before.saturating_add(held);
        if before < FLOOD && self.0 >= FLOOD {
            // If it fails, the stream is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, FLOOD as usize);
        } else if before >= FLOOD && (1..TRICKLE).contains(&held) && !pipe.is_terminal() {
            std::thread::sleep(MOMENT);
        }
        self.0 >= FLOOD
    }

    /// The workload has been given input.
    pub fn end(&mut self) {
        self.0 = 0;
    }
}
