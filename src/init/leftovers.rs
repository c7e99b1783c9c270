//! How long to wait for what a command has left behind.
//!
//! After `exec > >(tee log)`, the command's last output comes from a process that outlives it. The only sign that
//! tells this process from a server is that it has work to do and then ends, while a server sleeps.

use std::fs;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rustix::fs::{FileType, Stat};
use rustix::process::WaitOptions;

use super::tree::{self, Member};
use base::attend::LATE_BACKLOG;
use base::pump::Pumps;
use base::{input, poll};

/// The total time to wait while every leftover process sleeps.
const WHILE_ASLEEP: Duration = Duration::from_millis(400);
/// The total time to wait while one of them is busy. On a loaded machine, just starting `tee` can take a second.
const WHILE_BUSY: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_millis(50);

/// The processes beneath this one.
pub struct Leftovers<'a> {
    /// Where their output goes in the end.
    readers: [BorrowedFd<'a>; 2],
    /// When the current period began. `None` until `patience` is first called.
    looked: Option<Instant>,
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
            looked: None,
            asleep: Duration::ZERO,
            busy: Duration::ZERO,
            written: 0,
            counted: None,
        }
    }

    /// Reaps them, and says how soon to ask again. `None` once they are all gone, can have no output, or have had their time.
    pub fn patience(&mut self, pumps: &Pumps) -> Option<Duration> {
        while rustix::process::wait(WaitOptions::NOHANG).ok()?.is_some() {}
        let time = self.looked.get_or_insert_with(Instant::now).elapsed();
        if time < PERIOD {
            return Some(PERIOD - time);
        }
        self.looked = Some(Instant::now());
        let members = tree::beneath(Pid::this(), |_| false);
        if self.are_detached(&members) {
            return None;
        }
        if members.iter().any(Member::is_busy) {
            self.busy += time;
        } else if !self.is_held_up(&members, pumps) {
            // This process may itself have waited for a CPU, while they worked.
            self.asleep += PERIOD;
        }
        (self.asleep < WHILE_ASLEEP && self.busy < WHILE_BUSY).then_some(PERIOD)
    }

    fn are_detached(&self, members: &[Member]) -> bool {
        let pids = |all: &[Member]| Vec::from_iter(all.iter().map(|it| it.pid));
        // One may have forked, and then let go of the output, since they were listed.
        members.iter().all(|it| self.is_detached(it.pid))
            && pids(members) == pids(&tree::beneath(Pid::this(), |_| false))
    }

    /// Whether the process holds nothing that could carry the command's output. Any pipe could, on the way to a
    /// file, and so could a descriptor that can't be examined.
    fn is_detached(&self, process: Pid) -> bool {
        let is_reader = |file: &Stat| {
            let mut readers = self.readers.iter().flat_map(rustix::fs::fstat);
            readers.any(|it| (it.st_dev, it.st_ino) == (file.st_dev, file.st_ino))
        };
        let may_carry_output = |file: Stat| match FileType::from_raw_mode(file.st_mode) {
            FileType::Fifo => true,
            // A terminal has several names, so this is every device but `/dev/null`.
            FileType::CharacterDevice => file.st_rdev != rustix::fs::makedev(1, 3),
            _ => is_reader(&file),
        };
        let held = input::list(format!("/proc/{process}/fd")).unwrap_or_default();
        let may_carry = |path| rustix::fs::stat(path).map_or(true, may_carry_output);
        // A process whose first thread has ended shows no descriptors.
        !held.is_empty() && !held.iter().any(may_carry)
    }

    /// A writer sleeps too while it waits for a slow reader, or for this process to pass its output on.
    fn is_held_up(&mut self, members: &[Member], pumps: &Pumps) -> bool {
        let has_room = poll::ready(self.readers.map(poll::room), Some(Duration::ZERO));
        if !pumps.is_behind() && !has_room.is_ok_and(|it| it.contains(&false)) {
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

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_job_is_detached_only_if_it_holds_neither_a_pipe_nor_the_output() {
        let [output, log] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let leftovers = Leftovers::new([output.as_fd(); 2]);
        // Descriptors above 2 are the test runner's.
        let is_detached = |input: Stdio, errors: &fs::File| {
            let script = "for fd in /proc/$$/fd/*; do fd=${fd##*/}; ((fd < 3)) || exec {fd}>&-; done; exec >/dev/null; kill -STOP $$";
            let mut job = Command::new("bash");
            job.args(["-c", script])
                .stdin(input)
                .stderr(errors.try_clone().unwrap());
            let mut job = job.spawn().unwrap();
            let pid = rustix::process::Pid::from_child(&job);
            rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
            let is_detached = leftovers.is_detached(Pid::from_raw(pid.as_raw_pid()));
            job.kill().and_then(|()| job.wait()).unwrap();
            is_detached
        };
        assert!(is_detached(Stdio::null(), &log));
        assert!(!is_detached(Stdio::null(), &output));
        assert!(!is_detached(Stdio::piped(), &log));
    }
}
