//! A TCP connection from a client on the host to a server on the guest's loopback.
//!
//! The guest answers `Open` with `Open` once it has reached the server, or else with `Close`. Then bytes run on
//! `Stdin` and `Stdout`, and each lane's end is passed on as a half-close.

use std::net::Shutdown;
use std::os::fd::AsFd;

use rustix::event::PollFd;
use socket2::Socket;

use super::dial::Dial;
use super::frame::{Frame, Lane, SessionId};
use super::lane::{self, Sink, Source};
use super::mux::{Carried, Side};
use crate::error::{Result, bail};
use crate::poll;
use crate::pump::Outlet;

/// Less than a session's, since there can be so many more, and the guest's are the sandbox's memory.
const WINDOW: usize = 64 << 10;
/// The socket, and a copy for each lane.
pub const DESCRIPTORS: u64 = 3;

pub enum Connection {
    /// On the host, until the guest has answered.
    Accepted(Socket),
    /// In the guest.
    Dialing(Dial),
    Joined {
        source: Source,
        sink: Sink,
        /// Until it is half closed.
        socket: Option<Socket>,
    },
    /// This side can't go on, and has yet to say so.
    Failed,
    Closed,
}

impl Connection {
    fn join(socket: &Socket, sent: Lane, received: Lane) -> Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let copy = || socket.as_fd().try_clone_to_owned();
        Ok(Self::Joined {
            source: Source::new(sent, Some(copy()?), WINDOW),
            sink: Sink::new(received, Some(Outlet::own(copy()?)?), WINDOW),
            socket: Some(copy()?.into()),
        })
    }
}

impl Carried for Connection {
    type Ends = Self;

    fn new(_: Side, connection: Self) -> Result<Self> {
        Ok(connection)
    }

    fn awaited(&self, may_send: bool) -> impl Iterator<Item = (PollFd<'_>, Lane)> {
        let awaited = match self {
            Self::Dialing(dial) => [dial.awaited().map(|it| (poll::room(it), Lane::Stdin)), None],
            Self::Joined { source, sink, .. } => {
                [source.awaited().filter(|_| may_send), sink.awaited()]
            }
            _ => [None, None],
        };
        awaited.into_iter().flatten()
    }

    fn pump(&mut self, id: SessionId, lane: Lane, scratch: &mut [u8], out: &mut Vec<u8>) {
        match self {
            Self::Joined { source, .. } if source.lane == lane => source.pump(id, scratch, out),
            Self::Joined { sink, .. } => sink.pump(id, out),
            _ => {}
        }
    }

    fn receive(&mut self, frame: Frame) -> Result<()> {
        match (&mut *self, frame) {
            (Self::Failed | Self::Closed, _) => {}
            (_, Frame::Close) => *self = Self::Closed,
            (Self::Accepted(socket), Frame::Open) => {
                *self = Self::join(socket, Lane::Stdin, Lane::Stdout).unwrap_or(Self::Failed)
            }
            (Self::Joined { sink, .. }, Frame::Data(lane, bytes)) if lane == sink.lane => {
                sink.accept(bytes)?
            }
            (Self::Joined { sink, .. }, Frame::End(lane)) if lane == sink.lane => sink.end(),
            (Self::Joined { source, .. }, Frame::Credit(lane, bytes)) if lane == source.lane => {
                source.grant(bytes as usize)?
            }
            (Self::Joined { source, .. }, Frame::Reset(lane)) if lane == source.lane => {
                source.stop()
            }
            _ => bail!("a frame does not fit its connection"),
        }
        Ok(())
    }

    fn advance(&mut self, id: SessionId, out: &mut Vec<u8>) -> bool {
        if let Self::Dialing(dial) = self
            && let Some(dialed) = dial.advance().transpose()
        {
            let joined = dialed.and_then(|it| Self::join(&it, Lane::Stdout, Lane::Stdin));
            *self = joined
                .inspect(|_| Frame::Open.encode(id, out))
                .unwrap_or(Self::Failed);
        }
        match self {
            Self::Accepted(_) | Self::Dialing(_) => true,
            Self::Joined {
                source,
                sink,
                socket,
            } => {
                // A peer that doesn't read gets no credit, or it could grow our queue by sending.
                if out.len() < lane::WINDOW {
                    sink.repay(id, out);
                }
                if let Some(socket) = socket.take_if(|_| sink.is_done()) {
                    // It fails only if the peer has gone already.
                    let _ = socket.shutdown(Shutdown::Write);
                }
                !(source.is_done() && sink.is_done())
            }
            Self::Failed => {
                Frame::Close.encode(id, out);
                false
            }
            Self::Closed => false,
        }
    }
}
