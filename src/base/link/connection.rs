//! A TCP connection from a client on the host to a server on the guest's loopback.
//!
//! The guest answers `Open` with `Open` once it has reached the server, or else with `Close`. Then bytes run on
//! `Stdin` and `Stdout`, and each lane's end is passed on as a half-close. A side keeps the connection until the other
//! has written all that it sent, since the tunnel ends with the host's last connection.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::PollFd;
use socket2::Socket;

use super::dial::Dial;
use super::frame::{Frame, Lane, SessionId};
use super::lane::{self, Sink, Source};
use super::mux::{Carried, Side};
use crate::error::{Result, bail};
use crate::poll;
use crate::pump::{self, Outlet};

/// Smaller than a session's window: there can be many more connections, and the guest's buffers use the sandbox's memory.
const WINDOW: usize = 64 << 10;
/// How much a peer may write after the far end has gone. If it were not read, a peer that writes before it reads would
/// wait for ever, and if it were reset at once, it would lose what the far end said last.
const MOST_DISCARDED: usize = 1 << 20;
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
        /// Once the far end takes no more: how much may still be read and dropped.
        discardable: Option<usize>,
    },
    /// This side can't go on, and has yet to say so.
    Failed,
    Closed,
}

/// Closes the connection with a reset, which no client takes for an empty answer.
pub fn refuse(client: Socket) {
    let _ = client.set_linger(Some(Duration::ZERO));
}

impl Connection {
    fn join(socket: &Socket, sent: Lane, received: Lane) -> Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let copy = || socket.as_fd().try_clone_to_owned();
        Ok(Self::Joined {
            source: Source::new(sent, Some(copy()?), WINDOW),
            sink: Sink::new(received, Some(Outlet::own(copy()?)?), WINDOW),
            socket: Some(copy()?.into()),
            discardable: None,
        })
    }

    fn discard(&mut self, scratch: &mut [u8]) {
        let Self::Joined {
            socket,
            discardable: Some(left),
            ..
        } = self
        else {
            return;
        };
        let socket_fd = socket.as_ref().map(AsFd::as_fd);
        match socket_fd.and_then(|it| pump::read(it, scratch)) {
            None => *left = 0,
            Some(count) if count < *left => *left -= count,
            Some(_) => {
                socket.take().into_iter().for_each(refuse);
                *self = Self::Failed;
            }
        }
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
            Self::Joined {
                source,
                sink,
                socket: Some(socket),
                discardable: Some(1..),
            } => [
                Some((poll::input(socket.as_fd()), source.lane)),
                sink.awaited(),
            ],
            Self::Joined { source, sink, .. } => {
                [source.awaited().filter(|_| may_send), sink.awaited()]
            }
            _ => [None, None],
        };
        awaited.into_iter().flatten()
    }

    fn pump(&mut self, id: SessionId, lane: Lane, scratch: &mut [u8], out: &mut Vec<u8>) {
        match self {
            Self::Joined { sink, .. } if sink.lane == lane => sink.pump(id, out),
            Self::Joined {
                source,
                discardable: None,
                ..
            } => _ = source.pump(id, scratch, out),
            _ => self.discard(scratch),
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
            (
                Self::Joined {
                    source,
                    discardable,
                    ..
                },
                Frame::Reset(lane),
            ) if lane == source.lane => {
                source.stop();
                discardable.get_or_insert(MOST_DISCARDED);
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
                discardable,
            } => {
                // A peer that doesn't read gets no credit, or it could grow our queue by sending.
                if out.len() < lane::WINDOW {
                    sink.repay(id, out);
                }
                if let Some(socket) = socket.take_if(|_| sink.is_done()) {
                    sink.repay_all(id, out);
                    // It fails only if the peer has gone already.
                    let _ = socket.shutdown(Shutdown::Write);
                }
                let is_delivered = source.is_done() && source.is_repaid();
                !(sink.is_done() && (is_delivered || discardable.is_some()))
            }
            Self::Failed => {
                Frame::Close.encode(id, out);
                false
            }
            Self::Closed => false,
        }
    }
}
