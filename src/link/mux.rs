//! Carries many sessions over one link. The host and the guest run this same code.
//!
//! A session is a control socket, and three more descriptors if it runs a process. It lasts as long
//! as both control sockets do. When the guest ends one, the host's socket closes only after all
//! output has been delivered, so an exit status never overtakes the last line of a log.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use super::frame::{Frame, Lane, MAX_PAYLOAD, SessionId};
use super::lane::{Sink, Source, WINDOW};
use crate::error::{Context, Result, bail, ensure};
use crate::poll;
use crate::pump::{self, Outlet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

/// The local ends of a session. They are made non-blocking, so nobody else may be using them.
pub struct Ends {
    pub control: OwnedFd,
    pub stdio: Option<[OwnedFd; 3]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// Our control socket closed, and output is still being sent.
    Draining,
    /// The peer closed the session, and output is still being written.
    Flushing,
}

struct Session {
    /// The first one is the control socket.
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    phase: Phase,
    /// Keeps the socket open until the session is over, whatever happens to its lanes.
    _control: OwnedFd,
}

impl Session {
    fn new(side: Side, Ends { control, stdio }: Ends) -> Result<Self> {
        let [stdin, stdout, stderr] = stdio.map_or([None, None, None], |fds| fds.map(Some));
        let fds = [
            Some(control.try_clone()?),
            stdin,
            Some(control.try_clone()?),
            stdout,
            stderr,
        ];
        let (mut sources, mut sinks) = (Vec::new(), Vec::new());
        for (lane, fd) in Lane::ALL.into_iter().zip(fds) {
            if lane.is_output() == (side == Side::Guest) {
                fd.iter()
                    .try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true))?;
                sources.push(Source::new(lane, fd));
            } else {
                sinks.push(Sink::new(lane, fd.map(Outlet::own).transpose()?));
            }
        }
        Ok(Self {
            sources,
            sinks,
            phase: Phase::Running,
            _control: control,
        })
    }

    fn source(&mut self, lane: Lane) -> Result<&mut Source> {
        let found = self.sources.iter_mut().find(|source| source.lane == lane);
        found.with_context(|| format!("a frame runs the wrong way on {lane:?}"))
    }

    fn sink(&mut self, lane: Lane) -> Result<&mut Sink> {
        let found = self.sinks.iter_mut().find(|sink| sink.lane == lane);
        found.with_context(|| format!("a frame runs the wrong way on {lane:?}"))
    }

    fn receive(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Open => bail!("a session was opened twice"),
            Frame::Data(lane, payload) => self.sink(lane)?.accept(payload)?,
            Frame::Credit(lane, bytes) => self.source(lane)?.grant(bytes as usize)?,
            Frame::End(lane) => self.sink(lane)?.end(),
            Frame::Reset(Lane::Requests | Lane::Replies) => {}
            Frame::Reset(lane) => self.source(lane)?.stop(),
            Frame::Close => self.phase = Phase::Flushing,
        }
        Ok(())
    }

    /// Sends what is due, and returns whether the session goes on. Only output is worth waiting
    /// for at the end: input has lost either its reader or its writer.
    fn advance(&mut self, id: SessionId, out: &mut Vec<u8>) -> bool {
        if self.phase == Phase::Running && self.sources[0].is_done() {
            self.phase = Phase::Draining;
            self.sources.retain(|source| source.lane.is_output());
            self.sources.iter_mut().for_each(Source::stop_when_drained);
        }
        match self.phase {
            Phase::Flushing => {
                self.sources.iter_mut().for_each(Source::stop);
                self.sinks
                    .iter()
                    .any(|sink| sink.lane.is_output() && sink.waiting().is_some())
            }
            Phase::Draining if self.sources.iter().all(Source::is_done) => {
                Frame::Close.encode(id, out);
                false
            }
            _ => {
                // A peer that doesn't read gets no credit, or it could grow our queue by sending.
                if out.len() < WINDOW {
                    self.sinks.iter_mut().for_each(|sink| sink.repay(id, out));
                }
                true
            }
        }
    }
}

/// What a descriptor in the poll set stands for.
#[derive(Clone, Copy)]
enum Watched {
    Link,
    Extra(usize),
    Source(SessionId, Lane),
    Sink(SessionId, Lane),
}

pub struct Mux {
    side: Side,
    input: OwnedFd,
    link: Outlet,
    /// The longest that a turn waits.
    pub tick: Option<Duration>,
    incoming: Vec<u8>,
    scratch: Vec<u8>,
    sessions: BTreeMap<SessionId, Session>,
    last_opened: SessionId,
}

/// Makes the guest's ends of a session that the host has opened.
pub type Acceptor<'a> = &'a mut dyn FnMut() -> Result<Ends>;

impl Mux {
    pub fn new(side: Side, link: OwnedFd) -> Result<Self> {
        Self::between(side, link.try_clone()?, link)
    }

    /// For a link that has a pipe each way.
    pub fn between(side: Side, input: OwnedFd, link: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&input, true).context("make the link non-blocking")?;
        Ok(Self {
            side,
            input,
            tick: None,
            link: Outlet::own(link).context("make the link non-blocking")?,
            incoming: Vec::new(),
            scratch: vec![0; MAX_PAYLOAD],
            sessions: BTreeMap::new(),
            last_opened: 0,
        })
    }

    pub fn has_sessions(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// Begins a session, on the host.
    pub fn open(&mut self, ends: Ends) -> Result<()> {
        let id = self
            .last_opened
            .checked_add(1)
            .context("no session numbers are left")?;
        self.sessions.insert(id, Session::new(self.side, ends)?);
        self.last_opened = id;
        Frame::Open.encode(id, &mut self.link.queue);
        Ok(())
    }

    /// Waits until something can move, and moves it. Returns which of `extra` are readable.
    ///
    /// Fails if the link closes or the peer breaks the protocol. The host passes no acceptor.
    pub fn turn(
        &mut self,
        extra: &[BorrowedFd],
        mut accept: Option<Acceptor>,
    ) -> Result<Vec<usize>> {
        let mut readable = Vec::new();
        for watched in self.wait(extra)? {
            match watched {
                Watched::Link => self.read_link(&mut accept)?,
                Watched::Extra(index) => readable.push(index),
                Watched::Source(id, lane) => {
                    if let Some(session) = self.sessions.get_mut(&id) {
                        session
                            .source(lane)?
                            .pump(id, &mut self.scratch, &mut self.link.queue);
                    }
                }
                Watched::Sink(id, lane) => {
                    if let Some(session) = self.sessions.get_mut(&id) {
                        session.sink(lane)?.pump(id, &mut self.link.queue);
                    }
                }
            }
        }
        // Twice, because credit is held back until the queue is short.
        self.write_link()?;
        self.sessions
            .retain(|&id, session| session.advance(id, &mut self.link.queue));
        self.write_link()?;
        Ok(readable)
    }

    fn wait(&self, extra: &[BorrowedFd]) -> Result<Vec<Watched>> {
        let mut watched = vec![(poll::input(self.input.as_fd()), Watched::Link)];
        watched.extend(
            (!self.link.queue.is_empty()).then(|| (poll::room(self.link.as_fd()), Watched::Link)),
        );
        watched.extend(
            (0..)
                .zip(extra)
                .map(|(index, &fd)| (poll::input(fd), Watched::Extra(index))),
        );
        let link_has_room = self.link.queue.len() < WINDOW;
        for (&id, session) in &self.sessions {
            for source in session.sources.iter().filter(|_| link_has_room) {
                watched.extend(
                    source
                        .waiting()
                        .map(|fd| (poll::input(fd), Watched::Source(id, source.lane))),
                );
            }
            for sink in &session.sinks {
                watched.extend(
                    sink.waiting()
                        .map(|fd| (poll::room(fd), Watched::Sink(id, sink.lane))),
                );
            }
        }
        let (fds, meanings): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        let ready = poll::ready(fds, self.tick)?.into_iter().zip(meanings);
        Ok(ready
            .filter_map(|(is_ready, meaning)| is_ready.then_some(meaning))
            .collect())
    }

    fn read_link(&mut self, accept: &mut Option<Acceptor>) -> Result<()> {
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
        accept: &mut Option<Acceptor>,
    ) -> Result<()> {
        match (self.sessions.get_mut(&id), frame, accept) {
            (Some(session), _, _) => session.receive(frame)?,
            (None, Frame::Open, None) => bail!("the guest tried to open a session"),
            (None, Frame::Open, Some(accept)) => {
                self.last_opened = id;
                match accept().and_then(|ends| Session::new(self.side, ends)) {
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
            if self
                .link
                .flush()
                .context("write the link")?
                .context("the link closed")?
                == 0
            {
                break;
            }
        }
        Ok(())
    }
}
