//! Carries many sessions, or many connections, over one link. The host and the guest run this same code.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFd;

use super::frame::{Frame, Lane, MAX_PAYLOAD, SessionId};
use super::lane::WINDOW;
use crate::error::{Context, Result, bail, ensure};
use crate::poll;
use crate::pump::{self, Outlet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

impl Side {
    pub(super) fn sends(self, lane: Lane) -> bool {
        lane.is_output() == (self == Self::Guest)
    }
}

/// One of the many things that share a link.
pub trait Carried: Sized {
    type Ends;

    fn new(side: Side, ends: Self::Ends) -> Result<Self>;

    /// What it waits for. With `may_send` false, the link has no room for its data.
    fn awaited(&self, may_send: bool) -> impl Iterator<Item = (PollFd<'_>, Lane)>;

    /// Reads or writes a lane that is ready.
    fn pump(&mut self, id: SessionId, lane: Lane, scratch: &mut [u8], out: &mut Vec<u8>);

    fn receive(&mut self, frame: Frame) -> Result<()>;

    /// Sends what is due, and returns whether it goes on.
    fn advance(&mut self, id: SessionId, out: &mut Vec<u8>) -> bool;
}

/// What a descriptor in the poll set stands for.
#[derive(Clone, Copy)]
enum Watched {
    Link,
    Extra(usize),
    Lane(SessionId, Lane),
}

pub struct Carrier<S> {
    side: Side,
    input: OwnedFd,
    link: Outlet,
    incoming: Vec<u8>,
    scratch: Vec<u8>,
    sessions: BTreeMap<SessionId, S>,
    last_opened: SessionId,
    /// Where the next turn begins, so that all get their share of a busy link.
    first: SessionId,
}

/// Makes the guest's ends of a session that the host has opened.
pub type Acceptor<'a, Ends> = &'a mut dyn FnMut() -> Result<Ends>;

impl<S: Carried> Carrier<S> {
    pub fn new(side: Side, link: OwnedFd) -> Result<Self> {
        Self::between(side, link.try_clone()?, link)
    }

    /// For a link that has a pipe each way.
    pub fn between(side: Side, input: OwnedFd, link: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&input, true).context("make the link non-blocking")?;
        Ok(Self {
            side,
            input,
            link: Outlet::own(link).context("make the link non-blocking")?,
            incoming: Vec::new(),
            scratch: vec![0; MAX_PAYLOAD],
            sessions: BTreeMap::new(),
            last_opened: 0,
            first: 0,
        })
    }

    pub fn has_sessions(&self) -> bool {
        !self.sessions.is_empty()
    }

    pub fn count(&self) -> usize {
        self.sessions.len()
    }

    /// Begins a session, on the host.
    pub fn open(&mut self, ends: S::Ends) -> Result<()> {
        let id = self.last_opened.checked_add(1);
        let id = id.context("no session numbers are left")?;
        self.sessions.insert(id, S::new(self.side, ends)?);
        self.last_opened = id;
        Frame::Open.encode(id, &mut self.link.queue);
        Ok(())
    }

    /// Waits until something can move, and moves it. Says which of `extra` are ready.
    ///
    /// Fails if the link closes or the peer breaks the protocol. The host passes no acceptor.
    pub fn turn(
        &mut self,
        extra: Vec<PollFd>,
        time: Option<Duration>,
        mut accept: Option<Acceptor<S::Ends>>,
    ) -> Result<Vec<bool>> {
        let mut ready = vec![false; extra.len()];
        let mut passed_over = None;
        for watched in self.wait(extra, time)? {
            match watched {
                Watched::Link => self.read_link(&mut accept)?,
                Watched::Extra(index) => ready[index] = true,
                // However many are ready, the queue stays short.
                Watched::Lane(id, lane)
                    if self.side.sends(lane) && self.link.queue.len() >= WINDOW =>
                {
                    passed_over.get_or_insert(id);
                }
                Watched::Lane(id, lane) => {
                    if let Some(session) = self.sessions.get_mut(&id) {
                        session.pump(id, lane, &mut self.scratch, &mut self.link.queue);
                    }
                }
            }
        }
        self.first = passed_over.unwrap_or(self.first);
        // Twice, because credit is held back until the queue is short.
        self.write_link()?;
        self.sessions
            .retain(|&id, session| session.advance(id, &mut self.link.queue));
        self.write_link()?;
        Ok(ready)
    }

    fn wait<'a>(&'a self, extra: Vec<PollFd<'a>>, time: Option<Duration>) -> Result<Vec<Watched>> {
        let mut watched = vec![(poll::input(self.input.as_fd()), Watched::Link)];
        watched.extend(
            (!self.link.queue.is_empty()).then(|| (poll::room(self.link.as_fd()), Watched::Link)),
        );
        watched.extend(extra.into_iter().zip((0..).map(Watched::Extra)));
        let link_has_room = self.link.queue.len() < WINDOW;
        let later = self.sessions.range(self.first..);
        for (&id, session) in later.chain(self.sessions.range(..self.first)) {
            let awaited = session.awaited(link_has_room);
            watched.extend(awaited.map(|(fd, lane)| (fd, Watched::Lane(id, lane))));
        }
        let (fds, meanings): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        let all = poll::ready(fds, time)?.into_iter().zip(meanings);
        let ready = all.filter_map(|(is_ready, meaning)| is_ready.then_some(meaning));
        Ok(ready.collect())
    }

    fn read_link(&mut self, accept: &mut Option<Acceptor<S::Ends>>) -> Result<()> {
        // The guest's driver hands over one page at a time.
        let mut closed = false;
        while !closed && self.incoming.len() < WINDOW {
            match pump::read(self.input.as_fd(), &mut self.scratch[..]) {
                None => closed = true,
                Some(0) => break,
                Some(count) => self.incoming.extend_from_slice(&self.scratch[..count]),
            }
        }
        let mut incoming = std::mem::take(&mut self.incoming);
        let mut rest = &incoming[..];
        while let Some((id, frame, after)) = Frame::decode(rest)? {
            self.dispatch(id, frame, accept)?;
            rest = after;
        }
        incoming.drain(..incoming.len() - rest.len());
        self.incoming = incoming;
        ensure!(!closed, "the link closed");
        Ok(())
    }

    fn dispatch(
        &mut self,
        id: SessionId,
        frame: Frame,
        accept: &mut Option<Acceptor<S::Ends>>,
    ) -> Result<()> {
        match (self.sessions.get_mut(&id), frame, accept) {
            (Some(session), _, _) => session.receive(frame)?,
            (None, Frame::Open, None) => bail!("the guest tried to open a session"),
            (None, Frame::Open, Some(accept)) => {
                self.last_opened = id;
                match accept().and_then(|ends| S::new(self.side, ends)) {
                    Ok(session) => drop(self.sessions.insert(id, session)),
                    Err(error) => {
                        crate::log::warn(format_args!("begin a session: {error}"));
                        Frame::Close.encode(id, &mut self.link.queue);
                    }
                }
            }
            // Frames that were under way when we closed the session.
            (None, _, _) => ensure!(
                id <= self.last_opened,
                "a frame names the unknown session {id}"
            ),
        }
        Ok(())
    }

    fn write_link(&mut self) -> Result<()> {
        while !self.link.queue.is_empty() {
            let written = self.link.flush().context("write the link")?;
            if written.context("the link closed")? == 0 {
                break;
            }
        }
        Ok(())
    }
}
