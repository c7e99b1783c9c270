//! Waits for whatever may end a sandbox's container.

use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use super::idle::Verdict;
use super::{Boot, End, Next, Supervisor, save};
use crate::{format, home};
use base::error::Result;
use base::process::{Ending, How};
use base::{log, poll};
use runtime::container;

/// How often it makes sure that its folder is still there.
const SECOND_LOOK: Duration = Duration::from_secs(60);
/// For the command that has started a sandbox only to read it.
const READER_PATIENCE: Duration = Duration::from_secs(20);

pub const DELETED: &str = "the sandbox was deleted";
const IDLE: &str = "the sandbox was idle for too long";
const KILLED: &str = "the sandbox has stopped, since its init or one of its helpers has ended";
const OUT_OF_MEMORY: &str =
    "the sandbox ran out of memory. Its processes are gone, and its files are kept";
const NO_GATEWAY: &str = "the sandbox's gateway has ended, so it was started again. Its processes are gone, and its files are kept";

pub fn end(how: How, reason: impl Into<String>, next: Next) -> Option<End> {
    Some((Ending::new(how, reason.into()), next))
}

impl Supervisor<'_> {
    /// Waits once, and serves what is ready.
    pub(super) fn turn(&mut self, boot: &mut Boot) -> Result<Option<End>> {
        if self.owner.is_none() && self.description.owner.is_some() {
            self.owner = format::find(&self.description.owner)?;
            if self.owner.is_none() {
                return Ok(end(How::Failed, DELETED, Next::Delete));
            }
        }
        let idle_due = match self.judge_idleness(boot) {
            Ok(due) => due,
            Err(end) => return Ok(end),
        };
        let disk_due = boot.layout.bound.as_mut().and_then(|it| *it.due());
        let lifetime = self
            .stored
            .deadline
            .map(|it| it.duration_since(SystemTime::now()).unwrap_or_default());
        let times = [idle_due, disk_due].into_iter().flatten().map(poll::until);
        let time = times.chain(lifetime).fold(SECOND_LOOK, Duration::min);

        let init = boot.launched.process.as_fd();
        let [owner, keeper] =
            [&self.owner, &boot.keeper].map(|it| it.as_ref().map_or(init, AsFd::as_fd));
        let mut watched = vec![
            init,
            self.signals.as_fd(),
            owner,
            keeper,
            self.listener.as_fd(),
        ];
        watched.extend(self.users.iter().map(AsFd::as_fd));
        watched.extend(self.published.descriptors());
        let ready = poll::ready(watched.into_iter().map(poll::input), Some(time))?;

        if self.is_past_lifetime() {
            // If this fails, removing the container kills it.
            let _ = container::reclaim(&boot.launched.container, &boot.launched.process, None);
            return Ok(end(How::Reclaimed, home::LIFETIME, Next::Delete));
        }
        if ready[0] {
            return Ok(
                match boot.launched.container.record.cgroup.oom_kills() > boot.survived {
                    true => boot.restart(How::OutOfMemory, OUT_OF_MEMORY),
                    false => end(How::Failed, KILLED, Next::Stop),
                },
            );
        }
        if ready[2] {
            return Ok(end(How::Failed, DELETED, Next::Delete));
        }
        let signal = ready[1].then(|| self.signals.next()).transpose()?;
        let is_told =
            signal.is_some_and(|it| matches!(it.ssi_signo as i32, libc::SIGTERM | libc::SIGINT));
        let is_quiet = !ready.contains(&true);
        if is_told || is_quiet && time > Duration::from_secs(1) && !self.home.is_described() {
            return Ok(self.stop_anyway(
                boot,
                end(
                    How::Failed,
                    "the sandbox's supervisor was told to end, so it has stopped",
                    Next::Stop,
                ),
            ));
        }
        if ready[3] {
            let restart = boot.restart(How::Failed, NO_GATEWAY);
            return Ok(self.stop_anyway(boot, restart));
        }
        if ready[4..].contains(&true) {
            self.note_use();
        }
        if let Some(end) = self.serve_users(ready[4], &ready[5..], boot) {
            return Ok(Some(end));
        }
        let is_due =
            |it: &mut &mut crate::disk::Bound| it.due().is_some_and(|due| due <= Instant::now());
        let mut bound = boot.layout.bound.as_mut();
        Ok(
            match bound
                .take_if(is_due)
                .map(|it| it.look(!self.users.is_empty()))
            {
                Some(Err(error)) => end(
                    How::Failed,
                    format!("the sandbox has stopped: {error}"),
                    Next::Stop,
                ),
                _ => None,
            },
        )
    }

    /// For an end that can't wait for a failed save to be mended.
    fn stop_anyway(&mut self, boot: &mut Boot, end: Option<End>) -> Option<End> {
        self.save_for_last(boot).unwrap_or_else(log::warn);
        end
    }

    /// Returns when to ask again, or else how it ends.
    fn judge_idleness(&mut self, boot: &mut Boot) -> Result<Option<Instant>, Option<End>> {
        if self.description.pool.is_some() {
            return Ok(None);
        }
        let is_in_use = !self.users.is_empty() || !self.published.is_idle();
        let (now, container) = (Instant::now(), &boot.launched.container);
        let is_read_only = self.description.is_read_only;
        let timeout = if is_read_only {
            Some(READER_PATIENCE)
        } else {
            self.description.idle_timeout
        };
        let work = || {
            let is_paused = save::is_paused(container);
            // An ordinary user's trusted sandbox may have no cgroup.
            let cpu_time = || container.record.cgroup.stats().ok()?.cpu_time();
            (!is_in_use && !is_paused).then(|| cpu_time().unwrap_or_default())
        };
        if self.idleness.was_busy(now, timeout, work) {
            self.note_use();
        }
        match self.idleness.verdict(now, timeout) {
            Verdict::Wait(due) => Ok(Some(due)),
            Verdict::Delete(timeout) if !is_read_only => {
                let reason = format!(
                    "--idle-timeout of {} is over",
                    humantime::format_duration(timeout)
                );
                container::note_reclaim(&container.record, reason);
                Err(end(How::Reclaimed, IDLE, Next::Delete))
            }
            _ if self.save_for_last(boot).is_ok() => Err(end(
                How::Failed,
                format!("{IDLE}, and has stopped"),
                Next::Stop,
            )),
            // Its files would be lost, so it gets another period.
            _ => {
                self.note_use();
                Ok(Some(now))
            }
        }
    }
}

impl Boot<'_> {
    /// Something that ends it again with no command in between would do so for ever.
    pub(super) fn restart(&self, how: How, reason: &str) -> Option<End> {
        end(
            how,
            reason,
            if self.has_been_used {
                Next::Restart
            } else {
                Next::Stop
            },
        )
    }
}
