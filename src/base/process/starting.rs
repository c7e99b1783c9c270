//! What a new process says to its maker, and the maker's loop that hears it.
//!
//! Both ends are the same binary, so these messages are no format. `R` is what one kind of process
//! may need of its maker.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::child::{Child, KILLED};
use crate::error::{Cause, Context, Error, Result, unless};
use crate::log;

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

/// The new process's side.
impl Channel {
    /// Returns the descriptor that the maker answers with.
    pub fn ask(&self, request: impl Serialize, fd: Option<BorrowedFd>) -> Result<Option<OwnedFd>> {
        self.report(Message::Ask(request), fd)?;
        self.await_answer()
    }

    pub fn tell(&self, news: impl Serialize, fd: Option<BorrowedFd>) -> Result<()> {
        self.report(Message::Tell(news), fd)
    }

    pub fn name_successor(&self, sibling: Pid, request: impl Serialize) -> Result<()> {
        self.report(Message::Succeeded(sibling.as_raw(), request), None)
    }

    pub fn hand_over_terminal(&self, master: BorrowedFd) -> Result<()> {
        self.report(Message::<()>::Terminal, Some(master))
    }

    pub fn warn(&self, text: String) -> Result<()> {
        self.report(Message::<()>::Warning(text), None)
    }

    /// The last message: that the process is ready, or why it is not. `None` means that it must exit.
    pub fn conclude<T>(&self, outcome: Result<T>) -> Option<T> {
        log::stop_diverting();
        let ready = |it| self.report(Message::<()>::Ready, None).map(|()| it);
        // If the maker is gone, there is nobody to tell.
        let fail = |error| drop(self.report(Message::<()>::Failed(error), None));
        outcome.and_then(ready).map_err(fail).ok()
    }

    /// The whole last word of a process whose maker waits for [`Starting::result`]. Returns its exit status.
    pub fn give_result(&self, result: Result<impl Serialize>) -> Option<u8> {
        self.conclude(result.and_then(|it| self.tell(it, None)))
            .map(|()| 0)
    }

    fn report(&self, message: Message<impl Serialize>, fd: Option<BorrowedFd>) -> Result<()> {
        self.send_with(&message, fd.as_slice())
            .context("report to the runtime")
    }

    pub fn await_answer(&self) -> Result<Option<OwnedFd>> {
        let answer = self.receive_with().context("wait for the runtime")?;
        let ((), mut fds) = answer.context("the runtime is gone")?;
        Ok(fds.pop())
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
        let sent = self.channel.send_with(&(), fd.as_slice());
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

    /// For a child that needs nothing of its maker.
    pub fn ready(self) -> Result<Child> {
        Ok(self.finish(|(), _, _| Ok(None))?.0)
    }

    /// For a child that tells one result and exits.
    pub fn result<T: DeserializeOwned>(self) -> Result<T> {
        let (name, mut result) = (self.name, None);
        let (child, _) = self.finish(|it, _, _| {
            result = Some(it);
            Ok(None)
        })?;
        child.wait()?;
        result.with_context(|| format!("{name} gave no result"))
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
        let heard = self.channel.receive_with();
        let heard = heard.with_context(|| format!("hear from {}", self.name))?;
        Ok(heard.map(|(message, mut fds)| (message, fds.pop())))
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
