//! Says how a command ended, from the init's word or from what became of the sandbox.

use std::time::Duration;

use super::NO_SESSION;
use super::parent::Parent;
use crate::home::DIED;
use base::error::Result;
use base::process::{Ending, How, KILLED};
use base::units::show_size;
use bundle::Binding;
use runtime::backend;
use runtime::backend::protocol::{Exit, Reply};

const TOO_SOON: &str = "the sandbox ended before the command could start";
const FROM_INSIDE: &str = "its session was killed from inside the sandbox, and it with that";

/// For a command that has exited, and whose sandbox then ended with some of its output still on the way.
pub(crate) fn cut_short(own: Ending, sandbox: Option<Ending>) -> Ending {
    let how = sandbox.as_ref().map(|it| it.how);
    let how = how.filter(|&it| it == How::Reclaimed);
    let cause = sandbox.and_then(|it| it.reason).unwrap_or(DIED.into());
    let reason = format!("{cause}, so the command's last output may be lost");
    own.because(how.unwrap_or(How::Failed), reason)
}

/// What is known of a command.
#[derive(Default)]
pub(crate) struct Heard {
    pub timeout: Option<Duration>,
    pub is_alone: bool,
    /// The host's OOM kills in the sandbox before it.
    pub kills_before: u64,
    pub has_started: bool,
    /// Its timeout is over, or it was cancelled.
    pub is_late: bool,
    pub exit: Option<Exit>,
    pub is_concluded: bool,
    /// The key to what it has left behind.
    pub left: Option<u64>,
    pub has_new_shell: bool,
}

impl Heard {
    pub fn note(&mut self, reply: Reply) {
        match reply {
            Reply::Done => self.has_started = true,
            Reply::Exited(exit) => drop(self.exit.get_or_insert(exit)),
            Reply::Left(key) => self.left = Some(key),
            Reply::NewShell => self.has_new_shell = true,
            _ => {}
        }
    }

    pub fn lateness(&self) -> String {
        let over = |it| format!("--timeout of {} is over", humantime::format_duration(it));
        self.timeout.map_or("it was cancelled".into(), over)
    }

    /// Call it once the command has exited, or its session is over.
    pub(super) fn conclude(&mut self, parent: Parent) -> Result<Ending> {
        self.is_concluded = true;
        let record = &parent.container().record;
        let sandbox = self.exit.is_none().then(|| parent.ending());
        let sandbox = sandbox.transpose()?.flatten();
        let is_plain = self.is_alone && self.exit.as_ref().is_some_and(|it| it.status == 0);
        let was_killed = !is_plain && record.cgroup.oom_kills() > self.kills_before;
        if let Some(exit) = self.exit.as_mut().filter(|_| was_killed) {
            parent.note_survival();
            // With other commands about, the kill may have been theirs.
            if self.is_alone && Some(exit.status) == backend::of(record).status_after_oom_kill() {
                (exit.status, exit.signal) = (KILLED, Some(libc::SIGKILL as u8));
            }
        }
        Ok(self.ending(sandbox, was_killed, record.spec().linux.resources.binding()))
    }

    /// `sandbox` is how that has ended, if it has. `was_killed` is whether the host has killed a process for the
    /// sandbox's memory meanwhile.
    pub fn ending(&self, sandbox: Option<Ending>, was_killed: bool, limits: Binding) -> Ending {
        let at = |it| format!(" at the limit of {} (--memory)", show_size(it));
        let limit = limits.memory.map(at).unwrap_or_default();
        let memory = format!("out of memory: a process was killed{limit}");
        let Some(exit) = &self.exit else {
            let cause = sandbox.as_ref().and_then(|it| it.reason.as_ref());
            let ending = match (&sandbox, cause) {
                _ if self.is_late => {
                    let more = cause.map(|it| format!(", and {it}"));
                    Ending::new(How::Timeout, self.lateness() + &more.unwrap_or_default())
                }
                (_, None) if was_killed => Ending::new(How::OutOfMemory, memory),
                (Some(_), None) if !self.has_started => Ending::new(How::Failed, TOO_SOON),
                (Some(ending), _) => ending.clone(),
                (None, _) if self.has_started => Ending::new(How::Signaled, FROM_INSIDE),
                (None, _) => Ending::new(How::Failed, NO_SESSION),
            };
            let signal = self.has_started.then_some(libc::SIGKILL);
            return Ending { signal, ..ending };
        };
        let signaled = exit.signal.map(|it| Ending::signaled(it.into()));
        let own = signaled.unwrap_or(Ending::exited(exit.status));
        let (how, reason) = match exit.status {
            _ if self.is_late => (How::Timeout, self.lateness()),
            0 => return own,
            _ if exit.out_of_processes => {
                let cap = limits.pids.unwrap_or(0);
                let share = format!("most of the {cap} processes that the sandbox may have");
                (
                    own.how,
                    format!("it was killed for holding {share} (--pids)"),
                )
            }
            _ if !exit.out_of_memory && !was_killed => return own,
            KILLED => (How::OutOfMemory, memory),
            _ if self.is_alone => (own.how, memory),
            // That may have been another command's process.
            _ => (own.how, format!("meanwhile the sandbox was {memory}")),
        };
        own.because(how, reason)
    }
}
