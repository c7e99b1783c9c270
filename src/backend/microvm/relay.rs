//! The host's end of the link: one jailed process for each VM, and the only one that parses frames.
//!
//! Monitors and commands connect to its socket, and each connection becomes a session. It ends when
//! QEMU or virtiofsd does, which every monitor sees as the end of its session.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use nix::sched::CloneFlags;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};

use super::console::Console;
use super::protocol::{Ends, Mux, Side};
use crate::backend::monitor::{Stdio, jail};
use crate::error::{Context, Result, bail, ensure};
use crate::host::Running;
use crate::{log, socket, sys};

const CALLS: &[i64] = &[libc::SYS_accept4, libc::SYS_recvmsg, libc::SYS_setsockopt];

/// A client is Stockade itself, and sends its descriptors as soon as it has connected.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Relay<'a> {
    pub link: OwnedFd,
    pub listener: UnixListener,
    pub qemu: &'a Running,
    pub virtiofsd: &'a Running,
    pub console: &'a Console,
}

impl Relay<'_> {
    /// It dies with the caller.
    pub fn spawn(self) -> Result<()> {
        let (parent, console) = (getpid(), self.console.writer()?);
        let life = move || -> Result<Infallible> {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            ensure!(getppid() == parent, "its monitor has ended");
            (0..3).try_for_each(|stream| sys::fd::place(console.as_fd(), stream))?;
            let kept = [
                self.link.as_fd(),
                self.listener.as_fd(),
                self.qemu.as_fd(),
                self.virtiofsd.as_fd(),
            ];
            sys::fd::keep_only(3, &kept)?;
            // The closed descriptor must not be closed again once its number has been reused.
            std::mem::forget(console);
            jail::enter(CALLS)?;
            self.serve()
        };
        let child = || life().map_err(log::error).is_err().into();
        sys::process::clone(CloneFlags::empty(), None, child)
            .map(drop)
            .context("start the relay")
    }

    fn serve(self) -> Result<Infallible> {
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
    match stdio {
        None => socket::send(control.as_fd(), &[0], None)?,
        Some(stdio) => stdio
            .iter()
            .try_for_each(|fd| socket::send(control.as_fd(), &[0], Some(fd.as_fd())))?,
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
