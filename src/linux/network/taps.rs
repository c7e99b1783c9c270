//! A microVM's end of the hop.
//!
//! Each interface of the guest's namespace is joined to a tap, and the guest's card behind that tap takes
//! its name, its MAC and its addresses.

use std::os::fd::OwnedFd;

use netlink_packet_route::address::{AddressAttribute, AddressFlags};
use netlink_packet_route::link::LinkAttribute::{Address, IfName, Mtu};

use super::format::Carried;
use super::layout::Layout;
use super::netlink::{Link, Netlink};
use super::redirect;
use base::error::{Context, Result, ensure};

/// The machine has no hotplug, and Docker adds interfaces only after `create` has booted it. So
/// every VM gets this many cards.
const CARDS: usize = 5;

const TAP_PREFIX: &str = "stockade";

/// By this address the guest tells its cards apart.
pub fn initial_mac(slot: usize) -> [u8; 6] {
    [0x02, b'S', b'T', b'K', 0, slot as u8]
}

/// Makes one tap for each card, in the caller's namespace. They vanish with it.
pub fn make() -> Result<Vec<OwnedFd>> {
    let make = |slot| sys::tap::create(&tap_name(slot)).context("make a tap with /dev/net/tun");
    (0..CARDS).map(make).collect()
}

fn tap_name(slot: usize) -> String {
    format!("{TAP_PREFIX}{slot}")
}

/// Hands the traffic of the caller's namespace to the taps, and returns what the guest has to repeat. Its
/// card `n` stands in for link `n`.
pub fn join() -> Result<Carried> {
    let netlink = Netlink::open()?;
    let layout = survey(&netlink)?;
    for (slot, end) in layout.links.iter().enumerate() {
        let tap = netlink.find(&tap_name(slot))?;
        let join = || {
            // A tap's own limit is 14 bytes below that of a veth.
            netlink.set_link(tap, [Mtu(65521.min(end.mtu))])?;
            netlink.raise(tap)?;
            redirect::add(&netlink, end.index, tap)?;
            redirect::add(&netlink, tap, end.index)
        };
        let name = &end.name;
        join()
            .with_context(|| format!("redirect {name} to the microVM with tc's u32 and mirred"))?;
    }
    Ok(Carried::of(&layout))
}

fn survey(netlink: &Netlink) -> Result<Layout> {
    let mut links = netlink.links()?;
    links.retain(|it| it.leads_out() && !it.name.starts_with(TAP_PREFIX));
    let count = links.len();
    ensure!(
        count <= CARDS,
        "the container has {count} network interfaces, and a microVM takes at most {CARDS}"
    );
    let mut layout = Layout::read(netlink, links)?;
    // There is no duplicate to wait for, and an address's own network comes with the other routes.
    let flags = AddressFlags::Nodad | AddressFlags::Noprefixroute;
    for address in &mut layout.addresses {
        address.attributes.push(AddressAttribute::Flags(flags));
    }
    Ok(layout)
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
            true => netlink.set_link(card.index, [IfName(tap_name(slot))]),
            false => unbind(&card.name),
        };
        freed.with_context(|| format!("set network card {slot} aside"))?;
        cards.push(card.index);
    }
    for (original, &card) in layout.links.iter().zip(&cards) {
        let Link { name, mac, mtu, .. } = original.clone();
        netlink
            .set_link(card, [IfName(name), Address(mac), Mtu(mtu)])
            .and_then(|()| netlink.raise(card))
            .with_context(|| format!("configure {}", original.name))?;
    }
    let slot_of = |index| layout.links.iter().position(|link| link.index == index);
    let card_of = |index| slot_of(index).map_or(0, |slot| cards[slot]);
    layout.repeat(&netlink, card_of)
}

fn unbind(card: &str) -> Result<()> {
    let device = std::fs::read_link(format!("/sys/class/net/{card}/device"))?;
    let device = device.file_name().unwrap_or_default().as_encoded_bytes();
    let unbind = "/sys/bus/virtio/drivers/virtio_net/unbind";
    Ok(std::fs::write(unbind, device)?)
}
