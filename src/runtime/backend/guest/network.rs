//! Connects a guest to its owner's network, and a pod's loopback to the guest's.
//!
//! For `kubectl port-forward`, an engine dials 127.0.0.1 in the pod's network namespace. No packet for that address is
//! taken by another kernel, so a tunnel carries those connections.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use super::Machine;
use crate::backend::monitor::hop;
use crate::backend::protocol::{Request, Session};
use crate::store::Container;
use base::error::{Context, Result, unless};
use base::link::relay;
use base::link::tunnel::TunnelJob;
use base::process::{Given, Job, null};
use bundle::NamespaceKind::Network;
use linux::enforce::namespaces::inode_of;
use linux::network::hop::Hop;
use linux::network::hop::cards::Card;

/// Call it before the monitor starts, which may be in a pid namespace where the owner can't be found.
pub fn ensure_owners_network(container: &Container) -> Result<()> {
    let Some(owner) = container.guest_owner()? else {
        return Ok(());
    };
    let (choice, joined) = (
        container.record.choice(),
        container.record.spec().joined(Network),
    );
    let own = joined.and_then(|it| it.metadata().ok()).map(|it| it.ino());
    if own == inode_of(owner.expect_running()?.pid, Network) {
        return Ok(());
    }
    let kernel = choice.backend.title();
    let why =
        format!("runs on {kernel}, which can't give two networks to containers that share a guest");
    choice.tier.refuse(
        why,
        "Join its network namespace too, or use the standard tier.",
    )
}

/// Call it in the monitor of `owner`. Returns the guest's interfaces, of which there may be none.
pub fn connect(owner: &Container, machine: &dyn Machine, hop: &Hop) -> Result<Vec<Card>> {
    let spec = owner.record.spec();
    let is_pod = spec.is_pod_placeholder() || spec.pinned_pod().is_some();
    let tunnel = is_pod.then(|| Tunnel::prepare(machine)).transpose();
    let tunnel = tunnel
        .context("prepare the tunnel to the guest's loopback")?
        .flatten();
    let port = tunnel
        .as_ref()
        .map(|it| it.listener.local_addr())
        .transpose()?;
    let cards = hop::connect(owner, hop, port.map(|it| it.port()))?;
    let mut addresses = cards
        .iter()
        .flat_map(|it| &it.addresses)
        .map(|it| it.addr());
    if let (Some(tunnel), Some(own)) = (tunnel, addresses.find(IpAddr::is_ipv4)) {
        tunnel
            .start(&owner.record.id, own)
            .context("start the tunnel to the guest's loopback")?;
    }
    Ok(cards)
}

struct Tunnel {
    listener: TcpListener,
    session: Session,
    /// What the host reads of the link, and what it writes.
    ends: [OwnedFd; 2],
}

impl Tunnel {
    /// `None` if the engine has left the loopback down, or if the guest's image is too old to know the request.
    fn prepare(machine: &dyn Machine) -> Result<Option<Self>> {
        let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let Some(listener) = unless(&[libc::EADDRNOTAVAIL], bound)? else {
            return Ok(None);
        };
        listener.set_nonblocking(true)?;
        let ([input, output], ends) = relay::pipes()?;
        let session = machine.session(Some([input, output, null()?]))?;
        let reply = session.ask(&Request::Forward)?;
        Ok(reply.map(|_| Self {
            listener,
            session,
            ends,
        }))
    }

    fn start(self, id: &str, own: IpAddr) -> Result<()> {
        self.session.send(&own)?;
        let [input, output] = self.ends.each_ref().map(AsFd::as_fd);
        let descriptors = [input, output, self.listener.as_fd(), self.session.as_fd()];
        let starting = TunnelJob::AllPorts.spawn(id, Given::default(), &descriptors)?;
        starting.ready()?.release();
        Ok(())
    }
}
