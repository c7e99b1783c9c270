//! Carries all the connections to one port of a guest, or to all of its ports, on a link of their own that runs inside one session.
//!
//! Each end is one process, so a connection costs the guest none, and no flood of them holds up a command.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::Socket;

pub use super::connection::refuse;
use super::connection::{self, Connection};
use super::dial::{self, Dial, Turn};
use super::mux::{Carrier, Side};
use crate::error::{Context, Result};
use crate::poll;
use crate::process::{Channel, Helper, Job, descriptors, helpers};

/// A client past these is reset.
const MOST_CONNECTIONS: usize = 1200;
/// How long it waits for another connection. While it runs, the guest is not at rest.
const LINGER: Duration = Duration::from_secs(1);
/// The most that are accepted before any is served. Their ports must fit in the session's socket.
const BATCH: usize = 64;

/// The host's end, a jailed process. Its descriptors are what it reads and writes of the link, the listener, and the
/// session, which it holds open.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum TunnelJob {
    /// It ends once it has had no client for a moment.
    OnePort,
    /// It stays. Its clients were redirected to it, and it tells the session which port each had dialled.
    AllPorts,
}

impl Job for TunnelJob {
    const NAME: &str = "tunnel";

    fn helper(&self) -> Helper {
        Helper {
            more_calls: &[libc::SYS_getsockopt],
            ..helpers::RELAY
        }
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let [input, output, listener, session] = descriptors.try_into().ok()?;
        let most = descriptors::room_for(connection::DESCRIPTORS).min(MOST_CONNECTIONS);
        maker.conclude(self.helper().enter_jail())?;
        drop(maker);
        let session = Channel::from(UnixStream::from(session));
        let tunnel = Carrier::between(Side::Host, input, output).ok()?;
        let ports = (self == Self::AllPorts).then_some(&session);
        carry(tunnel, &listener.into(), most, ports)
            .ok()
            .map(|()| 0)
    }
}

fn carry(
    mut tunnel: Carrier<Connection>,
    listener: &TcpListener,
    most: usize,
    ports: Option<&Channel>,
) -> Result<()> {
    // A client may be waiting already. If the guest can't serve it, its connection ends with this process.
    let mut has_clients = true;
    let (mut used, linger) = (Instant::now(), ports.is_none().then_some(LINGER));
    while has_clients || tunnel.has_sessions() || linger.is_none_or(|it| used.elapsed() < it) {
        if has_clients {
            accept(listener, &mut tunnel, most, ports)?;
        }
        let was_used = tunnel.has_sessions();
        // The guest reads a port only when the link brings its connection, so to wait in a send would stop both.
        let awaited = match ports.map(|session| poll::room(session.as_fd())) {
            Some(room) if !poll::ready([room.clone()], Some(Duration::ZERO))?[0] => room,
            _ => poll::input(listener.as_fd()),
        };
        has_clients = tunnel.turn(vec![awaited], linger, None)?[0];
        if was_used {
            used = Instant::now();
        }
    }
    Ok(())
}

fn accept(
    listener: &TcpListener,
    tunnel: &mut Carrier<Connection>,
    most: usize,
    ports: Option<&Channel>,
) -> Result<()> {
    for _ in 0..BATCH {
        let client = match listener.accept() {
            Ok((client, _)) => Socket::from(client),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            // That client has gone.
            Err(_) => continue,
        };
        let dialled = || Some(client.original_dst_v4().ok()?.as_socket()?.port());
        match ports.map(|session| (session, dialled())) {
            _ if tunnel.count() >= most => refuse(client),
            Some((_, None)) => refuse(client),
            Some((session, Some(port))) => {
                session.send(&port)?;
                tunnel.open(Connection::Accepted(client))?
            }
            None => tunnel.open(Connection::Accepted(client))?,
        }
    }
    Ok(())
}

/// Where the guest's end leads.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Port(u16),
    /// The port that this session names for each connection, on the loopback or else at this address.
    Named(&'a Channel, IpAddr),
}

/// The guest's end. It returns once the link has closed, which is how the host's end says that it is done.
pub fn serve([input, output]: [OwnedFd; 2], goal: Goal) -> Result<()> {
    descriptors::raise_limit();
    let mut tunnel = Carrier::<Connection>::between(Side::Guest, input, output)?;
    let turn = Turn::default();
    let mut accept = || {
        Ok(Connection::Dialing(match goal {
            Goal::Port(port) => Dial::new(port, None, &turn),
            Goal::Named(session, own) => Dial::new(
                session.receive()?.context("the host has left")?,
                Some(own),
                &turn,
            ),
        }))
    };
    let time = || turn.get().then_some(dial::FIRST_WAIT);
    while tunnel.turn(Vec::new(), time(), Some(&mut accept)).is_ok() {}
    Ok(())
}
