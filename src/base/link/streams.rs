//! A session: a control socket, and three more descriptors if it runs a process.
//!
//! It lasts as long as both control sockets do. When the guest ends one, the host's socket closes only after all
//! output has been delivered, so an exit status never overtakes the last line of a log.

use std::os::fd::OwnedFd;

use rustix::event::PollFd;

use super::frame::{Frame, Lane, SessionId};
use super::lane::{Sink, Source, WINDOW};
use super::mux::{Carried, Carrier, Side};
use crate::error::{Context, Result, bail};
use crate::flood::Flood;
use crate::pump::Outlet;

/// The control socket, and one for each lane.
pub const DESCRIPTORS: u64 = 6;

/// The message `null`, with which the host's end says that it has delivered all of a session's output. A relay that
/// is killed closes the socket too, but without this.
pub(super) const COMPLETE: &[u8] = b"\x04\0\0\0null";

pub type Mux = Carrier<Session>;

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

pub struct Session {
    /// The first one is the control socket.
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    phase: Phase,
    /// Keeps the socket open until the session is over, whatever happens to its lanes.
    control: OwnedFd,
    side: Side,
    flood: Flood,
}

impl Session {
    fn source(&mut self, lane: Lane) -> Result<&mut Source> {
        let found = self.sources.iter_mut().find(|source| source.lane == lane);
        found.with_context(|| format!("a frame runs the wrong way on {lane:?}"))
    }

    fn sink(&mut self, lane: Lane) -> Result<&mut Sink> {
        let found = self.sinks.iter_mut().find(|sink| sink.lane == lane);
        found.with_context(|| format!("a frame runs the wrong way on {lane:?}"))
    }
}

impl Carried for Session {
    type Ends = Ends;

    fn new(side: Side, Ends { control, stdio }: Ends) -> Result<Self> {
        let [stdin, stdout, stderr] = stdio.map_or([None, None, None], |fds| fds.map(Some));
        let copy = || control.try_clone().map(Some);
        let fds = [copy()?, stdin, copy()?, stdout, stderr];
        let (mut sources, mut sinks) = (Vec::new(), Vec::new());
        for (lane, fd) in Lane::ALL.into_iter().zip(fds) {
            if side.sends(lane) {
                fd.iter()
                    .try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true))?;
                sources.push(Source::new(lane, fd, WINDOW));
            } else {
                sinks.push(Sink::new(lane, fd.map(Outlet::own).transpose()?, WINDOW));
            }
        }
        Ok(Self {
            sources,
            sinks,
            phase: Phase::Running,
            control,
            side,
            flood: Flood::default(),
        })
    }

    fn awaited(&self, may_send: bool) -> impl Iterator<Item = (PollFd<'_>, Lane)> {
        let sources = self.sources.iter().filter(move |_| may_send);
        let sinks = self.sinks.iter().filter_map(Sink::awaited);
        sources.filter_map(Source::awaited).chain(sinks)
    }

    fn pump(&mut self, id: SessionId, lane: Lane, scratch: &mut [u8], out: &mut Vec<u8>) {
        if let Some(source) = self.sources.iter_mut().find(|it| it.lane == lane) {
            let pipe = source.waiting().filter(|_| lane == Lane::Stdout);
            let is_flood = pipe.is_some_and(|it| self.flood.gather(it));
            // A turn costs a flood more than a read does.
            while source.pump(id, scratch, out) == scratch.len() && is_flood && out.len() < WINDOW {
            }
        } else if let Some(sink) = self.sinks.iter_mut().find(|it| it.lane == lane) {
            sink.pump(id, out);
        }
    }

    fn receive(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Open => bail!("a session was opened twice"),
            Frame::Data(lane, payload) => {
                self.flood.end();
                self.sink(lane)?.accept(payload)?
            }
            Frame::Credit(lane, bytes) => self.source(lane)?.grant(bytes as usize)?,
            Frame::End(lane) => self.sink(lane)?.end(),
            Frame::Reset(Lane::Requests | Lane::Replies) => {}
            Frame::Reset(lane) => self.source(lane)?.stop(),
            Frame::Close => self.phase = Phase::Flushing,
        }
        Ok(())
    }

    /// Only output is worth waiting for at the end: input has lost either its reader or its writer.
    fn advance(&mut self, id: SessionId, out: &mut Vec<u8>) -> bool {
        if self.phase == Phase::Running && self.sources[0].is_done() {
            self.phase = Phase::Draining;
            self.sources.retain(|source| source.lane.is_output());
            self.sources.iter_mut().for_each(Source::stop_when_drained);
        }
        match self.phase {
            Phase::Flushing => {
                self.sources.iter_mut().for_each(Source::stop);
                let has_output = |sink: &Sink| sink.lane.is_output() && sink.waiting().is_some();
                let goes_on = self.sinks.iter().any(has_output);
                if !goes_on && self.side == Side::Host {
                    // Without it, the client takes its output for incomplete.
                    let _ = rustix::io::write(&self.control, COMPLETE);
                }
                goes_on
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
