//! The guest takes over the interfaces, addresses and routes of the container's network namespace.
//!
//! Each interface is joined to a tap, and the guest's card behind that tap takes its name, its MAC
//! and its addresses. To the engine's bridge nothing has changed. Every function here works on the
//! caller's network namespace.

mod layout;
mod redirect;

use std::os::fd::OwnedFd;

use crate::enforce::netlink::Netlink;
pub use layout::Layout;
use layout::Link;

use crate::error::{Context, Result};
use crate::sys;

/// The machine has no hotplug, and Docker adds interfaces only after `create` has booted it. So
/// every VM gets this many cards.
pub const MAX_INTERFACES: usize = 4;

const TAP_PREFIX: &str = "stockade";

/// By this address the guest tells its cards apart.
pub fn initial_mac(slot: usize) -> [u8; 6] {
    [0x02, b'S', b'T', b'K', 0, slot as u8]
}

/// Makes one tap for each card. They vanish with their descriptors.
pub fn make_taps() -> Result<Vec<OwnedFd>> {
    let make = |slot| match sys::tap::create(&format!("{TAP_PREFIX}{slot}")) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            None.context("another microVM has taken over this network namespace")
        }
        other => other.context("make a tap with /dev/net/tun"),
    };
    (0..MAX_INTERFACES).map(make).collect()
}

/// Hands the namespace's traffic to the taps, and returns what the guest has to repeat.
pub fn take_over() -> Result<Layout> {
    let netlink = Netlink::open().context("open a routing socket")?;
    let layout = Layout::read(&netlink)?;
    let present = Link::all(&netlink)?;
    for (slot, link) in layout.links.iter().enumerate() {
        let name = format!("{TAP_PREFIX}{slot}");
        let tap = present.iter().find(|tap| tap.name == name);
        let tap = tap
            .with_context(|| format!("the tap {name} is gone"))?
            .index;
        // A tap's own limit is 14 bytes below that of a veth.
        let raise = Link::raise(tap).with(libc::IFLA_MTU, link.mtu.min(65521).to_ne_bytes());
        netlink
            .change(libc::RTM_SETLINK, raise)
            .and_then(|()| redirect::remove(&netlink, link.index))
            .and_then(|()| redirect::add(&netlink, link.index, tap))
            .and_then(|()| redirect::add(&netlink, tap, link.index))
            .with_context(|| {
                format!(
                    "redirect {} to the microVM with tc's u32 and mirred",
                    link.name
                )
            })?;
    }
    Ok(layout)
}

/// Undoes [`take_over`] in a namespace that outlives its VM.
pub fn give_back() -> Result<()> {
    let netlink = Netlink::open().context("open a routing socket")?;
    let links = Link::all(&netlink)?;
    if links.iter().any(|link| link.name.starts_with(TAP_PREFIX)) {
        // Another VM has moved in, and the filters are its own.
        return Ok(());
    }
    for link in links {
        redirect::remove(&netlink, link.index)
            .with_context(|| format!("remove the redirect from {}", link.name))?;
    }
    Ok(())
}

/// Brings up the guest's loopback interface, which is always the first.
pub fn raise_loopback() -> Result<()> {
    let raise =
        Netlink::open().and_then(|netlink| netlink.change(libc::RTM_SETLINK, Link::raise(1)));
    raise.context("bring up the loopback interface")
}

/// Repeats `layout` in the guest, and removes the cards that it has no use for.
pub fn configure(layout: &Layout) -> Result<()> {
    let netlink = Netlink::open().context("open a routing socket")?;
    for name in layout.apply(&netlink)? {
        let remove = || {
            let device = std::fs::read_link(format!("/sys/class/net/{name}/device"))?;
            let device = device.file_name().unwrap_or_default().as_encoded_bytes();
            std::fs::write("/sys/bus/virtio/drivers/virtio_net/unbind", device)
        };
        remove().with_context(|| format!("remove the spare card {name}"))?;
    }
    Ok(())
}
