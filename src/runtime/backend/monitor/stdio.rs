//! The workload's standard streams.
//!
//! A guest never gets the caller's own descriptors. It would change their owner and their flags,
//! which the caller shares, and a guest that was broken into could do more with a host file or
//! terminal than read and write it. It gets pipes or a terminal of the monitor's own.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use rustix::event::PollFd;
use rustix::pty::OpenptFlags;

use base::error::{Context, Result, bail};
use base::link::relay::{self, Relay};
use base::poll;
use base::pump::{Background, Pumps};
use bundle::ConsoleSize;
use linux::enforce::terminal;

/// Standard input, output and error.
pub type Stdio = [OwnedFd; 3];

/// Makes pipes for the guest, and the pumps that join them to this process's standard streams. With a `link`,
/// the guest's input and output go to a relay that listens there instead.
pub(super) fn pipes(link: Option<UnixListener>) -> Result<(Stdio, Pumps)> {
    let mut pumps = Pumps::default();
    let piped = pumps.interpose(|stream, _| link.is_none() || stream.as_raw_fd() == 2);
    let mut ends = piped.context("make pipes for the standard streams")?;
    ends[1].iter().for_each(|it| relay::widen(it.as_fd()));
    if let Some(listener) = link {
        let ([input, output], [from_guest, to_guest]) = relay::pipes()?;
        (ends[0], ends[1]) = (Some(input), Some(output));
        let relay = Relay::new(from_guest, to_guest, listener)?;
        pumps.background = Some(Box::new(WhileOpen(Some(relay))));
    }
    match ends {
        [Some(input), Some(output), Some(errors)] => Ok(([input, output, errors], pumps)),
        _ => bail!("a standard stream got no pipe"),
    }
}

/// A link closes before its guest has ended, and the monitor has to stay for the status.
struct WhileOpen(Option<Relay>);

impl Background for WhileOpen {
    fn wait(&mut self, watched: Vec<PollFd>, time: Option<Duration>) -> Result<Vec<bool>> {
        let (Some(relay), count) = (&mut self.0, watched.len()) else {
            return poll::ready(watched, time);
        };
        let ready = relay.wait(watched, time).inspect_err(|_| self.0 = None);
        Ok(ready.unwrap_or(vec![false; count]))
    }
}

/// Makes a terminal and returns its master and slave. It becomes this process's controlling
/// terminal, so that the kernel sends here the signals for a hang-up and for a new size.
pub(super) fn open_terminal(size: ConsoleSize) -> Result<(OwnedFd, OwnedFd)> {
    let open = || -> rustix::io::Result<_> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        terminal::resize(slave.as_fd(), size)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        Ok((master, slave))
    };
    open().context("make a terminal")
}

/// A terminal as all three streams.
pub(super) fn of_terminal(slave: &OwnedFd) -> Result<Stdio> {
    let copy = || slave.try_clone().context("duplicate the terminal");
    Ok([copy()?, copy()?, copy()?])
}
