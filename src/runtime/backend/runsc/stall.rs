//! Notices a guest that hangs after an OOM kill.
//!
//! The host's OOM killer usually picks one of gVisor's stub processes, and gVisor then ends the guest
//! process that ran there. About once in a hundred times it waits for that stub for ever instead.

use std::time::{Duration, Instant};

use linux::enforce::cgroup::{Cgroup, Gauge, OomCounter};

pub const PERIOD: Duration = Duration::from_secs(2);
/// The guest counts as hung after this many checks in a row at which a kill has freed no memory.
const STRIKES: u8 = 3;

pub struct Stall {
    counter: OomCounter,
    gauge: Gauge,
    /// The kills that the guest got over.
    survived: u64,
    strikes: u8,
    looked: Instant,
}

impl Stall {
    pub fn watch(cgroup: &Cgroup) -> Option<Self> {
        let (counter, gauge) = cgroup.oom_counter().zip(cgroup.memory_gauge())?;
        Some(Self {
            counter,
            gauge,
            survived: 0,
            strikes: 0,
            looked: Instant::now(),
        })
    }

    pub fn has_come(&mut self) -> bool {
        if self.looked.elapsed() >= PERIOD {
            let kills = self.counter.kills();
            match kills > self.survived && self.gauge.is_full() {
                true => self.strikes = self.strikes.saturating_add(1),
                false => (self.survived, self.strikes) = (kills, 0),
            }
            self.looked = Instant::now();
        }
        self.strikes >= STRIKES
    }
}
