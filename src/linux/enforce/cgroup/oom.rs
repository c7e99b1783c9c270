//! Counts and watches for kills by the out-of-memory killer.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{OFlags, inotify};
use rustix::io::Errno;

use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result};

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

/// The usage and the limit, for such a process.
pub struct Gauge([OwnedFd; 2]);

impl Gauge {
    pub fn is_full(&self) -> bool {
        let [used, limit] = self
            .0
            .each_ref()
            .map(|it| read_again(it).trim().parse::<u64>().ok());
        used.zip(limit)
            .is_some_and(|(used, limit)| used >= limit / 100 * 97)
    }
}

fn read_again(file: &OwnedFd) -> String {
    let mut text = [0; 512];
    let length = rustix::io::pread(file, &mut text[..], 0).unwrap_or(0);
    String::from_utf8_lossy(&text[..length]).into()
}

impl Cgroup {
    pub fn oom_counter(&self) -> Option<OomCounter> {
        let memory = self.holder("memory")?;
        files::open(&memory.path.join(counter_file(memory)), OFlags::RDONLY)
            .ok()
            .map(OomCounter)
    }

    pub fn memory_gauge(&self) -> Option<Gauge> {
        let memory = self.holder("memory")?;
        let names = match memory.v2 {
            true => ["memory.current", "memory.max"],
            false => ["memory.usage_in_bytes", "memory.limit_in_bytes"],
        };
        let [used, limit] =
            names.map(|name| files::open(&memory.path.join(name), OFlags::RDONLY).ok());
        Some(Gauge([used?, limit?]))
    }

    pub fn oom_kills(&self) -> u64 {
        self.holder("memory").and_then(kills).unwrap_or(0)
    }

    /// Whether a fork has failed at the cap on processes.
    pub fn has_hit_process_cap(&self) -> bool {
        let events = self
            .holder("pids")
            .and_then(|it| files::try_read(&it.path, "pids.events").ok());
        events.and_then(|it| files::field(&it, "max")) > Some(0)
    }

    pub fn watch_oom(&self) -> Result<OomWatch> {
        let memory = self.holder("memory");
        let memory = memory
            .context("the container has no memory cgroup")?
            .clone();
        let reported = kills(&memory).unwrap_or(0);
        let notifier = if memory.v2 {
            watch_v2(&memory)
        } else {
            watch_v1(&memory)
        };
        let notifier =
            notifier.with_context(|| format!("watch {} for OOM kills", memory.path.display()))?;
        Ok(OomWatch {
            memory,
            notifier,
            reported,
        })
    }
}

impl OomWatch {
    /// Never blocks.
    pub fn read(&mut self) -> Result<OomEvents> {
        let mut buffer = [0; 1024];
        match rustix::io::read(&self.notifier, &mut buffer) {
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno).context("read OOM notifications"),
        }
        if !self.memory.v2 {
            // v1 notifies before it has counted the kill, and once more when it is removed.
            let gone = kills(&self.memory).is_none();
            let count = u64::from_ne_bytes(std::array::from_fn(|index| buffer[index]));
            let kills = count.saturating_sub(gone.into());
            return Ok(OomEvents { kills, gone });
        }
        let events = files::try_read(&self.memory.path, "cgroup.events").unwrap_or_default();
        let gone = files::field(&events, "populated") != Some(1);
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

fn counter_file(memory: &Hierarchy) -> &'static str {
    if memory.v2 {
        "memory.events"
    } else {
        "memory.oom_control"
    }
}

fn kills(memory: &Hierarchy) -> Option<u64> {
    files::field(
        &files::try_read(&memory.path, counter_file(memory)).ok()?,
        "oom_kill",
    )
}

fn watch_v1(memory: &Hierarchy) -> Result<OwnedFd, Errno> {
    let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let control = files::open(&memory.path.join("memory.oom_control"), OFlags::RDONLY)?;
    let request = format!("{} {}", notifier.as_raw_fd(), control.as_raw_fd());
    files::try_write(&memory.path, "cgroup.event_control", &request)?;
    Ok(notifier)
}

fn watch_v2(memory: &Hierarchy) -> Result<OwnedFd, Errno> {
    let notifier = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    for file in ["memory.events", "cgroup.events"] {
        inotify::add_watch(
            &notifier,
            memory.path.join(file),
            inotify::WatchFlags::MODIFY,
        )?;
    }
    Ok(notifier)
}
