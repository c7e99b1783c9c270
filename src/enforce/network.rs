//! What the runtime itself does in a container's network namespace.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::JoinHandle;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;

use super::namespaces::Handle;
use super::netlink::{Body, Netlink};
use crate::bundle::{NamespaceKind, NetDevice};
use crate::error::{Context, Result};
use crate::sys;

const LINK_SIZE: usize = 16;
const ADDRESS_SIZE: usize = 8;
const LOOPBACK_INDEX: u32 = 1;

/// A new network namespace that a thread is making. No step of a start takes the kernel longer, and
/// this way it runs beside the runtime's own work.
#[derive(Debug)]
pub struct Upcoming(JoinHandle<Result<Handle>>);

impl Upcoming {
    pub fn begin() -> Option<Self> {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            raise_loopback()?;
            Handle::open(
                NamespaceKind::Network,
                Path::new("/proc/thread-self/ns/net"),
            )
        };
        sys::thread::spawn_elsewhere(make).map(Self)
    }

    /// Ends the thread. After a failure, the container's process has to make the namespace itself,
    /// and reports what stops it.
    pub fn finish(self) -> Option<Handle> {
        self.0.join().ok()?.ok()
    }
}

/// Brings up the loopback device of the caller's namespace.
pub fn raise_loopback() -> Result<()> {
    raise(&Netlink::open()?, LOOPBACK_INDEX).context("bring up the loopback device")
}

fn raise(netlink: &Netlink, index: u32) -> Result<()> {
    let up = libc::IFF_UP as u32;
    Ok(netlink.change(libc::RTM_NEWLINK, Body::of(&[0, index, up, up]))?)
}

/// Moves the host's devices into the namespace of `pid`, with their permanent global addresses.
pub fn move_devices(devices: &BTreeMap<String, NetDevice>, pid: Pid) -> Result<()> {
    if devices.is_empty() {
        return Ok(());
    }
    let host = Netlink::open()?;
    let container = Handle::of(pid, NamespaceKind::Network)?.visit(|| Ok(Netlink::open()?))?;
    for (name, device) in devices {
        let new_name = if device.name.is_empty() {
            name
        } else {
            &device.name
        };
        move_device(&host, &container, name, new_name, pid)
            .with_context(|| format!("move the network device {name} into the container"))?;
    }
    Ok(())
}

fn move_device(
    host: &Netlink,
    container: &Netlink,
    name: &str,
    new_name: &str,
    pid: Pid,
) -> Result<()> {
    let terminated = [name.as_bytes(), b"\0"].concat();
    let links = host.dump(libc::RTM_GETLINK, LINK_SIZE)?;
    let link = links
        .iter()
        .find(|link| link.get(libc::IFLA_IFNAME) == Some(&terminated));
    let index = link.context("link not found")?.interface();
    let mut addresses = host.dump(libc::RTM_GETADDR, ADDRESS_SIZE)?;
    addresses.retain(|address| {
        let [flags, scope] = address.field(2);
        address.interface() == index
            && u32::from(flags) & libc::IFA_F_PERMANENT != 0
            && scope == libc::RT_SCOPE_UNIVERSE
    });

    let indexes = || -> Result<Vec<u32>> {
        Ok(container
            .dump(libc::RTM_GETLINK, LINK_SIZE)?
            .iter()
            .map(Body::interface)
            .collect())
    };
    let before = indexes()?;
    let request = Body::of(&[0, index, 0, 0])
        .with(libc::IFLA_NET_NS_PID, pid.as_raw().to_ne_bytes())
        .with_text(libc::IFLA_IFNAME, new_name);
    host.change(libc::RTM_NEWLINK, request)?;
    // The move may change the index, and a name such as eth%d is only a template.
    let index = indexes()?
        .into_iter()
        .find(|index| !before.contains(index))
        .context("it vanished")?;
    for address in addresses {
        let address = address.keeping(&[libc::IFA_ADDRESS, libc::IFA_LOCAL, libc::IFA_BROADCAST]);
        container
            .create(libc::RTM_NEWADDR, address.on_interface(index))
            .context("add its address")?;
    }
    raise(container, index)
}
