//! Ports of a sandbox on the host's loopback. A port that has clients has a tunnel, so the sandbox needs no network.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};

use crate::{Port, command};
use base::error::{Context, Result};
use base::link::relay;
use base::link::tunnel::{self, TunnelJob};
use base::process::{Child, Given, Job, Running};
use runtime::backend::protocol::Request;
use runtime::store::Container;

#[derive(Default)]
pub struct Published(Vec<Listener>);

struct Listener {
    socket: TcpListener,
    /// In the sandbox.
    port: u16,
    /// It accepts the clients for as long as it runs.
    tunnel: Option<(Running, Child)>,
}

impl Published {
    /// Returns the port with the host's filled in, if that was left to the kernel.
    pub fn listen(&mut self, port: Port) -> Result<Port> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port.host))
            .with_context(|| format!("--publish: listen on 127.0.0.1:{}", port.host))?;
        // The standard library's queue holds 128, and the kernel ignores a client that finds it full.
        rustix::net::listen(&socket, libc::SOMAXCONN)?;
        socket.set_nonblocking(true)?;
        let host = socket.local_addr()?.port();
        self.0.push(Listener {
            socket,
            port: port.sandbox,
            tunnel: None,
        });
        Ok(Port { host, ..port })
    }

    /// Undoes the last [`Self::listen`].
    pub fn withdraw(&mut self) {
        self.0.pop();
    }

    pub fn is_idle(&self) -> bool {
        self.0.iter().all(|it| it.tunnel.is_none())
    }

    /// Ends every connection.
    pub fn disconnect(&mut self) {
        self.0.iter_mut().for_each(|it| it.tunnel = None);
    }

    /// One for each port, which is readable when it has a first client or its tunnel has ended.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|it| match &it.tunnel {
            Some((tunnel, _)) => tunnel.as_fd(),
            None => it.socket.as_fd(),
        })
    }

    /// `ready` is for [`Self::descriptors`].
    pub fn serve(&mut self, ready: &[bool], container: &Container) {
        for (listener, &is_ready) in self.0.iter_mut().zip(ready) {
            if !is_ready || listener.tunnel.take().is_some() {
                continue;
            }
            listener.tunnel = listener.open_tunnel(container).ok();
            if listener.tunnel.is_none()
                && let Ok((client, _)) = listener.socket.accept()
            {
                tunnel::refuse(client.into());
            }
        }
    }
}

impl Listener {
    fn open_tunnel(&self, container: &Container) -> Result<(Running, Child)> {
        let ([input, output], [from_guest, to_guest]) = relay::pipes()?;
        let session = command::open_session(container, [Some(input), Some(output), None])?;
        session.send(&Request::Tunnel(self.port))?;
        let (from, to) = (from_guest.as_fd(), to_guest.as_fd());
        let descriptors = [from, to, self.socket.as_fd(), session.as_fd()];
        let starting =
            TunnelJob::OnePort.spawn(&container.record.id, Given::default(), &descriptors)?;
        let child = starting.ready()?;
        Ok((Running::open(child.pid())?, child))
    }
}
