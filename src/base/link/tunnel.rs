//! Carries all the connections to one port of a guest, on a link of their own that runs inside one session.
//!
//! Each end is one process, so a connection costs the guest none, and no flood of them holds up a command.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use socket2::Socket;

pub use super::connection::refuse;
use super::connection::{self, Connection};
use super::dial::{self, Dial, Turn};
use super::mux::{Carrier, Side};
use crate::error::Result;
use crate::process::{Child, Given, descriptors, helpers};

/// A client past these is reset.
const MOST_CONNECTIONS: usize = 1200;
/// How long it waits for another connection. While it runs, the guest is not at rest.
const LINGER: Duration = Duration::from_secs(1);
/// The most that are accepted before any is served.
const BATCH: usize = 256;

/// The host's end: a jailed process that holds `session` open, and ends once it has had no client for a moment.
pub fn spawn(link: [OwnedFd; 2], session: BorrowedFd, listener: &TcpListener) -> Result<Child> {
    let given = Given::only(&[link[0].as_fd(), link[1].as_fd(), session, listener.as_fd()]);
    let most = descriptors::room_for(connection::DESCRIPTORS).min(MOST_CONNECTIONS);
    helpers::TUNNEL.start(given, || {
        let [input, output] = link;
        let mut tunnel = Carrier::<Connection>::between(Side::Host, input, output)?;
        tunnel.tick = Some(LINGER);
        // A client waits already. If the guest can't serve it, its connection ends with this process.
        let (mut has_clients, mut used) = (true, Instant::now());
        while has_clients || tunnel.has_sessions() || used.elapsed() < LINGER {
            if has_clients {
                accept(listener, &mut tunnel, most)?;
            }
            let was_used = tunnel.has_sessions();
            has_clients = !tunnel.turn(&[listener.as_fd()], None)?.is_empty();
            if was_used {
                used = Instant::now();
            }
        }
        Ok(())
    })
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
    while tunnel.turn(&[], Some(&mut accept)).is_ok() {
        tunnel.tick = turn.get().then_some(dial::FIRST_WAIT);
    }
    Ok(())
}
