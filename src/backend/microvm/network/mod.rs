//! The guest takes over the interfaces, addresses and routes of the container's network namespace.
//!
//! Each interface is joined to a tap, and the guest's card behind that tap takes its name, its MAC
//! and its addresses. To the engine's bridge nothing has changed. Every function here works on the
//! caller's network namespace.

mod layout;
mod redirect;
pub mod resolver;

use std::os::fd::OwnedFd;

use crate::enforce::netlink::Netlink;
pub use layout::Layout;
use layout::Link;

use crate::error::{Context, Result};
use crate::sys;

/// The machine has no hotplug, and Docker adds interfaces only after `create` has booted it. So
/// every VM gets a card for this many, and one for the resolver.
const MAX_INTERFACES: usize = 4;
const CARDS: usize = MAX_INTERFACES + 1;

const ETHERNET_MTU: u32 = 1500;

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
    (0..CARDS).map(make).collect()
}

/// Hands the namespace's traffic to the taps, and returns what the guest has to repeat. With
/// `with_resolver`, the next card leads to Docker's resolver.
pub fn take_over(with_resolver: bool) -> Result<Layout> {
    let netlink = Netlink::open().context("open a routing socket")?;
    let mut layout = Layout::read(&netlink)?;
    let present = Link::all(&netlink)?;
    let raise_tap = |slot: usize, mtu: u32| -> Result<u32> {
        let tap = present
            .iter()
            .find(|tap| tap.name == format!("{TAP_PREFIX}{slot}"));
        let tap = tap.with_context(|| format!("tap {slot} is gone"))?.index;
        // A tap's own limit is 14 bytes below that of a veth.
        let raise = Link::raise(tap).with(libc::IFLA_MTU, mtu.min(65521).to_ne_bytes());
        netlink
            .change(libc::RTM_SETLINK, raise)
            .with_context(|| format!("bring up tap {slot}"))?;
        Ok(tap)
    };
    for (slot, link) in layout.links.iter().enumerate() {
        let tap = raise_tap(slot, link.mtu)?;
        let mut inward = redirect::FOR_RESOLVER
            .iter()
            .filter(|_| with_resolver)
            .chain([&redirect::EVERYTHING]);
        redirect::remove(&netlink, link.index)
            .and_then(|()| inward.try_for_each(|rule| rule.add(&netlink, link.index, tap)))
            .and_then(|()| redirect::EVERYTHING.add(&netlink, tap, link.index))
            .with_context(|| {
                format!(
                    "redirect {} to the microVM with tc's u32 and mirred",
                    link.name
                )
            })?;
    }
    if with_resolver && !layout.links.is_empty() {
        let tap = raise_tap(layout.links.len(), ETHERNET_MTU)?;
        let address = resolver::address(tap, *resolver::HOST.ip());
        netlink
            .create(libc::RTM_NEWADDR, address)
            .context("give the resolver's tap its address")?;
        resolver::serve_on_host()?;
        layout.add_resolver(tap);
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
