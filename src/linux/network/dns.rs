//! Name resolution on Docker's user-defined networks.
//!
//! Docker answers for container names at 127.0.0.11 in the container's network namespace. A guest
//! has a loopback interface of its own, so it is told to ask [`RELAY`] instead, where a relay in
//! that namespace passes its queries on. The relay reaches nothing else.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use base::error::{Context, Result};
use base::input;
use base::process::{Given, Helper, helpers};
use base::pump::{Flow, Pumps};
use bundle::Spec;
pub use egress::dns::{PORT, RESOLV_CONF, RESOLVER};

/// Where a guest finds the relay.
pub const RELAY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 53, 1), PORT);

/// As many as Docker's resolver takes at once. With more under way, the oldest is dropped, and its client asks again.
const MOST_QUERIES: usize = 1024;
/// With more, the oldest is closed. Each takes four descriptors, so all fit under a hard limit of 4,096.
const MOST_CONNECTIONS: usize = 512;
const LONGEST_MESSAGE: usize = 65_537;
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);
/// Unlike other relays, it makes sockets of its own.
const DIALLING: &[i64] = &[
    libc::SYS_socket,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_getsockopt,
    // The standard library waits for a connection with this where it exists.
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

/// The bundle's `resolv.conf` with the relay in place of Docker's resolver, if it names that.
pub fn resolv_conf(spec: &Spec) -> Result<Option<String>> {
    Ok(redirect(&read_resolv_conf(spec)?))
}

/// The file that the engine binds there. It is empty if there is none.
pub fn read_resolv_conf(spec: &Spec) -> Result<String> {
    let mut mounts = spec.mounts.iter();
    let mount = mounts.rfind(|mount| mount.destination == *RESOLV_CONF);
    let bind = mount.filter(|mount| mount.is_bind());
    let source = bind.map(|mount| Path::new(&mount.source));
    let Some(source) = source.filter(|source| source.is_file()) else {
        return Ok(String::new());
    };
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let failed = || format!("read {}", source.display());
    let file = rustix::fs::open(source, flags, Mode::empty()).with_context(failed)?;
    let bytes = input::read_bytes(std::fs::File::from(file), input::MIB).with_context(failed)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn redirect(text: &str) -> Option<String> {
    let resolver = RESOLVER.ip().to_string();
    let dockers = ["nameserver", &resolver];
    let is_dockers = |line: &str| line.split_whitespace().take(2).eq(dockers);
    let relay = format!("nameserver {}", RELAY.ip());
    let lines = text.lines();
    let rewritten = lines.map(|line| if is_dockers(line) { &relay } else { line });
    let whole = || rewritten.flat_map(|line| [line, "\n"]).collect();
    text.lines().any(is_dockers).then(whole)
}

pub struct DnsRelay {
    upstream: SocketAddrV4,
    datagrams: UdpSocket,
    /// Each query that waits for its answer, and who asked.
    queries: Vec<(UdpSocket, SocketAddr)>,
    connections: Pumps,
}

impl DnsRelay {
    /// Answers at `address` from a jailed process, which dies with the caller.
    pub fn spawn(address: SocketAddrV4, upstream: SocketAddrV4) -> Result<()> {
        let listen = || -> std::io::Result<_> {
            let (datagrams, listener) = (UdpSocket::bind(address)?, TcpListener::bind(address)?);
            datagrams.set_nonblocking(true)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, libc::SOMAXCONN)?;
            Ok((datagrams, listener))
        };
        let (datagrams, listener) =
            listen().with_context(|| format!("listen for DNS at {address}"))?;
        let given = Given::only(&[datagrams.as_fd(), listener.as_fd()]);
        let relay = Self {
            upstream,
            datagrams,
            queries: Vec::new(),
            connections: Pumps::default(),
        };
        let helper = Helper {
            more_calls: DIALLING,
            ..helpers::RELAY
        };
        helper.start(given, || relay.serve(&listener))?.release();
        Ok(())
    }

    /// A query that fails is dropped, as a network might drop it.
    fn serve(mut self, listener: &TcpListener) -> Result<()> {
        let mut buffer = vec![0; LONGEST_MESSAGE];
        loop {
            let mut watched = vec![self.datagrams.as_fd(), listener.as_fd()];
            watched.extend(self.queries.iter().map(|(resolver, _)| resolver.as_fd()));
            let ready = self.connections.turn(&watched, None)?;
            let mut is_answered = ready[2..].iter();
            self.queries.retain(|(resolver, client)| {
                let mut pass_on = || {
                    let length = resolver.recv(&mut buffer)?;
                    self.datagrams.send_to(&buffer[..length], client)
                };
                is_answered.next() == Some(&false)
                    || pass_on().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            });
            if ready[0] {
                let _ = self.ask(&mut buffer);
            }
            if ready[1] {
                let _ = self.connect(listener);
            }
            self.queries
                .drain(..self.queries.len().saturating_sub(MOST_QUERIES));
            self.connections.keep_newest(2 * MOST_CONNECTIONS);
        }
    }

    fn ask(&mut self, buffer: &mut [u8]) -> Result<()> {
        let (length, client) = self.datagrams.recv_from(buffer)?;
        let resolver = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        resolver.set_nonblocking(true)?;
        resolver.connect(self.upstream)?;
        resolver.send(&buffer[..length])?;
        self.queries.push((resolver, client));
        Ok(())
    }

    fn connect(&mut self, listener: &TcpListener) -> Result<()> {
        let (client, _) = listener.accept()?;
        let resolver = TcpStream::connect_timeout(&self.upstream.into(), CONNECT_PATIENCE)?;
        let (client, resolver) = (client.as_fd(), resolver.as_fd());
        self.connections.join(client, resolver, Flow::Socket)?;
        self.connections.join(resolver, client, Flow::Socket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dockers_resolver_is_replaced() {
        let text = "# 127.0.0.11\nnameserver\t127.0.0.11\nnameserver 127.0.0.110\noptions ndots:0";
        let expected =
            "# 127.0.0.11\nnameserver 169.254.53.1\nnameserver 127.0.0.110\noptions ndots:0\n";
        assert_eq!(redirect(text).as_deref(), Some(expected));
        assert_eq!(redirect("nameserver 127.0.0.110\n"), None);
    }
}
