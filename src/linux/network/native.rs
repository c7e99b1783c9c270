//! The network of a container on the host's kernel: a new namespace, and the devices that move in.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::JoinHandle;

use netlink_packet_route::address::{AddressHeaderFlags, AddressScope};
use netlink_packet_route::link::LinkAttribute::{IfName, NetNsPid};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;

use super::layout::Layout;
use super::netlink::{Netlink, link};
use super::nftables::Nftables;
use crate::enforce::namespaces::Handle;
use base::error::{Context, Result};
use bundle::{NamespaceKind, NetDevice};

const LOOPBACK_INDEX: u32 = 1;

/// A new network namespace that a thread is making. No step of a start takes the kernel longer, and
/// this way it runs beside the runtime's own work.
#[derive(Debug)]
pub struct PendingNamespace(JoinHandle<Result<(Handle, Option<Nftables>)>>);

impl PendingNamespace {
    /// With `gets_rules`, it comes with a socket through which they can be loaded from outside.
    pub fn begin(gets_rules: bool) -> Option<Self> {
        let work = match gets_rules {
            true => || Ok((enter_new()?, Some(Nftables::open()?))),
            false => || Ok((enter_new()?, None)),
        };
        sys::thread::spawn_elsewhere(work).map(Self)
    }

    /// Ends the thread. After a failure, the container's process has to make the namespace itself,
    /// and reports what stops it.
    pub fn finish(self) -> Option<(Handle, Option<Nftables>)> {
        self.0.join().ok()?.ok()
    }
}

fn enter_new() -> Result<Handle> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    raise_loopback()?;
    let own = Path::new("/proc/thread-self/ns/net");
    Handle::open(NamespaceKind::Network, own)
}

/// Makes a namespace with only a loopback device. The caller stays where it is.
pub fn new_namespace() -> Result<Handle> {
    let own = Handle::of(Pid::this(), NamespaceKind::Network)?;
    own.visit(enter_new).context("make a network namespace")
}

pub fn add_loopback_address(address: std::net::IpAddr) -> Result<()> {
    Netlink::open()?
        .add_address(LOOPBACK_INDEX, address.into(), AddressScope::Universe)
        .context("add an address")
}

/// Brings up the loopback device of the caller's namespace.
pub fn raise_loopback() -> Result<()> {
    Netlink::open()?
        .raise(LOOPBACK_INDEX)
        .context("bring up the loopback device")
}

/// Moves the host's devices into the namespace of `pid`, with their permanent global addresses.
pub fn move_devices(devices: &BTreeMap<String, NetDevice>, pid: Pid) -> Result<()> {
    for (name, NetDevice { name: new_name }) in devices {
        let new_name = if new_name.is_empty() { name } else { new_name };
        move_device(name, new_name, pid)
            .with_context(|| format!("move the network device {name} into the container"))?;
    }
    Ok(())
}

fn move_device(name: &str, new_name: &str, pid: Pid) -> Result<()> {
    let host = Netlink::open()?;
    let container = Netlink::open_in(&Handle::of(pid, NamespaceKind::Network)?)?;
    let device = host.find(name)?;
    let mut layout = Layout {
        addresses: host.addresses()?,
        ..Layout::default()
    };
    layout.addresses.retain(|it| {
        let is_permanent = it.header.flags.contains(AddressHeaderFlags::Permanent);
        it.header.index == device && is_permanent && it.header.scope == AddressScope::Universe
    });
    let before = container.links()?;
    let namespace = NetNsPid(pid.as_raw().unsigned_abs());
    let moved = [namespace, IfName(new_name.into())];
    host.change(libc::RTM_NEWLINK, &link(device, moved))?;
    // The move may change the index, and a name such as eth%d is only a template.
    let mut indexes = container.links()?.into_iter().map(|it| it.index);
    let index = indexes
        .find(|&index| before.iter().all(|it| it.index != index))
        .context("it vanished")?;
    layout.portable().repeat(&container, |_| index)?;
    container.raise(index)
}
