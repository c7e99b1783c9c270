//! Counts and watches for kills by the out-of-memory killer.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result, unless};

/// The files that count the kills.
const V1_EVENTS: &str = "memory.oom_control";
const V2_EVENTS: &str = "memory.events";

/// Becomes readable when [`OomWatch::read`] may have something to say.
pub struct OomWatch {
    memory: Hierarchy,
    notifier: OwnedFd,
    reported: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OomEvents {
    /// Since the last reading.
    pub kills: u64,
    /// No more will come: the cgroup has been removed or, on v2, has no process left.
    pub gone: bool,
}

/// The count of kills, for a process that can no longer open files.
pub struct OomCounter(OwnedFd);

impl OomCounter {
    pub fn kills(&self) -> u64 {
        files::field(&read_again(&self.0), "oom_kill").unwrap_or(0)
    }
}

/// The use of memory against its limit, for a process that can no longer open files.
pub struct Gauge {
    usage: OwnedFd,
    limit: OwnedFd,
}

impl Gauge {
    pub fn is_full(&self) -> bool {
        let number = |file| read_again(file).trim().parse::<u64>().ok();
        let both = number(&self.usage).zip(number(&self.limit));
        both.is_some_and(|(usage, limit)| usage >= limit / 100 * 97)
    }
}

fn read_again(file: &OwnedFd) -> String {
    let mut text = [0; 512];
    let length = rustix::io::pread(file, &mut text[..], 0).unwrap_or(0);
    String::from_utf8_lossy(&text[..length]).into()
}

impl Cgroup {
    fn open_memory_file(&self, v1: &str, v2: &str) -> Option<OwnedFd> {
        let memory = self.tree_of("memory")?;
        files::open(&memory.path.join(memory.pick(v1, v2)), OFlags::RDONLY).ok()
    }

    pub fn oom_counter(&self) -> Option<OomCounter> {
        self.open_memory_file(V1_EVENTS, V2_EVENTS).map(OomCounter)
    }

    pub fn memory_gauge(&self) -> Option<Gauge> {
        let usage = self.open_memory_file("memory.usage_in_bytes", "memory.current")?;
        let limit = self.open_memory_file("memory.limit_in_bytes", "memory.max")?;
        Some(Gauge { usage, limit })
    }

    pub fn oom_kills(&self) -> u64 {
        self.tree_of("memory").and_then(kills).unwrap_or(0)
    }

    /// Whether a fork has failed at the cap on processes.
    pub fn has_hit_process_cap(&self) -> bool {
        let failures = |pids: &Hierarchy| files::read_field(&pids.path, "pids.events", "max");
        self.tree_of("pids").and_then(failures) > Some(0)
    }

    pub fn watch_oom(&self) -> Result<OomWatch> {
        let memory = self.tree_of("memory");
        let memory = memory.context("the container has no memory cgroup")?;
        let watch = if memory.v2 { watch_v2 } else { watch_v1 };
        let failed = || format!("watch {} for OOM kills", memory.path.display());
        Ok(OomWatch {
            memory: memory.clone(),
            reported: kills(memory).unwrap_or(0),
            notifier: watch(memory).with_context(failed)?,
        })
    }
}

impl OomWatch {
    /// Never blocks.
    pub fn read(&mut self) -> Result<OomEvents> {
        let mut buffer = [0; 1024];
        let read = rustix::io::read(&self.notifier, &mut buffer);
        unless(&[libc::EAGAIN], read).context("read OOM notifications")?;
        if !self.memory.v2 {
            // v1 notifies before it has counted the kill, and once more when it is removed.
            let gone = kills(&self.memory).is_none();
            let count = u64::from_ne_bytes(std::array::from_fn(|index| buffer[index]));
            let kills = count.saturating_sub(gone.into());
            return Ok(OomEvents { kills, gone });
        }
        let gone = files::read_field(&self.memory.path, "cgroup.events", "populated") != Some(1);
        let total = kills(&self.memory).unwrap_or(self.reported);
        let kills = total.saturating_sub(std::mem::replace(&mut self.reported, total));
        Ok(OomEvents { kills, gone })
    }
}

impl AsFd for OomWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

fn kills(memory: &Hierarchy) -> Option<u64> {
    files::read_field(&memory.path, memory.pick(V1_EVENTS, V2_EVENTS), "oom_kill")
}

fn watch_v1(memory: &Hierarchy) -> Result<OwnedFd, Errno> {
    let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let control = files::open(&memory.path.join(V1_EVENTS), OFlags::RDONLY)?;
    let request = format!("{} {}", notifier.as_raw_fd(), control.as_raw_fd());
    files::try_write(&memory.path, "cgroup.event_control", &request)?;
    Ok(notifier)
}

fn watch_v2(memory: &Hierarchy) -> Result<OwnedFd, Errno> {
    let notifier = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    for file in [V2_EVENTS, "cgroup.events"] {
        inotify::add_watch(&notifier, memory.path.join(file), WatchFlags::MODIFY)?;
    }
    Ok(notifier)
}
