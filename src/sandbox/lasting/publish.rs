//! Ports of a sandbox on the host's loopback. Each connection is a session, so the sandbox needs no network.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, SystemTime};

use rustix::pipe::{PipeFlags, pipe_with};

use super::client;
use super::home::{Description, Home, Port};
use crate::error::{Context, Result};
use crate::link::Channel;
use crate::pump::{self, Flow, Pumps};
use crate::sandbox::protocol::{Errand, Order};

/// More wait in the listener's queue.
const MOST_CONNECTIONS: usize = 64;

pub struct Published {
    listeners: Vec<(TcpListener, u16)>,
    sessions: Vec<Channel>,
    pumps: Pumps,
}

impl Published {
    /// Fills in each port that was left to the kernel.
    pub fn listen(ports: &mut [Port]) -> Result<Self> {
        let listen = |port: &mut Port| {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.host))
                .with_context(|| format!("--publish: listen on 127.0.0.1:{}", port.host))?;
            listener.set_nonblocking(true)?;
            port.host = listener.local_addr()?.port();
            Ok((listener, port.sandbox))
        };
        Ok(Self {
            listeners: ports.iter_mut().map(listen).collect::<Result<_>>()?,
            sessions: Vec::new(),
            pumps: Pumps::default(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Waits at most `time`, serves what it can, and says which of `others` are readable.
    pub fn turn(
        &mut self,
        home: &Home,
        description: &Description,
        others: &[BorrowedFd],
        time: Duration,
    ) -> Result<Vec<bool>> {
        let listeners = self
            .listeners
            .iter()
            .filter(|_| self.sessions.len() < MOST_CONNECTIONS)
            .map(|(it, _)| it.as_fd());
        let watched = Vec::from_iter(
            others
                .iter()
                .copied()
                .chain(self.sessions.iter().map(AsFd::as_fd))
                .chain(listeners),
        );
        let mut ready = self.pumps.turn(&watched, Some(time))?;
        let mut own = ready.split_off(others.len()).into_iter();
        self.sessions.retain(|it| {
            own.next() == Some(false) || pump::read(it.as_fd(), &mut [0; 4096][..]).is_some()
        });
        for index in Vec::from_iter(own.enumerate().filter(|it| it.1).map(|it| it.0)) {
            // Its client sees a failure as the end of the connection.
            let _ = self.accept(index, home, description);
        }
        Ok(ready)
    }

    fn accept(&mut self, index: usize, home: &Home, description: &Description) -> Result<()> {
        let (listener, port) = &self.listeners[index];
        let (client, _) = listener.accept()?;
        let ((input, to_server), (from_server, output)) = (
            pipe_with(PipeFlags::CLOEXEC)?,
            pipe_with(PipeFlags::CLOEXEC)?,
        );
        let order = Order {
            user: description.user,
            groups: Vec::new(),
            cwd: None,
            errand: Errand::Connect(*port),
        };
        self.sessions.push(client::begin(
            home,
            &order,
            [Some(input), Some(output), None],
        )?);
        // A client may keep its half open for ever.
        self.pumps.keep_newest(4 * MOST_CONNECTIONS);
        self.pumps
            .join(client.as_fd(), to_server.as_fd(), Flow::Input)?;
        self.pumps
            .join(from_server.as_fd(), client.as_fd(), Flow::Socket)?;
        Ok(home.activity(false)?.set_modified(SystemTime::now())?)
    }
}
