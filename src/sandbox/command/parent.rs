//! What a command needs of its sandbox's parent.

use std::os::fd::AsFd;
use std::time::Duration;

use crate::home::{self, Call, Notice};
use base::error::Result;
use base::poll;
use base::process::{Channel, Ending, How, Running};
use runtime::container::{self, Launched};
use runtime::store::Container;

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
            Self::Supervisor(..) => Duration::from_secs(20),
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

    /// The container's, once a session has ended without a word. `None` if that still runs.
    pub(crate) fn ending(self) -> Result<Option<Ending>> {
        let moment = Duration::from_secs(1);
        match self {
            Self::Supervisor(supervisor, _, init) => {
                let watched = [supervisor.as_fd(), init.as_fd()].map(poll::input);
                if !poll::ready(watched, Some(moment))?.contains(&true) {
                    return Ok(None);
                }
                Ok(Some(match supervisor.receive()? {
                    Some(Notice::Ended(ending)) => ending,
                    _ => Ending::new(How::Failed, home::DIED),
                }))
            }
            Self::Caller(launched) if launched.process.exits_within(moment)? => {
                Ok(Some(match container::is_reclaimed(&launched.container) {
                    true => Ending::new(How::Reclaimed, home::LIFETIME),
                    false => Ending::signaled(libc::SIGKILL),
                }))
            }
            Self::Caller(_) => Ok(None),
        }
    }
}
