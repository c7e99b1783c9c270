//! Name resolution on Docker's user-defined networks.
//!
//! Docker answers for container names at 127.0.0.11 in the container's network namespace. A guest
//! has a loopback interface of its own, so it is told to ask [`ADDRESS`] instead, where a relay in
//! that namespace passes its queries on. The relay reaches nothing else.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use nix::sched::CloneFlags;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};

use super::monitor::{jail, release_callers};
use crate::bundle::Spec;
use crate::error::{Context, Result, ensure};
use crate::gate::Gate;
use crate::{input, sys};

/// Where a guest finds the relay.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 53, 1);
pub const PORT: u16 = 53;
pub const RESOLV_CONF: &str = "/etc/resolv.conf";

pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), PORT);
/// With more under way, the oldest is dropped. Its client asks again.
const MOST_EXCHANGES: usize = 128;
const LONGEST_MESSAGE: usize = 65_537;
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);

const CALLS: &[i64] = &[
    libc::SYS_socket,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_accept4,
    libc::SYS_getsockopt,
    libc::SYS_shutdown,
    // The standard library waits for a connection with this where it exists.
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

/// The bundle's `resolv.conf` with `address` in place of Docker's resolver, if it names that.
pub fn resolv_conf(spec: &Spec, address: Ipv4Addr) -> Result<Option<String>> {
    let mount = spec
        .mounts
        .iter()
        .rfind(|mount| mount.destination == *RESOLV_CONF);
    let source = mount
        .filter(|mount| mount.is_bind())
        .map(|mount| Path::new(&mount.source));
    let Some(source) = source.filter(|source| source.is_file()) else {
        return Ok(None);
    };
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let failed = || format!("read {}", source.display());
    let file = rustix::fs::open(source, flags, Mode::empty()).with_context(failed)?;
    let bytes = input::read_bytes(std::fs::File::from(file), input::MIB).with_context(failed)?;
    Ok(redirect(&String::from_utf8_lossy(&bytes), address))
}

fn redirect(text: &str, address: Ipv4Addr) -> Option<String> {
    let resolver = RESOLVER.ip().to_string();
    let is_dockers = |line: &str| {
        line.split_whitespace()
            .take(2)
            .eq(["nameserver", &resolver])
    };
    let rewrite = |line| {
        if is_dockers(line) {
            format!("nameserver {address}\n")
        } else {
            format!("{line}\n")
        }
    };
    text.lines()
        .any(is_dockers)
        .then(|| text.lines().map(rewrite).collect())
}

pub struct Relay {
    upstream: SocketAddrV4,
    datagrams: UdpSocket,
    listener: TcpListener,
    exchanges: Vec<Exchange>,
}

/// One direction of traffic that is under way.
enum Exchange {
    Datagram {
        resolver: UdpSocket,
        client: SocketAddr,
    },
    Stream {
        from: Rc<TcpStream>,
        to: Rc<TcpStream>,
    },
}

impl Relay {
    /// Serves the two sockets from a jailed process, which dies with the caller.
    pub fn spawn(datagrams: UdpSocket, listener: TcpListener) -> Result<()> {
        Self::spawn_towards(RESOLVER, datagrams, listener)
    }

    /// The same, with another resolver than Docker's.
    pub fn spawn_towards(
        upstream: SocketAddrV4,
        datagrams: UdpSocket,
        listener: TcpListener,
    ) -> Result<()> {
        let parent = getpid();
        let unblock = datagrams
            .set_nonblocking(true)
            .and_then(|()| listener.set_nonblocking(true));
        unblock.context("set up the DNS relay's sockets")?;
        let relay = Self {
            upstream,
            datagrams,
            listener,
            exchanges: Vec::new(),
        };
        let (gate, starter) = Gate::direct()?;
        let child = move || {
            let confine = || -> Result<()> {
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
                ensure!(getppid() == parent, "its monitor has ended");
                let [start, report] = gate.descriptors();
                sys::fd::keep_only(
                    3,
                    &[
                        relay.datagrams.as_fd(),
                        relay.listener.as_fd(),
                        start,
                        report,
                    ],
                )?;
                gate.wait()?;
                release_callers()?;
                jail::enter(CALLS)
            };
            if let Err(error) = confine() {
                gate.fail(&error);
                return 1;
            }
            drop(gate);
            relay.serve().is_err().into()
        };
        sys::process::clone(CloneFlags::empty(), None, child).context("start the DNS relay")?;
        starter.start().context("confine the DNS relay")
    }

    /// A query that fails is dropped, as a network might drop it.
    fn serve(mut self) -> Result<()> {
        let mut buffer = vec![0; LONGEST_MESSAGE];
        loop {
            let sources = self.exchanges.iter().map(Exchange::source);
            let sources = sources.chain([self.datagrams.as_fd(), self.listener.as_fd()]);
            let mut polled: Vec<_> = sources
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
            let ready: Vec<bool> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();

            let mut ready = ready.into_iter();
            let mut is_ready = || ready.next() == Some(true);
            self.exchanges
                .retain(|exchange| !is_ready() || exchange.pass_on(&self.datagrams, &mut buffer));
            if is_ready() {
                self.exchanges.extend(self.ask(&mut buffer));
            }
            if is_ready() {
                self.exchanges.extend(self.connect().into_iter().flatten());
            }
            self.exchanges
                .drain(..self.exchanges.len().saturating_sub(MOST_EXCHANGES));
        }
    }

    fn ask(&self, buffer: &mut [u8]) -> std::io::Result<Exchange> {
        let (length, client) = self.datagrams.recv_from(buffer)?;
        let resolver = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        resolver.set_nonblocking(true)?;
        resolver.connect(self.upstream)?;
        resolver.send(&buffer[..length])?;
        Ok(Exchange::Datagram { resolver, client })
    }

    fn connect(&self) -> std::io::Result<[Exchange; 2]> {
        let (client, _) = self.listener.accept()?;
        let resolver = TcpStream::connect_timeout(&self.upstream.into(), CONNECT_PATIENCE)?;
        client.set_nonblocking(true)?;
        resolver.set_nonblocking(true)?;
        let (client, resolver) = (Rc::new(client), Rc::new(resolver));
        Ok([
            Exchange::Stream {
                from: client.clone(),
                to: resolver.clone(),
            },
            Exchange::Stream {
                from: resolver,
                to: client,
            },
        ])
    }
}

impl Exchange {
    fn source(&self) -> BorrowedFd<'_> {
        match self {
            Self::Datagram { resolver, .. } => resolver.as_fd(),
            Self::Stream { from, .. } => from.as_fd(),
        }
    }

    /// Returns whether more may follow.
    fn pass_on(&self, datagrams: &UdpSocket, buffer: &mut [u8]) -> bool {
        match self {
            Self::Datagram { resolver, client } => {
                let answered = resolver
                    .recv(buffer)
                    .and_then(|length| datagrams.send_to(&buffer[..length], client));
                answered.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            }
            Self::Stream { from, to } => {
                let (mut from, mut to) = (&**from, &**to);
                // A peer that lets its socket's buffer fill up is not reading answers.
                let passed = from
                    .read(buffer)
                    .is_ok_and(|length| length > 0 && to.write_all(&buffer[..length]).is_ok());
                if !passed {
                    // It fails only if the peer has gone already.
                    let _ = to.shutdown(Shutdown::Write);
                }
                passed
            }
        }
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
        assert_eq!(redirect(text, ADDRESS).as_deref(), Some(expected));
        assert_eq!(redirect("nameserver 127.0.0.110\n", ADDRESS), None);
    }
}
