//! Keeps room on the host reserved ahead of what a sandbox writes, and gives back what it no longer needs.
//!
//! Only the [`Ballast`] keeps data safe. If the supervisor is late with this, a write fails early with ENOSPC.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use super::ballast::Ballast;
use base::error::{Context, Result};
use base::input::MIB;
use base::process::{Channel, Given, Starting, helpers};
use linux::host::SPARED;

/// What a sandbox has before its first command, and what it keeps however full the host is.
pub const LEAST: u64 = 32 * MIB;
/// A sandbox counts as busy for this long after a command, or after a job has written much.
const BUSY_FOR: Duration = Duration::from_secs(10);
/// Bytes in a millisecond, which is more than a workload writes to the cache.
const FASTEST: u64 = 4 * MIB;

pub struct Reserver {
    ballast: Ballast,
    /// The helper that lays the ballast while the sandbox boots.
    laying: Option<Starting>,
    /// When to [`Self::look`] again. Nothing writes before the first command, so a pool's member never wakes.
    pub due: Option<Instant>,
    busy_until: Instant,
    quick_until: Instant,
    /// What the sandbox had free after the last look.
    before: u64,
}

impl Reserver {
    /// For the filesystem at `disk`, which `backing` holds. No workload may write until
    /// [`Self::await_ballast`] has returned.
    pub fn new(disk: &Path, backing: File) -> Result<Self> {
        let ballast = Ballast::new(disk, backing)?;
        let lay = |maker: Channel| maker.give_result(ballast.lay(LEAST));
        let laying = helpers::ERRAND.fork(Given::only(&ballast.descriptors()), lay)?;
        Ok(Self {
            ballast,
            laying: Some(laying),
            due: None,
            busy_until: Instant::now(),
            quick_until: Instant::now(),
            before: 0,
        })
    }

    pub fn await_ballast(&mut self) -> Result<()> {
        let laid = self.laying.take().map_or(Ok(()), Starting::result);
        laid.context("make the sandbox's disk")
    }

    /// `is_used` is whether a command or a copy is under way.
    pub fn look(&mut self, is_used: bool) {
        let now = Instant::now();
        let free = self.ballast.free().unwrap_or(self.before);
        if is_used || free + MIB < self.before {
            self.busy_until = now + BUSY_FOR;
        }
        if free < self.before - self.before / 8 {
            self.quick_until = self.busy_until;
        }
        let pace = match now {
            now if now < self.quick_until => Pace::Quick,
            now if now < self.busy_until => Pace::Busy,
            _ => Pace::Resting,
        };
        // If something else took the host's room meanwhile, the next look asks for less.
        self.before = adjust(&self.ballast, free, pace).unwrap_or(free);
        let milliseconds = match self.ballast.size() {
            Ok(0) => 500,
            _ => (self.before / FASTEST).clamp(10, 250),
        };
        self.due = Some(Instant::now() + Duration::from_millis(milliseconds));
    }
}

#[derive(Clone, Copy)]
enum Pace {
    Resting,
    /// It may begin to write at any moment.
    Busy,
    /// It has used an eighth of its room between two looks.
    Quick,
}

/// How much a sandbox should have free. `room` is what the host would have free if this sandbox had nothing.
///
/// Each sandbox gets a share of that, so that many together never take all of it. A few dozen idle commands could
/// still fill the host with half each, so only a sandbox that is seen to write quickly gets as much as that.
fn wanted(room: u64, pace: Pace) -> u64 {
    match pace {
        Pace::Quick => (room / 16).clamp((room / 2).min(1024 * MIB), 4096 * MIB),
        Pace::Busy => (room / 16).clamp((room / 4).min(256 * MIB), 4096 * MIB),
        Pace::Resting => (room / 64).clamp((room / 4).min(128 * MIB), 512 * MIB),
    }
}

/// Returns what the sandbox then has free.
fn adjust(ballast: &Ballast, free: u64, pace: Pace) -> Result<u64> {
    let host = ballast.host_room()?.saturating_sub(SPARED);
    let wanted = wanted(host.saturating_add(free), pace).max(LEAST);
    if free < wanted - wanted / 8 && ballast.size()? > 0 {
        ballast.release(host.min(wanted - free))?;
    } else if free > wanted + wanted / 4 {
        ballast.reclaim(free - wanted)?;
    }
    ballast.free()
}
