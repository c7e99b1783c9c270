//! The one loop that stays with a workload until it has ended: it copies the streams, passes signals on, waits
//! for late output and delivers the rest.
//!
//! `run` and `exec`, a guest's monitor, a sandbox's caller and an init's session each describe their workload as
//! an [`Attended`].

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::signalfd::siginfo;

use crate::error::Result;
use crate::poll;
use crate::process::{Ending, How, Signals, status_after};
use crate::pump::Pumps;

/// The patience for the readers of a workload that was told to end.
pub const LAST_CALL: Duration = Duration::from_millis(500);
/// For this much late output, the time that a slow reader takes does not count.
pub const LATE_BACKLOG: u64 = 4 << 20;
/// How long output may still come from what a process has left behind, as `tee` after `exec > >(tee log)`.
const LATE_OUTPUT: Duration = Duration::from_secs(1);

pub trait Attended {
    /// Each is readable when [`Self::advance`] has something to do.
    fn events(&self) -> Vec<BorrowedFd<'_>>;

    /// How soon to call [`Self::advance`] in any case. After the end, it is how long a reader may stall.
    fn due(&self) -> Option<Duration> {
        None
    }

    /// Called after each wait, with which of the events are ready. Returns how the workload ended, once.
    fn advance(&mut self, ready: &[bool], pumps: &mut Pumps) -> Result<Option<Ending>>;

    /// This process got a signal while the workload ran. Returns whether it was passed on.
    fn signal(&mut self, signal: &siginfo, pumps: &mut Pumps) -> Result<bool>;

    /// After the end: how soon to ask again, or `None` to wait for no more output. Meanwhile the events are
    /// still served.
    fn awaits_output(&mut self, pumps: &Pumps, late: &Late) -> Option<Duration> {
        usual_wait(pumps, late)
    }
}

/// How long to wait for late output, for a caller that can't see what the workload has left behind.
pub fn usual_wait(pumps: &Pumps, late: &Late) -> Option<Duration> {
    let left = LATE_OUTPUT.saturating_sub(late.waited);
    (!late.is_hurried && !pumps.is_empty() && !left.is_zero()).then_some(left)
}

/// The time after a workload's end.
#[derive(Default)]
pub struct Late {
    /// It was told to end, or this process has been since. Readers then get only [`LAST_CALL`].
    pub is_hurried: bool,
    waited: Duration,
    moved: u64,
}

/// If output was lost, the result has `How::Failed`, unless the workload had been told to end.
pub fn attend(
    workload: &mut dyn Attended,
    pumps: &mut Pumps,
    signals: Option<&Signals>,
) -> Result<Ending> {
    // The status that it has if it dies of a signal that was passed on.
    let mut if_obeyed = None;
    let ending = loop {
        let (signal, ready) = turn(pumps, signals, workload.events(), workload.due())?;
        if let Some(signal) = signal
            && workload.signal(&signal, pumps)?
        {
            if_obeyed = status_after(signal.ssi_signo as i32).or(if_obeyed);
        }
        if let Some(ending) = workload.advance(&ready, pumps)? {
            break ending;
        }
    };
    let was_told = ending.how == How::Timeout || if_obeyed == Some(ending.own_status());
    let mut late = Late {
        is_hurried: was_told,
        ..Late::default()
    };
    pumps.end_input();
    while let Some(time) = workload.awaits_output(pumps, &late) {
        let (started, before, was_held_up) = (Instant::now(), pumps.moved, pumps.is_held_up());
        let (signal, ready) = turn(pumps, signals, workload.events(), Some(time))?;
        late.is_hurried |= is_ending(signal);
        // Each byte is counted as it is read and as it is written.
        late.moved += pumps.moved - before;
        if !was_held_up || late.moved > 2 * LATE_BACKLOG {
            late.waited += started.elapsed();
        }
        workload.advance(&ready, pumps)?;
    }
    let patience = workload.due().map(|it| it.max(LAST_CALL));
    deliver(
        pumps,
        signals,
        late.is_hurried.then_some(LAST_CALL).or(patience),
    )?;
    Ok(match pumps.close() {
        Err(lost) if !was_told => ending.because(How::Failed, lost.to_string()),
        _ => ending,
    })
}

/// Delivers what has been written. A reader that never reads must not make a container unstoppable, so this gives
/// up at a signal that asks to end, or once nothing has moved for `patience`.
fn deliver(pumps: &mut Pumps, signals: Option<&Signals>, patience: Option<Duration>) -> Result<()> {
    pumps.end_output();
    let mut since = Instant::now();
    while !pumps.is_empty() {
        let (left, before) = (patience.map(|it| poll::until(since + it)), pumps.moved);
        let (signal, _) = turn(pumps, signals, Vec::new(), left)?;
        if pumps.moved > before {
            since = Instant::now();
        } else if is_ending(signal) || left == Some(Duration::ZERO) {
            break;
        }
    }
    Ok(())
}

fn is_ending(signal: Option<siginfo>) -> bool {
    signal.is_some_and(|it| status_after(it.ssi_signo as i32).is_some())
}

/// Returns any signal that came, and which of `events` are ready.
fn turn<'a>(
    pumps: &mut Pumps,
    signals: Option<&'a Signals>,
    mut events: Vec<BorrowedFd<'a>>,
    time: Option<Duration>,
) -> Result<(Option<siginfo>, Vec<bool>)> {
    events.extend(signals.map(AsFd::as_fd));
    let mut ready = pumps.turn(&events, time)?;
    let signal = signals.filter(|_| ready.pop() == Some(true));
    Ok((signal.map(Signals::next).transpose()?, ready))
}
