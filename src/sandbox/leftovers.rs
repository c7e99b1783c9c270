//! How long to wait for what a command has left behind.
//!
//! After `exec > >(tee log)`, the command's last output comes from a process that outlives it. Nothing tells that
//! process from a server that will run for days, but it has work to do and then ends, while the server sleeps.

use std::fs;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::tree::{self, Member};
use crate::poll;
use crate::pump::LATE_BACKLOG;

/// In all, while every one of them sleeps.
const WHILE_ASLEEP: Duration = Duration::from_millis(400);
/// In all, while one runs or is ready to. On a loaded machine, just starting `tee` can take a second.
const WHILE_BUSY: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_millis(50);

/// The processes beneath this one.
pub struct Leftovers<'a> {
    /// Where their output goes in the end.
    readers: [BorrowedFd<'a>; 2],
    looked: Instant,
    asleep: Duration,
    busy: Duration,
    /// How much they have written, and the kernel's count at the last look.
    written: u64,
    counted: Option<u64>,
}

impl<'a> Leftovers<'a> {
    pub fn new(readers: [BorrowedFd<'a>; 2]) -> Self {
        Self {
            readers,
            looked: Instant::now(),
            asleep: Duration::ZERO,
            busy: Duration::ZERO,
            written: 0,
            counted: None,
        }
    }

    /// Reaps them, and says how soon to ask again. `None` once they are all gone, or have had their time.
    pub fn patience(&mut self) -> Option<Duration> {
        while rustix::process::wait(WaitOptions::NOHANG).ok()?.is_some() {}
        let time = self.looked.elapsed();
        if time < PERIOD {
            return Some(PERIOD - time);
        }
        self.looked = Instant::now();
        let members = tree::beneath(Pid::this(), |_| false);
        if members.iter().any(Member::is_busy) {
            self.busy += time;
        } else if !self.is_held_up(&members) {
            // This process may itself have waited for a CPU, while they worked.
            self.asleep += PERIOD;
        }
        (self.asleep < WHILE_ASLEEP && self.busy < WHILE_BUSY).then_some(PERIOD)
    }

    fn is_held_up(&mut self, members: &[Member]) -> bool {
        let has_room = poll::ready(self.readers.map(poll::room), Some(Duration::ZERO));
        if !has_room.is_ok_and(|it| it.contains(&false)) {
            return false;
        }
        let counts = members.iter().filter_map(|it| bytes_written(it.pid));
        let Some(count) = counts.reduce(u64::saturating_add) else {
            return false;
        };
        let before = self.counted.replace(count).unwrap_or(count);
        self.written = self.written.saturating_add(count.abs_diff(before));
        self.written < LATE_BACKLOG
    }
}

fn bytes_written(process: Pid) -> Option<u64> {
    let counts = fs::read_to_string(format!("/proc/{process}/io")).ok()?;
    let mut lines = counts.lines();
    lines.find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
}
