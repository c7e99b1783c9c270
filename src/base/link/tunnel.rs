//! Carries all the connections to one port of a guest, on a link of their own that runs inside one session.
//!
//! Each end is one process, so a connection costs the guest none, and no flood of them holds up a command.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::Socket;

pub use super::connection::refuse;
use super::connection::{self, Connection};
use super::dial::{self, Dial, Turn};
use super::mux::{Carrier, Side};
use crate::error::Result;
use crate::poll;
use crate::process::{Channel, Helper, Job, descriptors, helpers};

/// A client past these is reset.
const MOST_CONNECTIONS: usize = 1200;
/// How long it waits for another connection. While it runs, the guest is not at rest.
const LINGER: Duration = Duration::from_secs(1);
/// The most that are accepted before any is served.
const BATCH: usize = 256;

/// The host's end: a jailed process that ends once it has had no client for a moment. Its descriptors are what it
/// reads and writes of the link, the listener, and the session, which it holds open.
#[derive(Serialize, Deserialize)]
pub struct TunnelJob;

impl Job for TunnelJob {
    const NAME: &str = "tunnel";

    fn helper(&self) -> Helper {
        helpers::RELAY
    }

    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8> {
        let [input, output, listener, _session] = descriptors.try_into().ok()?;
        let most = descriptors::room_for(connection::DESCRIPTORS).min(MOST_CONNECTIONS);
        maker.conclude(self.helper().enter_jail())?;
        drop(maker);
        let tunnel = Carrier::between(Side::Host, input, output).ok()?;
        carry(tunnel, &listener.into(), most).ok().map(|()| 0)
    }
}

fn carry(mut tunnel: Carrier<Connection>, listener: &TcpListener, most: usize) -> Result<()> {
    // A client waits already. If the guest can't serve it, its connection ends with this process.
    let mut has_clients = true;
    let mut used = Instant::now();
    while has_clients || tunnel.has_sessions() || used.elapsed() < LINGER {
        if has_clients {
            accept(listener, &mut tunnel, most)?;
        }
        let was_used = tunnel.has_sessions();
        has_clients = tunnel.turn(vec![poll::input(listener.as_fd())], Some(LINGER), None)?[0];
        if was_used {
            used = Instant::now();
        }
    }
    Ok(())
}

fn accept(listener: &TcpListener, tunnel: &mut Carrier<Connection>, most: usize) -> Result<()> {
    for _ in 0..BATCH {
        match listener.accept().map(|(client, _)| Socket::from(client)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            // That client has gone.
            Err(_) => {}
            Ok(client) if tunnel.count() >= most => refuse(client),
            Ok(client) => tunnel.open(Connection::Accepted(client))?,
        }
    }
    Ok(())
}

/// The guest's end. It returns once the link has closed, which is how the host's end says that it is done.
pub fn serve([input, output]: [OwnedFd; 2], port: u16) -> Result<()> {
    descriptors::raise_limit();
    let mut tunnel = Carrier::<Connection>::between(Side::Guest, input, output)?;
    let turn = Turn::default();
    let mut accept = || Ok(Connection::Dialing(Dial::new(port, &turn)));
    let time = || turn.get().then_some(dial::FIRST_WAIT);
    while tunnel.turn(Vec::new(), time(), Some(&mut accept)).is_ok() {}
    Ok(())
}
