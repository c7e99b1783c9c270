//! Says how a command ended, from the sandbox's word or from its fate.

use super::super::client::NO_SESSION;
use super::super::home::Fate;
use super::super::report::{Ending, Report};
use super::Attended;
use crate::protocol::Excess;
use base::error::Result;
use base::units::show_size;
use runtime::container::Job;

impl Attended<'_> {
    /// `was_killed` is whether the host has killed a process for the sandbox's memory meanwhile.
    pub(super) fn report(&self, job: Job, was_killed: bool) -> Result<Report> {
        let limits = self
            .sandbox
            .container
            .record
            .spec()
            .linux
            .resources
            .binding();
        let memory = || {
            let limit = limits
                .memory
                .map(|it| format!(" at the limit of {} (--memory)", show_size(it)));
            format!(
                "out of memory: a process was killed{}",
                limit.unwrap_or_default()
            )
        };
        let late = || {
            job.timeout.map_or("it was cancelled".into(), |it| {
                format!("--timeout of {} is over", humantime::format_duration(it))
            })
        };
        let Some(ended) = &self.ended else {
            let (ending, reason) = match self.sandbox.fate()? {
                fate if self.is_late => (
                    Ending::Timeout,
                    format!(
                        "{}{}",
                        late(),
                        fate.map(|it| format!(", and {}", it.sentence()))
                            .unwrap_or_default()
                    ),
                ),
                Some(fate @ Fate::Lost) if was_killed => {
                    (Ending::OutOfMemory, fate.sentence().into())
                }
                Some(fate @ Fate::OutOfMemory) => (Ending::OutOfMemory, fate.sentence().into()),
                Some(fate @ (Fate::Lifetime | Fate::Idle)) => {
                    (Ending::Reclaimed, fate.sentence().into())
                }
                Some(fate) => (Ending::Failed, fate.sentence().into()),
                None if was_killed => (Ending::OutOfMemory, memory()),
                None if self.has_started => (
                    Ending::Signaled,
                    "its session was killed from inside the sandbox, and it with that".into(),
                ),
                None => (Ending::Failed, NO_SESSION.into()),
            };
            let mut report = Report::new(ending, Some(reason));
            report.signal = self.has_started.then_some(libc::SIGKILL);
            return Ok(report);
        };
        let signal = Some(libc::WTERMSIG(ended.status)).filter(|&it| it != 0);
        let own = if signal.is_some() {
            Ending::Signaled
        } else {
            Ending::Exited
        };
        let (ending, reason) = match ended
            .excess
            .or(was_killed.then_some(Excess::Memory))
            .filter(|_| ended.status != 0)
        {
            _ if self.is_late => (Ending::Timeout, Some(late())),
            Some(Excess::Memory)
                if base::process::exit_status(ended.status) == base::process::KILLED =>
            {
                (Ending::OutOfMemory, Some(memory()))
            }
            // That may have been another command's process.
            Some(Excess::Memory) => (own, Some(format!("meanwhile the sandbox was {}", memory()))),
            Some(Excess::Processes) => (
                own,
                Some(format!(
                    "it was killed for holding most of the {} processes that the sandbox may have (--pids)",
                    limits.pids.unwrap_or(0)
                )),
            ),
            None => (own, None),
        };
        let mut report = Report::new(ending, reason);
        report.signal = signal;
        report.exit_status = signal
            .is_none()
            .then_some(libc::WEXITSTATUS(ended.status) as u8);
        report.cpu_seconds = ended.cpu_seconds;
        report.peak_memory = Some(ended.peak_memory).filter(|&it| it > 0);
        Ok(report)
    }
}
