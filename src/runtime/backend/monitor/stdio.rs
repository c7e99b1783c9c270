//! The workload's standard streams.
//!
//! A guest never gets the caller's own descriptors. It would change their owner and their flags,
//! which the caller shares, and a guest that was broken into could do more with a host file or
//! terminal than read and write it. It gets pipes or a terminal of the monitor's own.

use std::os::fd::{AsFd, OwnedFd};

use rustix::pty::OpenptFlags;

use base::error::{Context, Result, bail};
use base::pump::Pumps;
use bundle::ConsoleSize;
use linux::enforce::terminal;

/// Standard input, output and error.
pub type Stdio = [OwnedFd; 3];

/// Makes pipes for the guest, and the pumps that join them to this process's standard streams.
pub(super) fn pipes() -> Result<(Stdio, Pumps)> {
    let mut pumps = Pumps::default();
    match pumps
        .interpose(|_, _| true)
        .context("make pipes for the standard streams")?
    {
        [Some(input), Some(output), Some(errors)] => Ok(([input, output, errors], pumps)),
        _ => bail!("a standard stream got no pipe"),
    }
}

/// Makes a terminal and returns its master and slave. It becomes this process's controlling
/// terminal, so that the kernel sends here the signals for ^C and for a new size.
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
