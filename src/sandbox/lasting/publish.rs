//! Ports of a sandbox on the host's loopback. A port that has clients has a tunnel, so the sandbox needs no network.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, SystemTime};

use rustix::pipe::{PipeFlags, pipe_with};

use super::client;
use super::home::{Description, Home, Port};
use crate::protocol::{Errand, Order};
use base::error::{Context, Result};
use base::link::tunnel;
use base::poll;
use base::process::{Child, Running};

pub struct Published(Vec<Listener>);

struct Listener {
    socket: TcpListener,
    /// In the sandbox.
    port: u16,
    /// It accepts the clients for as long as it runs.
    tunnel: Option<(Running, Child)>,
}

impl Published {
    /// Fills in each port that was left to the kernel.
    pub fn listen(ports: &mut [Port]) -> Result<Self> {
        let listen = |port: &mut Port| {
            let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port.host))
                .with_context(|| format!("--publish: listen on 127.0.0.1:{}", port.host))?;
            // The standard library's queue holds 128, and the kernel ignores a client that finds it full.
            rustix::net::listen(&socket, libc::SOMAXCONN)?;
            socket.set_nonblocking(true)?;
            port.host = socket.local_addr()?.port();
            Ok(Listener {
                socket,
                port: port.sandbox,
                tunnel: None,
            })
        };
        ports
            .iter_mut()
            .map(listen)
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn is_idle(&self) -> bool {
        self.0.iter().all(|it| it.tunnel.is_none())
    }

    /// Ends every connection.
    pub fn disconnect(&mut self) {
        self.0.iter_mut().for_each(|it| it.tunnel = None);
    }

    /// Waits at most `time`, serves what it can, and says which of `others` are readable.
    pub fn turn(
        &mut self,
        home: &Home,
        description: &Description,
        others: &[BorrowedFd],
        time: Duration,
    ) -> Result<Vec<bool>> {
        let own = self.0.iter().map(|it| match &it.tunnel {
            Some((tunnel, _)) => tunnel.as_fd(),
            None => it.socket.as_fd(),
        });
        let watched = others.iter().copied().chain(own);
        let mut ready = poll::ready(watched.map(poll::input), Some(time))?;
        let own = self.0.iter_mut().zip(ready.split_off(others.len()));
        for (listener, _) in own.filter(|(_, is_ready)| *is_ready) {
            if listener.tunnel.take().is_none() {
                listener.serve(home, description);
            }
            home.activity(false)?.set_modified(SystemTime::now())?;
        }
        Ok(ready)
    }
}

impl Listener {
    fn serve(&mut self, home: &Home, description: &Description) {
        self.tunnel = self.open_tunnel(home, description).ok();
        if self.tunnel.is_none()
            && let Ok((client, _)) = self.socket.accept()
        {
            tunnel::refuse(client.into());
        }
    }

    fn open_tunnel(&self, home: &Home, description: &Description) -> Result<(Running, Child)> {
        let (input, to_guest) = pipe_with(PipeFlags::CLOEXEC)?;
        let (from_guest, output) = pipe_with(PipeFlags::CLOEXEC)?;
        let order = Order {
            user: description.user,
            groups: Vec::new(),
            cwd: None,
            errand: Errand::Tunnel(self.port),
        };
        let session = client::begin(home, &order, [Some(input), Some(output), None])?;
        let child = tunnel::spawn([from_guest, to_guest], session.as_fd(), &self.socket)?;
        Ok((Running::open(child.pid())?, child))
    }
}
