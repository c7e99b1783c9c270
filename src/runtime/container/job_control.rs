//! The caller's terminal while a workload has it, and stopping as a shell's job does.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal, raise};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios};

use base::error::Result;
use base::poll;
use base::process::{ENDING_SIGNALS, Signals};

const RETRY: Duration = Duration::from_millis(100);

/// Holds the settings of the caller's terminal, if it has taken one, and puts them back when dropped.
#[derive(Default)]
pub struct JobControl(Option<Termios>);

impl JobControl {
    pub fn take_terminal(&mut self) -> Result<()> {
        self.0 = termios::tcgetattr(stdin()).ok();
        self.0.iter().try_for_each(make_raw)
    }

    /// Stops this process, until a shell continues it or the deadline comes.
    pub fn stop(&mut self, deadline: Option<Instant>) -> Result<()> {
        let _alarm = deadline.map(continue_at).transpose()?;
        let ending = ENDING_SIGNALS.into_iter().flat_map(Signal::try_from);
        let ending = Signals::catch(ending.collect())?;
        let stop = SigSet::from(Signal::SIGTSTP);
        self.restore();
        loop {
            stop.thread_unblock()
                .and_then(|()| raise(Signal::SIGTSTP))
                .and(stop.thread_block())?;
            let is_behind =
                termios::tcgetpgrp(stdin()).is_ok_and(|it| it != rustix::process::getpgrp());
            if self.0.is_none() || !is_behind {
                return self.0.iter().try_for_each(make_raw);
            }
            // In the background it can't give the workload the terminal, so it goes on only if it is to end.
            let is_over = deadline.is_some_and(|it| it <= Instant::now());
            if is_over || poll::ready([poll::input(ending.as_fd())], Some(RETRY))?[0] {
                self.0 = None;
                return Ok(());
            }
        }
    }

    fn restore(&self) {
        if let Some(saved) = &self.0 {
            // It fails only if the terminal is gone.
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, saved);
        }
    }
}

impl Drop for JobControl {
    fn drop(&mut self) {
        self.restore();
    }
}

/// Sends SIGCONT at `time`, and repeatedly until the timer is dropped, since the first may come before the stop.
fn continue_at(time: Instant) -> Result<Timer> {
    let wake = SigevNotify::SigevSignal {
        signal: Signal::SIGCONT,
        si_value: 0,
    };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(wake))?;
    let first = poll::until(time) + Duration::from_millis(1);
    let expiration = Expiration::IntervalDelayed(first.into(), RETRY.into());
    timer.set(expiration, TimerSetTimeFlags::empty())?;
    Ok(timer)
}

/// Lets every key of the caller's terminal through.
fn make_raw(saved: &Termios) -> Result<()> {
    let mut raw = saved.clone();
    raw.make_raw();
    raw.output_modes = saved.output_modes;
    Ok(termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?)
}
