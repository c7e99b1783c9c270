//! Whose command it is: where its streams lead, and who may signal or end it.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;

use nix::sys::signal::SigSet;
use rustix::stdio::{stderr, stdin, stdout};

use base::error::Result;
use base::fd;
use base::process::{Channel, Running, Signals};
use base::pump::Pumps;
use bundle::ConsoleSize;

#[derive(Default)]
pub struct Caller {
    pub(super) pumps: Pumps,
    pub(super) signals: Option<Signals>,
    /// The command's ends, where they are not this process's own streams.
    streams: Option<[OwnedFd; 3]>,
    pub(super) terminal: Option<ConsoleSize>,
    pub(super) is_merged: bool,
    /// Its end is like the timeout.
    pub(super) owner: Option<Running>,
    pub(super) requests: Option<Channel>,
}

impl Caller {
    /// The command gets this process's streams, its signals, and a terminal if it has one. From now on no signal
    /// ends this process.
    pub fn this_process(owner: Option<Running>) -> Result<Self> {
        let streams = [stdin(), stdout(), stderr()];
        let has_terminal = streams.iter().all(IsTerminal::is_terminal);
        Ok(Self {
            signals: Some(Signals::catch(SigSet::all())?),
            terminal: has_terminal.then(window),
            is_merged: fd::is_same(stdout(), stderr())?,
            owner,
            ..Self::default()
        })
    }

    /// For a caller that holds the other ends of `streams`, and sends `Signal`, `SignalGroup`, `Resize` and `End` on
    /// `requests`. `End`, or hanging up, is like the timeout. Nothing of this process's own is touched.
    pub fn remote(streams: [OwnedFd; 3], terminal: Option<ConsoleSize>, requests: Channel) -> Self {
        Self {
            streams: Some(streams),
            terminal,
            requests: Some(requests),
            ..Self::default()
        }
    }

    /// The streams for a session on a link.
    pub(super) fn take_streams(&mut self) -> Result<[Option<OwnedFd>; 3]> {
        match self.streams.take() {
            Some(streams) => Ok(streams.map(Some)),
            None => self.pumps.interpose(|_, _| true),
        }
    }

    /// The streams for an init that is given them itself.
    pub(crate) fn shield_streams(&mut self) -> Result<[Option<OwnedFd>; 3]> {
        self.pumps.shield()
    }
}

pub(super) fn window() -> ConsoleSize {
    let size = rustix::termios::tcgetwinsize(stdout());
    let size = size.map(|it| ConsoleSize {
        height: it.ws_row,
        width: it.ws_col,
    });
    size.unwrap_or_default()
}
