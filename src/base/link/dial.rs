//! Connects a tunnel's clients to the server on the guest's loopback, one at a time.
//!
//! A server whose queue is full ignores a new connection. The kernel tries again after 1, 2, 4 seconds and so on, for
//! all of a burst in step, so against a short queue most of the burst would stall for minutes.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::error::{Result, ensure, unless};
use crate::poll;

/// For the first attempt. Each further one gets twice as long, up to a second.
pub const FIRST_WAIT: Duration = Duration::from_millis(20);
/// For a server that takes no connection at all.
const PATIENCE: Duration = Duration::from_secs(120);
/// Of each socket. The kernel would let them grow to megabytes.
const BUFFER: usize = 64 << 10;

/// Shared by the dials of one tunnel, and true while one of them is connecting.
pub type Turn = Rc<Cell<bool>>;

pub struct Dial {
    address: SocketAddr,
    /// Where else the server may be. The last is tried first.
    others: Vec<IpAddr>,
    turn: Turn,
    began: Instant,
    wait: Duration,
    /// Once it has the turn: its socket, and when that began to connect.
    attempt: Option<(Socket, Instant)>,
}

impl Dial {
    /// It tries the `last` address only if the loopback has no server.
    pub fn new(port: u16, last: Option<IpAddr>, turn: &Turn) -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, port).into(),
            others: last
                .into_iter()
                .chain([Ipv6Addr::LOCALHOST.into()])
                .collect(),
            turn: turn.clone(),
            began: Instant::now(),
            wait: FIRST_WAIT,
            attempt: None,
        }
    }

    /// The socket that is connecting. It becomes writable once the attempt is over.
    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.attempt.as_ref().map(|(socket, _)| socket.as_fd())
    }

    /// Never waits. Returns the socket once it is connected.
    pub fn advance(&mut self) -> Result<Option<Socket>> {
        ensure!(
            self.began.elapsed() < PATIENCE,
            "the server does not answer"
        );
        if self.attempt.is_none() && self.turn.get() {
            return Ok(None);
        }
        let mut outcome = self.try_address();
        while let Some(next) = self.others.pop_if(|_| outcome.is_err()) {
            self.address.set_ip(next);
            outcome = self.try_address();
        }
        outcome
    }

    fn try_address(&mut self) -> Result<Option<Socket>> {
        self.turn.set(false);
        let attempt = self.attempt.take();
        let (mut socket, mut since) = attempt.map_or_else(|| self.connect(), Ok)?;
        if poll::ready([poll::room(socket.as_fd())], Some(Duration::ZERO))?[0] {
            let failure = socket.take_error()?;
            return failure.map_or(Ok(Some(socket)), |it| Err(it.into()));
        }
        if since.elapsed() >= self.wait {
            drop(socket);
            (socket, since) = self.connect()?;
            self.wait = (2 * self.wait).min(Duration::from_secs(1));
        }
        self.attempt = Some((socket, since));
        self.turn.set(true);
        Ok(None)
    }

    fn connect(&self) -> Result<(Socket, Instant)> {
        let socket = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.set_send_buffer_size(BUFFER)?;
        socket.set_recv_buffer_size(2 * BUFFER)?;
        unless(&[libc::EINPROGRESS], socket.connect(&self.address.into()))?;
        Ok((socket, Instant::now()))
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        if self.attempt.is_some() {
            self.turn.set(false);
        }
    }
}
