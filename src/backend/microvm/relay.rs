//! The host's end of the link: one jailed process for each VM, and the only one that parses frames.
//!
//! Monitors and commands connect to its socket, and each connection becomes a session. It ends when
//! QEMU or virtiofsd does, which every monitor sees as the end of its session.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::protocol::{Ends, Mux, Side};
use crate::backend::console::Console;
use crate::backend::monitor::Stdio;
use crate::error::{Context, Result, bail};
use crate::process::{Given, Running, helpers};
use crate::socket;

/// A client is Stockade itself, and sends its descriptors as soon as it has connected.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

pub struct LinkRelay<'a> {
    pub link: OwnedFd,
    pub listener: UnixListener,
    pub qemu: &'a Running,
    pub virtiofsd: &'a Running,
    pub console: &'a Console,
}

impl LinkRelay<'_> {
    /// It dies with the caller.
    pub fn spawn(self) -> Result<()> {
        let console = self.console.writer()?;
        let kept = [
            self.link.as_fd(),
            self.listener.as_fd(),
            self.qemu.as_fd(),
            self.virtiofsd.as_fd(),
        ];
        let given = Given {
            streams: [Some(console.as_fd()); 3],
            ..Given::only(&kept)
        };
        helpers::LINK_RELAY.start(given, || self.serve())?.release();
        Ok(())
    }

    fn serve(self) -> Result<()> {
        let mut mux = Mux::new(Side::Host, self.link)?;
        let watched = [
            self.listener.as_fd(),
            self.qemu.as_fd(),
            self.virtiofsd.as_fd(),
        ];
        loop {
            for index in mux.turn(&watched, None)? {
                match index {
                    // A client that gave up is no reason to end the VM, and sees the failure itself.
                    0 => drop(accept(&self.listener).and_then(|ends| mux.open(ends))),
                    1 => bail!("QEMU has ended"),
                    _ => bail!("virtiofsd has ended"),
                }
            }
        }
    }
}

/// Opens a session, and returns its control socket.
pub fn connect(path: &Path, stdio: Option<Stdio>) -> Result<UnixStream> {
    let control = socket::connect(path)?;
    for fd in stdio.iter().flatten() {
        socket::send(control.as_fd(), &[0], &[fd.as_fd()])?;
    }
    if stdio.is_none() {
        socket::send(control.as_fd(), &[0], &[])?;
    }
    Ok(control)
}

fn accept(listener: &UnixListener) -> Result<Ends> {
    let (control, _) = listener.accept()?;
    control.set_read_timeout(Some(CLIENT_PATIENCE))?;
    let next = || socket::receive(control.as_fd(), &mut [0]).map(|(_, fd)| fd);
    let stdio = match next()? {
        None => None,
        Some(stdin) => Some([
            stdin,
            next()?.context("no stdout")?,
            next()?.context("no stderr")?,
        ]),
    };
    Ok(Ends {
        control: control.into(),
        stdio,
    })
}
