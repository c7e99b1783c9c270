//! The host's end of a link. Only a jailed process runs it, since it parses the guest's frames.
//!
//! Monitors and commands connect to its socket, and each connection becomes a session. When it ends, each sees
//! the end of its session.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use super::{Ends, Mux, Side, streams};
use crate::error::{Context, Result};
use crate::process::{Channel, Helper, Job, descriptors, helpers};
use crate::pump::Background;
use crate::{log, poll, socket};

/// A client is Stockade itself, and sends its descriptors as soon as it has connected.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Relay {
    mux: Mux,
    listener: UnixListener,
    most: usize,
}

impl Relay {
    /// `input` is what it reads of the link, and `output` what it writes.
    pub fn new(input: OwnedFd, output: OwnedFd, listener: UnixListener) -> Result<Self> {
        Ok(Self {
            mux: Mux::between(Side::Host, input, output)?,
            listener,
            most: descriptors::room_for(streams::DESCRIPTORS),
        })
    }

    fn accept(&mut self) -> Result<()> {
        let (control, _) = self.listener.accept()?;
        // With no descriptor left to accept it with, the next client would wait unanswered.
        if self.mux.count() >= self.most {
            return Ok(());
        }
        control.set_read_timeout(Some(CLIENT_PATIENCE))?;
        let next = || socket::receive(control.as_fd(), &mut [0]).map(|(_, mut fds)| fds.pop());
        let stdio = match next()? {
            None => None,
            Some(stdin) => Some([
                stdin,
                next()?.context("no stdout")?,
                next()?.context("no stderr")?,
            ]),
        };
        let control = control.into();
        self.mux.open(Ends { control, stdio })
    }
}

/// Fails once the link has closed, or the guest has broken the protocol.
impl Background for Relay {
    fn wait(&mut self, watched: Vec<PollFd>, time: Option<Duration>) -> Result<Vec<bool>> {
        let own = poll::input(self.listener.as_fd());
        let mut ready =
            self.mux
                .turn(Vec::from_iter(watched.into_iter().chain([own])), time, None)?;
        if ready.pop() == Some(true) {
            // A client that gave up is no reason to end, and sees the failure itself.
            let _ = self.accept();
        }
        Ok(ready)
    }
}

/// A relay in a process of its own. Its descriptors are those of [`Relay::new`], and then the processes without
/// which it ends, whose names it is given.
#[derive(Serialize, Deserialize)]
pub struct RelayJob(pub Vec<String>);

impl Job for RelayJob {
    const NAME: &str = "relay";

    fn helper(&self) -> Helper {
        helpers::RELAY
    }

    fn run(self, mut descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let needed = descriptors.split_off(3);
        let [input, output, listener] = descriptors.try_into().ok()?;
        let relay = Relay::new(input, output, listener.into());
        let mut relay = maker.conclude(self.helper().enter_jail().and(relay))?;
        drop(maker);
        let watched = || Vec::from_iter(needed.iter().map(|it| poll::input(it.as_fd())));
        loop {
            let ready = relay.wait(watched(), None).map_err(log::error).ok()?;
            if let Some((name, _)) = self.0.iter().zip(ready).find(|it| it.1) {
                log::error(format_args!("{name} has ended"));
                return None;
            }
        }
    }
}

/// The pipes of a link: the init's input and output, and then what the relay reads and writes.
pub fn pipes() -> Result<([OwnedFd; 2], [OwnedFd; 2])> {
    let (input, to_init) = std::io::pipe()?;
    let (from_init, output) = std::io::pipe()?;
    [input.as_fd(), output.as_fd()].into_iter().for_each(widen);
    Ok((
        [input.into(), output.into()],
        [from_init.into(), to_init.into()],
    ))
}

/// A larger pipe saves a guest many wake-ups. An ordinary user has a quota of pipe space, which a pool would use up.
pub fn widen(pipe: BorrowedFd) {
    if rustix::process::geteuid().is_root() {
        let _ = rustix::pipe::fcntl_setpipe_size(pipe, 512 << 10);
    }
}

/// Opens a session, and returns its control socket.
pub fn connect(path: &Path, stdio: Option<[OwnedFd; 3]>) -> Result<Channel> {
    let control = Channel::connect(path)?;
    for fd in stdio.iter().flatten() {
        socket::send(control.as_fd(), &[0], &[fd.as_fd()])?;
    }
    if stdio.is_none() {
        socket::send(control.as_fd(), &[0], &[])?;
    }
    Ok(control)
}
