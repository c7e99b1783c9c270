//! The `unified` keys that override a field of `linux.resources`, because they are written after it.

use super::Resources;
use base::units;

/// Each sets the same limit as a field.
pub const OVERRIDING_KEYS: [&str; 3] = ["pids.max", "memory.max", "cpu.max"];
/// This key counts swap alone, where `memory.swap` counts memory too, so it has no field to move to.
pub const SWAP_KEY: &str = "memory.swap.max";

/// The limits that the kernel ends up with. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Binding {
    pub pids: Option<u64>,
    pub memory: Option<u64>,
    /// Memory and swap together. Also `None` where a key leaves the sum unknown.
    pub swap: Option<u64>,
    pub cpus: Option<f64>,
}

impl Resources {
    /// The field that one of [`OVERRIDING_KEYS`] overrides.
    pub fn overridden_by(&mut self, key: &str) -> &mut Option<i64> {
        match key {
            "pids.max" => &mut self.pids.limit,
            "memory.max" => &mut self.memory.limit,
            _ => &mut self.cpu.quota,
        }
    }

    /// Sets the fields as writing `text` to `key` would. `None` if that can't be read.
    pub fn fold(&mut self, key: &str, text: &str) -> Option<()> {
        let mut words = text.split_whitespace();
        *self.overridden_by(key) = Some(match words.next()? {
            "max" | "-1" => -1,
            word if key == "memory.max" => units::size(word).ok()? as i64,
            word => word.parse().ok()?,
        });
        if let Some(period) = words.next().filter(|_| key == "cpu.max") {
            self.cpu.period = Some(period.parse().ok()?);
        }
        Some(())
    }

    pub fn binding(&self) -> Binding {
        let mut folded = self.limits();
        for key in OVERRIDING_KEYS {
            let text = self.unified.get(key);
            if text.is_some_and(|text| folded.fold(key, text).is_none()) {
                *folded.overridden_by(key) = None;
            }
        }
        let set = |limit: Option<i64>| u64::try_from(limit?).ok().filter(|&limit| limit > 0);
        let has_key = |key| self.unified.contains_key(key);
        Binding {
            pids: set(folded.pids.limit),
            memory: set(folded.memory.limit),
            swap: set(folded.memory.swap).filter(|_| !has_key("memory.max") && !has_key(SWAP_KEY)),
            cpus: folded.cpu.cpus(),
        }
    }
}
