//! A microVM takes over the interfaces, addresses and routes of the container's network namespace.
//!
//! Each interface is joined to a tap, and the guest's card behind that tap takes its name, its MAC
//! and its addresses. To the engine's bridge nothing has changed.
//!
//! Docker 28 writes its resolver's address into `resolv.conf` only after `create` has mounted the file. So
//! the file is left alone, and the address is made to work: a relay in the guest passes queries over a
//! card of their own to a relay on the host.

use std::os::fd::OwnedFd;

use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressScope};
use netlink_packet_route::link::LinkAttribute::{Address, IfName, Mtu};

use super::dns::{self, DnsRelay};
use super::format::Carried;
use super::layout::Layout;
use super::netlink::{Link, Netlink, link, pair_address};
use super::redirect;
use crate::enforce::namespaces::Handle;
use crate::error::{Context, Result, ensure, unless};
use crate::{log, sys};

/// The machine has no hotplug, and Docker adds interfaces only after `create` has booted it. So
/// every VM gets a card for this many, and one for the resolver.
const MAX_INTERFACES: usize = 4;
const CARDS: usize = MAX_INTERFACES + 1;

const TAP_PREFIX: &str = "stockade";

/// By this address the guest tells its cards apart.
pub fn initial_mac(slot: usize) -> [u8; 6] {
    [0x02, b'S', b'T', b'K', 0, slot as u8]
}

/// Makes one tap for each card, in the caller's namespace. They vanish with their descriptors, or with
/// the namespace if that `ends_with_vm`.
pub fn make(ends_with_vm: bool) -> Result<Vec<OwnedFd>> {
    let make = |slot| {
        let made = sys::tap::create(&tap_name(slot)).and_then(|tap| match ends_with_vm {
            true => sys::tap::leave_to_namespace(tap),
            false => Ok(tap),
        });
        let tap = unless(&[libc::EBUSY], made).context("make a tap with /dev/net/tun")?;
        tap.context("another microVM has taken over this network namespace")
    };
    (0..CARDS).map(make).collect()
}

fn tap_name(slot: usize) -> String {
    format!("{TAP_PREFIX}{slot}")
}

/// Hands the traffic of the caller's namespace to the taps, and returns what the guest has to repeat, if
/// anything. Its card `n` stands in for link `n`. With `with_resolver`, the last leads to Docker's resolver.
pub fn take_over(with_resolver: bool) -> Result<Option<Carried>> {
    let netlink = Netlink::open()?;
    let mut layout = survey(&netlink)?;
    for (
        slot,
        Link {
            index, name, mtu, ..
        },
    ) in layout.links.iter().enumerate()
    {
        let tap = netlink.find(&tap_name(slot))?.index;
        let inward = redirect::FOR_RESOLVER.iter().filter(|_| with_resolver);
        let join = || {
            // A tap's own limit is 14 bytes below that of a veth.
            netlink.change(libc::RTM_SETLINK, &link(tap, [Mtu(65521.min(*mtu))]))?;
            netlink.raise(tap)?;
            redirect::remove(&netlink, *index)?;
            inward
                .chain([&redirect::EVERYTHING])
                .try_for_each(|rule| rule.add(&netlink, *index, tap))?;
            redirect::EVERYTHING.add(&netlink, tap, *index)
        };
        join()
            .with_context(|| format!("redirect {name} to the microVM with tc's u32 and mirred"))?;
    }
    if layout.links.is_empty() {
        return Ok(None);
    }
    if with_resolver {
        let slot = layout.links.len();
        let tap = netlink.find(&tap_name(slot))?;
        let end = |address| pair_address(tap.index, address, AddressScope::Link);
        let raised = netlink
            .raise(tap.index)
            .and_then(|()| netlink.create(libc::RTM_NEWADDR, &end(*dns::RELAY.ip())));
        raised.context("give the resolver's tap its address")?;
        DnsRelay::spawn(dns::RELAY, dns::RESOLVER)?;
        layout.addresses.push(end(dns::GUEST));
        let (name, mac) = ("resolver".into(), initial_mac(slot).into());
        layout.links.push(Link { name, mac, ..tap });
    }
    Ok(Some(Carried::of(&layout)))
}

fn survey(netlink: &Netlink) -> Result<Layout> {
    let mut links = netlink.links()?;
    links.retain(|it| {
        it.up && it.hardware != libc::ARPHRD_LOOPBACK && !it.name.starts_with(TAP_PREFIX)
    });
    for Link { hardware, name, .. } in &links {
        ensure!(
            *hardware == libc::ARPHRD_ETHER,
            "interface {name} is not Ethernet, so a microVM can't take it over"
        );
    }
    let count = links.len();
    ensure!(
        count <= MAX_INTERFACES,
        "the container has {count} network interfaces, and a microVM takes at most {MAX_INTERFACES}"
    );
    let mut layout = Layout::read(netlink, links)?;
    if layout.routes_left_out > 0 {
        log::warn(
            "the microVM leaves out a route: it takes unicast routes of the main table, with one next hop",
        );
    }
    // The host has held each address until now, so there is no duplicate to wait for. Its prefix route
    // comes with the other routes, unless the engine deleted it, as point-to-point plugins do.
    let flags = AddressFlags::Nodad | AddressFlags::Noprefixroute;
    for address in &mut layout.addresses {
        address.attributes.push(AddressAttribute::Flags(flags));
    }
    Ok(layout)
}

/// Undoes [`take_over`] in a namespace that outlives its VM.
pub fn give_back(namespace: &Handle) -> Result<()> {
    let netlink = Netlink::open_in(namespace)?;
    let links = netlink.links()?;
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

/// In the guest: repeats the layout, and removes the cards that it has no use for.
pub fn configure(carried: Carried) -> Result<()> {
    let (netlink, layout) = (Netlink::open()?, carried.layout()?);
    let (present, mut cards) = (netlink.links()?, Vec::new());
    for slot in 0..CARDS {
        let card = present.iter().find(|link| link.mac == initial_mac(slot));
        let card = card.with_context(|| format!("network card {slot} is missing"))?;
        // The kernel's names for the cards are the very ones that engines choose.
        let freed = match slot < layout.links.len() {
            true => netlink.change(
                libc::RTM_SETLINK,
                &link(card.index, [IfName(tap_name(slot))]),
            ),
            false => unbind(&card.name),
        };
        freed.with_context(|| format!("set network card {slot} aside"))?;
        cards.push(card.index);
    }
    for (original, &card) in layout.links.iter().zip(&cards) {
        let Link { name, mac, mtu, .. } = original.clone();
        let named = netlink.change(
            libc::RTM_SETLINK,
            &link(card, [IfName(name), Address(mac), Mtu(mtu)]),
        );
        named
            .and_then(|()| netlink.raise(card))
            .with_context(|| format!("configure {}", original.name))?;
    }
    let slot_of = |index| layout.links.iter().position(|link| link.index == index);
    layout.repeat(&netlink, |index| {
        slot_of(index).map_or(0, |slot| cards[slot])
    })
}

fn unbind(card: &str) -> Result<()> {
    let device = std::fs::read_link(format!("/sys/class/net/{card}/device"))?;
    let device = device.file_name().unwrap_or_default().as_encoded_bytes();
    Ok(std::fs::write(
        "/sys/bus/virtio/drivers/virtio_net/unbind",
        device,
    )?)
}
