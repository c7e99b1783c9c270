//! When a sandbox has been idle for long enough, and what then becomes of it.

use std::time::{Duration, Instant};

const USUAL: Duration = Duration::from_secs(30 * 60);
pub const ON_HOST: f64 = 0.02;
/// A guest's kernel takes up to half of this when it has nothing to do.
pub const IN_GUEST: f64 = 0.09;
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// With when to ask again.
    Wait(Instant),
    Stop,
    Delete(Duration),
}

pub struct Idleness {
    /// With more than this share of a CPU, it is at work.
    pub busy_share: f64,
    used: Instant,
    /// The start of the current period, and the CPU time by then if that was read.
    period: (Instant, Option<Duration>),
}

impl Idleness {
    pub fn new() -> Self {
        Self {
            busy_share: ON_HOST,
            used: Instant::now(),
            period: (Instant::now(), None),
        }
    }

    pub fn note_use(&mut self) {
        self.used = Instant::now();
    }

    /// Whether a period has ended in which the sandbox was in use. `work` gives its CPU time so far, or `None` if it is
    /// in use whatever that is. `timeout` is `--idle-timeout`.
    pub fn was_busy(
        &mut self,
        now: Instant,
        timeout: Option<Duration>,
        work: impl FnOnce() -> Option<Duration>,
    ) -> bool {
        if now < self.end_of_period(timeout) {
            return false;
        }
        let (start, before) = std::mem::replace(&mut self.period, (now, work()));
        let spent = self
            .period
            .1
            .map(|it| it.saturating_sub(before.unwrap_or(it)));
        spent.is_none_or(|it| it > (now - start).mul_f64(self.busy_share))
    }

    fn end_of_period(&self, timeout: Option<Duration>) -> Instant {
        self.period.0 + LONGEST_PERIOD.min(timeout.unwrap_or(USUAL) / 4)
    }

    pub fn verdict(&self, now: Instant, timeout: Option<Duration>) -> Verdict {
        // The whole of the time has to have been looked at.
        let end = self.used.checked_add(timeout.unwrap_or(USUAL));
        match end.is_some_and(|it| it <= self.period.0.min(now)) {
            true => timeout.map_or(Verdict::Stop, Verdict::Delete),
            false => Verdict::Wait(self.end_of_period(timeout)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows a sandbox that takes this share of a CPU, for up to two hours. Returns the minute of the last verdict too.
    fn follow(timeout: Option<Duration>, share: Option<f64>) -> (u64, Verdict) {
        let mut idleness = Idleness::new();
        let (start, mut now) = (idleness.used, idleness.used);
        loop {
            if idleness.was_busy(now, timeout, || share.map(|it| (now - start).mul_f64(it))) {
                idleness.used = now;
            }
            match idleness.verdict(now, timeout) {
                Verdict::Wait(due) if due < start + 4 * USUAL => now = due,
                verdict => return ((now - start).as_secs() / 60, verdict),
            }
        }
    }

    #[test]
    fn an_idle_sandbox_is_stopped_after_half_an_hour_unless_it_was_given_a_timeout() {
        assert_eq!(follow(None, Some(0.01)), (30, Verdict::Stop));
        let hour = 2 * USUAL;
        assert_eq!(follow(Some(hour), Some(0.0)), (60, Verdict::Delete(hour)));
        assert!(matches!(
            follow(Some(crate::NEVER), Some(0.0)).1,
            Verdict::Wait(_)
        ));
    }

    #[test]
    fn one_that_works_or_is_paused_is_not_idle() {
        for share in [Some(0.1), None] {
            assert!(matches!(follow(None, share), (119, Verdict::Wait(_))));
        }
    }
}
