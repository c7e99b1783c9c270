//! The host's end of a link: one jailed process, and the only one that parses frames.
//!
//! Monitors and commands connect to its socket, and each connection becomes a session. When it ends, each sees
//! the end of its session.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::{Ends, Mux, Side, streams};
use crate::error::{Context, Result, bail};
use crate::process::{Child, Given, Running, descriptors, helpers};
use crate::socket;

/// A client is Stockade itself, and sends its descriptors as soon as it has connected.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

/// `link` is what it reads and what it writes. It dies with the caller, and ends with any of `needed`.
pub fn spawn(
    link: [OwnedFd; 2],
    listener: &UnixListener,
    needed: &[(&str, &Running)],
    console: Option<BorrowedFd>,
) -> Result<Child> {
    let watched = Vec::from_iter(
        [listener.as_fd()]
            .into_iter()
            .chain(needed.iter().map(|(_, it)| it.as_fd())),
    );
    let given = Given {
        streams: [console; 3],
        ..Given::only(&[&watched[..], &link.each_ref().map(AsFd::as_fd)].concat())
    };
    let most = descriptors::room_for(streams::DESCRIPTORS);
    helpers::LINK_RELAY.start(given, || {
        let [input, output] = link;
        let mut mux = Mux::between(Side::Host, input, output)?;
        loop {
            for index in mux.turn(&watched, None)? {
                match index {
                    // With no descriptor left to accept it with, a client would wait unanswered.
                    0 if mux.count() >= most => drop(listener.accept()),
                    // A client that gave up is no reason to end, and sees the failure itself.
                    0 => drop(accept(listener).and_then(|ends| mux.open(ends))),
                    _ => bail!("{} has ended", needed[index - 1].0),
                }
            }
        }
    })
}

/// Opens a session, and returns its control socket.
pub fn connect(path: &Path, stdio: Option<[OwnedFd; 3]>) -> Result<UnixStream> {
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
