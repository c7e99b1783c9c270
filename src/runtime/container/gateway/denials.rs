//! What was denied while one command of a sandbox ran.
//!
//! A command connects to the keeper before it starts, and sends a message when it has ended. The keeper then
//! has the gateway report all so far, and answers with what it has counted for that connection.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use crate::store::Container;
use base::error::{Context, Result};
use base::input::MIB;
use base::process::Channel;
use base::socket;
use egress::tally::{Destination, Tally};

const SOCKET: &str = "denials.sock";
const PATIENCE: Duration = Duration::from_secs(5);

/// The command's side.
pub struct Denials(Channel);

impl Denials {
    /// `None` if the container has no gateway, or no longer.
    pub fn watch(container: &Container) -> Option<Self> {
        container.record.decision().egress.as_ref()?;
        let keeper = Channel::connect(&container.folder.path().join(SOCKET)).ok()?;
        keeper.bounded(MIB as usize, 2 * PATIENCE).ok().map(Self)
    }

    pub fn take(self) -> Result<Vec<Destination>> {
        // If the keeper has ended, it has answered already.
        let _ = self.0.send(&());
        let denied = self.0.receive().context("ask the gateway's keeper")?;
        denied.context("the gateway's keeper did not answer")
    }
}

/// The keeper's side: the commands that count denials.
#[derive(Default)]
pub(super) struct Commands {
    listener: Option<UnixListener>,
    running: Vec<(Channel, Tally)>,
    /// Commands that have ended. The gateway has been asked to report, and its next empty line answers them.
    asked: Vec<(Channel, Tally)>,
    /// Commands that ended while the gateway was being asked for others.
    waiting: Vec<(Channel, Tally)>,
}

impl Commands {
    /// Only a sandbox has any.
    pub fn of(container: &Container) -> Result<Self> {
        let listen = || socket::listen_privately(container.folder.path(), SOCKET);
        let is_sandbox = container.record.options.kind.is_sandbox();
        Ok(Self {
            listener: is_sandbox.then(listen).transpose()?,
            ..Self::default()
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let commands = self.running.iter().map(|(stream, _)| stream.as_fd());
        commands.chain(self.listener.as_ref().map(AsFd::as_fd))
    }

    /// `ready` is for [`Self::descriptors`]. Returns whether to ask the gateway.
    pub fn hear(&mut self, ready: &[bool]) -> bool {
        let mut ready = ready.iter().copied();
        self.waiting
            .extend(self.running.extract_if(.., |_| ready.next() == Some(true)));
        if ready.next() == Some(true)
            && let Some(Ok((socket, _))) = self.listener.as_ref().map(UnixListener::accept)
            && let Ok(command) = Channel::from(socket).bounded(0, PATIENCE)
        {
            self.running.push((command, Tally::default()));
        }
        let is_due = self.asked.is_empty() && !self.waiting.is_empty();
        if is_due {
            self.asked.append(&mut self.waiting);
        }
        is_due
    }

    pub fn count(&mut self, seen: &Destination) {
        let all = [&mut self.running, &mut self.asked, &mut self.waiting];
        for (_, tally) in all.into_iter().flatten().filter(|_| !seen.allowed) {
            tally.add(seen.clone());
        }
    }

    pub fn answer(&mut self, is_last: bool) {
        if is_last {
            self.asked
                .extend(self.running.drain(..).chain(self.waiting.drain(..)));
        }
        for (command, mut tally) in self.asked.drain(..) {
            // A command that has left needs no answer.
            let _ = command.send(&tally.take());
        }
    }
}
