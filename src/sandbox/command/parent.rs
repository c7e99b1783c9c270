//! What a command needs of its sandbox's parent.

use std::os::fd::AsFd;
use std::time::Duration;

use crate::home::{self, Call, Notice};
use base::error::Result;
use base::poll;
use base::process::{Channel, Ending, How, Running};
use runtime::container::{self, Launched};
use runtime::store::Container;

/// In a lasting sandbox.
pub(crate) const KILL_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Parent<'a> {
    /// With the sandbox's container, and that one's first process or monitor.
    Supervisor(&'a Channel, &'a Container, &'a Running),
    /// This very process.
    Caller(&'a Launched),
}

impl<'a> Parent<'a> {
    pub(super) fn container(self) -> &'a Container {
        match self {
            Self::Supervisor(_, container, _) => container,
            Self::Caller(launched) => &launched.container,
        }
    }

    /// How long the init gets to kill a command, before all of the sandbox's processes are.
    pub(super) fn kill_patience(self) -> Duration {
        match self {
            Self::Supervisor(..) => KILL_PATIENCE,
            Self::Caller(_) => Duration::from_secs(2),
        }
    }

    /// The init does not answer, so every process has to go.
    pub(super) fn give_up(self) -> Result<()> {
        match self {
            // If it has ended already, it has said why.
            Self::Supervisor(supervisor, ..) => supervisor.send(&Call::Restart).or(Ok(())),
            Self::Caller(launched) => launched.process.signal(libc::SIGKILL),
        }
    }

    /// The init has outlived an OOM kill.
    pub(super) fn note_survival(self) {
        if let Self::Supervisor(supervisor, ..) = self {
            // It may have ended since.
            let _ = supervisor.send(&Call::Survived);
        }
    }

    /// Whether the container has ended, or does so within a moment.
    pub(super) fn has_ended(self) -> Result<bool> {
        let watched = match self {
            Self::Supervisor(supervisor, _, init) => vec![supervisor.as_fd(), init.as_fd()],
            Self::Caller(launched) => vec![launched.process.as_fd()],
        };
        let moment = Some(Duration::from_secs(1));
        Ok(poll::ready(watched.into_iter().map(poll::input), moment)?.contains(&true))
    }

    /// The container's, once a session has ended without a word. `None` if that still runs.
    pub(crate) fn ending(self) -> Result<Option<Ending>> {
        Ok(Some(match self {
            _ if !self.has_ended()? => return Ok(None),
            Self::Supervisor(supervisor, ..) => match supervisor.receive()? {
                Some(Notice::Ended(ending)) => ending,
                _ => Ending::new(How::Failed, home::DIED),
            },
            Self::Caller(it) if container::is_reclaimed(&it.container) => {
                Ending::new(How::Reclaimed, home::LIFETIME)
            }
            Self::Caller(_) => Ending::signaled(libc::SIGKILL),
        }))
    }
}
