//! What a new process says to its maker, and the maker's loop that hears it.
//!
//! Both ends are the same binary, so these messages are no format. `R` is what one kind of process
//! may need of its maker.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use nix::unistd::Pid;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::child::{Child, KILLED};
use crate::error::{Cause, Context, Error, Failure, Result, ensure, unless};
use crate::{log, socket};

const MESSAGE_LIMIT: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
enum Message<R> {
    /// Waits for an answer.
    Ask(R),
    Tell(R),
    /// The sender is exiting, and this sibling goes on in its place once it is answered.
    Succeeded(i32, R),
    /// Comes with the master of the process's terminal.
    Terminal,
    Warning(String),
    Ready,
    Failed(Error),
}

/// The child's end.
pub struct Channel(OwnedFd);

impl Channel {
    pub(super) fn pair() -> Result<(Self, Self)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let pair = rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None);
        let (ours, theirs) = pair.context("make a socket pair")?;
        Ok((Self(ours), Self(theirs)))
    }

    /// Returns the descriptor that the maker answers with.
    pub fn ask(&self, request: impl Serialize, fd: Option<BorrowedFd>) -> Result<Option<OwnedFd>> {
        self.send(Message::Ask(request), fd)?;
        self.await_answer()
    }

    pub fn tell(&self, news: impl Serialize, fd: Option<BorrowedFd>) -> Result<()> {
        self.send(Message::Tell(news), fd)
    }

    pub fn name_successor(&self, sibling: Pid, request: impl Serialize) -> Result<()> {
        self.send(Message::Succeeded(sibling.as_raw(), request), None)
    }

    pub fn hand_over_terminal(&self, master: BorrowedFd) -> Result<()> {
        self.send(Message::<()>::Terminal, Some(master))
    }

    pub fn warn(&self, text: String) -> Result<()> {
        self.send(Message::<()>::Warning(text), None)
    }

    /// The last message: that the process is ready, or why it is not. `None` means that it must exit.
    pub fn conclude<T>(&self, outcome: Result<T>) -> Option<T> {
        let error = match outcome.and_then(|it| self.send(Message::<()>::Ready, None).map(|()| it))
        {
            Ok(it) => return Some(it),
            // JSON spends up to six bytes on one.
            Err(error) if error.to_string().len() > MESSAGE_LIMIT / 7 => {
                Failure::from(&error).abridged().believe()
            }
            Err(error) => error,
        };
        // If the maker is gone, there is nobody to tell.
        let _ = self.send(Message::<()>::Failed(error), None);
        None
    }

    /// Without a descriptor it uses only `write`, which any filter allows.
    fn send(&self, message: Message<impl Serialize>, fd: Option<BorrowedFd>) -> Result<()> {
        let bytes = serde_json::to_vec(&message)?;
        let sent = match fd {
            None => rustix::io::write(&self.0, &bytes),
            Some(fd) => socket::send(self.as_fd(), &bytes, &[fd]),
        };
        sent.map(drop).context("report to the runtime")
    }

    pub fn await_answer(&self) -> Result<Option<OwnedFd>> {
        let (length, fd) =
            socket::receive(self.as_fd(), &mut [0]).context("wait for the runtime")?;
        ensure!(length > 0, "the runtime is gone");
        Ok(fd)
    }

    /// Moves the descriptor to a number from `floor` up.
    pub fn renumber(&mut self, floor: RawFd) -> Result<()> {
        self.0 = rustix::io::fcntl_dupfd_cloexec(&self.0, floor)?;
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The maker's end, with the child that is not ready yet.
pub struct Starting {
    pub(super) name: &'static str,
    pub child: Child,
    pub(super) channel: Channel,
}

impl Starting {
    /// Lets the child go on. If it has died, its last message or its silence says why.
    pub fn answer(&self, fd: Option<OwnedFd>) -> Result<()> {
        let fd = fd.as_ref().map(AsFd::as_fd);
        let sent = socket::send(self.channel.as_fd(), &[0], fd.as_slice());
        let sent = unless(&[libc::EPIPE, libc::ECONNRESET], sent).map(drop);
        sent.with_context(|| format!("answer {}", self.name))
    }

    /// Hears the child until it is ready, and returns it with its terminal's master. `serve` gets each
    /// request with its descriptor and the child's pid, and returns the descriptor to answer with.
    pub fn finish<R: DeserializeOwned>(
        mut self,
        mut serve: impl FnMut(R, Option<OwnedFd>, Pid) -> Result<Option<OwnedFd>>,
    ) -> Result<(Child, Option<OwnedFd>)> {
        let mut terminal = None;
        loop {
            let Some((message, fd)) = self.hear()? else {
                return Err(died(self.name, self.child.wait()?));
            };
            match message {
                Message::Ask(request) => self.answer(serve(request, fd, self.child.pid())?)?,
                Message::Tell(news) => drop(serve(news, fd, self.child.pid())?),
                Message::Succeeded(pid, request) => {
                    std::mem::replace(&mut self.child, Child(Pid::from_raw(pid))).wait()?;
                    self.answer(serve(request, fd, self.child.pid())?)?;
                }
                Message::Terminal => terminal = fd,
                Message::Warning(text) => log::warn(text),
                Message::Ready => return Ok((self.child, terminal)),
                Message::Failed(error) => return Err(error),
            }
        }
    }

    /// For a child that executes a program, which closes the channel, and so speaks only to fail.
    pub fn executed(self) -> Result<Child> {
        match self.hear::<()>()? {
            Some((Message::Failed(error), _)) => Err(error),
            _ => Ok(self.child),
        }
    }

    /// `None` once the child's end is closed.
    fn hear<R: DeserializeOwned>(&self) -> Result<Option<(Message<R>, Option<OwnedFd>)>> {
        let mut buffer = [0; MESSAGE_LIMIT];
        let heard = socket::receive(self.channel.as_fd(), &mut buffer);
        Ok(
            match heard.with_context(|| format!("hear from {}", self.name))? {
                (0, _) => None,
                (length, fd) => Some((serde_json::from_slice(&buffer[..length])?, fd)),
            },
        )
    }
}

fn died(name: &str, status: u8) -> Error {
    match status {
        KILLED => Cause::Killed(name.into()).into(),
        _ if i32::from(status) == 128 + libc::SIGSYS => Error::new(format!(
            "{name} was killed by its seccomp filter before it could start"
        )),
        _ => Error::new(format!(
            "{name} ended with status {status} before it could start"
        )),
    }
}
