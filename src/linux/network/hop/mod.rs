//! The routed hop: a guest gets a namespace of its own, and the pod's namespace routes for it.
//!
//! A guest writes raw frames, which only routing shows to netfilter. For each of the pod's interfaces it
//! gets one with the same name and addresses, and no packet is rewritten on its way. The pod's namespace
//! keeps those addresses too, for the gateway and the engine: flows that begin there are marked as its
//! own, and whatever else arrives is routed to the guest ahead of the local table.

pub mod cards;
mod table;

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

use ipnet::IpNet;
use netlink_packet_route::address::AddressScope;
use netlink_packet_route::link::LinkAttribute::{Address, IfName, LinkInfo, Mtu, NetNsFd};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkInfo as Info};
use netlink_packet_route::route::{RouteAttribute::Oif, RouteMessage};
use serde::{Deserialize, Serialize};

use self::cards::Card;
pub(super) use self::table::TO_GUEST;
use self::table::{ROUTER, TABLE, table};
use super::dns::{self, DnsRelay};
use super::filter::{self, HOP, OURS, OWN};
use super::layout::Layout;
use super::native::new_namespace;
use super::netlink::{Link, Netlink, link};
use super::nftables::Nftables;
use super::routing::{self, RoutingRule};
use crate::enforce::namespaces::{Handle, inode_of};
use crate::enforce::procfs::Procfs;
use crate::host;
use base::error::{Context, Result, bail, unless};
use bundle::NamespaceKind;

const GUEST_ROUTES: u8 = 84;
const GUEST_FIRST: RoutingRule = RoutingRule::new(1, Some(TO_GUEST), Some(GUEST_ROUTES));
/// The kernel's own rule for the local table, and the rule that replaces it behind `GUEST_FIRST`.
const LOCAL_FIRST: RoutingRule = RoutingRule::new(0, None, Some(libc::RT_TABLE_LOCAL));
const LOCAL_LATER: RoutingRule = RoutingRule::new(2, None, Some(libc::RT_TABLE_LOCAL));

const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x53);
const ROUTER_MAC: [u8; 6] = [0x02, b'S', b'T', b'K', 1, 1];
/// For an interface that has no Ethernet address of its own.
const GUEST_MAC: [u8; 6] = [0x02, b'S', b'T', b'K', 1, 2];
const LARGEST_MTU: u32 = 65_520;

/// The earlier values of what the hop changes in the pod's namespace.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    pub namespace: Option<u64>,
    sysctls: Vec<(String, String)>,
}

impl Saved {
    /// Reads the sysctls that the hop turns on.
    fn read(has_ipv6: bool) -> Result<Self> {
        let mut names = vec!["ipv4/ip_forward", "ipv4/icmp_errors_use_inbound_ifaddr"];
        names.extend(has_ipv6.then_some("ipv6/conf/all/forwarding"));
        let mut sysctls = Vec::new();
        for name in names {
            let value = std::fs::read_to_string(format!("/proc/sys/net/{name}"))?;
            sysctls.push((format!("sys/net/{name}"), value));
        }
        Ok(Self {
            version: 1,
            namespace: inode_of("self", NamespaceKind::Network),
            sysctls,
        })
    }
}

/// The guest's namespace.
pub struct Hop {
    pub namespace: Handle,
    /// For each of gVisor's blank cards, the name of its other end, which is down until it is connected.
    pub parked: Vec<String>,
    /// The namespace that those are in, if it is a spare guest's.
    pub parking: Option<Handle>,
}

impl Hop {
    /// The other ends of the `blank_cards` go into the caller's namespace. Moving them there later would be slow.
    pub fn begin(blank_cards: usize) -> Result<Self> {
        let mut hop = Self {
            namespace: new_namespace()?,
            parked: Vec::new(),
            parking: None,
        };
        for slot in 0..blank_cards {
            hop.park(slot).context("make a network card for gVisor")?;
        }
        Ok(hop)
    }

    fn park(&mut self, slot: usize) -> Result<()> {
        let (outer, inner) = (Netlink::open()?, Netlink::open_in(&self.namespace)?);
        // Those of an earlier guest may still be there.
        let name = format!("{OURS}{:06x}", u32::from_ne_bytes(host::random()?) >> 8);
        let card = Card {
            name: cards::blank(slot),
            mac: GUEST_MAC,
            mtu: LARGEST_MTU,
            ..Card::default()
        };
        self.add_pair(&outer, &name, &card)?;
        let far = inner.find(&card.name)?;
        inner.raise(far)?;
        inner.add_address(far, cards::PLACEHOLDER.into(), AddressScope::Universe)?;
        inner.add_neighbour(far, ROUTER.into(), &ROUTER_MAC)?;
        // The kernel may have no IPv6.
        let absent = [libc::EAFNOSUPPORT, libc::EOPNOTSUPP, libc::EINVAL];
        unless(
            &absent,
            inner.add_neighbour(far, ROUTER_V6.into(), &ROUTER_MAC),
        )?;
        self.parked.push(name);
        Ok(())
    }

    /// Makes a veth pair. Its near end is `name` in the pod's namespace, and its far end is the card.
    fn add_pair(&self, outer: &Netlink, name: &str, card: &Card) -> Result<()> {
        let end = |name: &str, mac: [u8; 6], more| {
            let common = [IfName(name.into()), Address(mac.into()), Mtu(card.mtu)];
            link(0, Vec::from_iter(common.into_iter().chain([more])))
        };
        let far = end(
            &card.name,
            card.mac,
            NetNsFd(self.namespace.as_fd().as_raw_fd()),
        );
        let peer = Info::Data(InfoData::Veth(InfoVeth::Peer(far)));
        let veth = LinkInfo(vec![Info::Kind(InfoKind::Veth), peer]);
        let added = outer.create(libc::RTM_NEWLINK, &end(name, ROUTER_MAC, veth));
        added.context("add a veth pair")
    }

    /// Joins the guest's namespace to the caller's, once the engine has set that up. Returns the guest's interfaces,
    /// which its namespace has too unless it has blank cards. `save` is called before the first change.
    pub fn connect(
        &self,
        asks_docker: bool,
        forwarder: Option<u16>,
        save: impl FnOnce(&Saved) -> Result<()>,
    ) -> Result<Vec<Card>> {
        let outer = Netlink::open()?;
        let procfs = Procfs::open()?;
        let all = outer.links()?;
        if all.iter().any(|it| it.name.starts_with(HOP)) {
            bail!("another guest has taken over this network namespace");
        }
        let mut cards = survey(&outer, all)?;
        if cards.is_empty() {
            if !filter::has_gateway()? {
                return Ok(cards);
            }
            cards.push(to_gateway()?);
        }
        let mut addresses = cards.iter().flat_map(|it| &it.addresses);
        let has_ipv6 = addresses.clone().any(|it| it.addr().is_ipv6());
        let ipv4 = addresses.find(|it| it.addr().is_ipv4()).map(IpNet::addr);
        // The gateway's stand-ins and `kubectl port-forward` need an IPv4 address.
        if ipv4.is_none() {
            cards[0].addresses.push(OWN[0].into());
        }
        // A packet that has no route in the pod ends at the gateway, or is refused by the pod's namespace.
        for slot in 0..cards.len() {
            for address in cards[slot].addresses.clone() {
                let to = routing::anywhere(address.addr());
                if !cards.iter().any(|it| it.routes.contains(&to)) {
                    cards[slot].routes.push(to);
                }
            }
        }

        let saved = Saved::read(has_ipv6).context("read the pod's sysctls")?;
        save(&saved)?;
        Nftables::open()?.load(&table(ipv4.unwrap_or(OWN[0]), forwarder))?;
        for (path, _) in &saved.sysctls {
            procfs.write(path, "1")?;
        }
        for (slot, card) in cards.iter().enumerate() {
            let joined = self.join(slot, card, &outer, &procfs);
            joined.with_context(|| format!("route {} to the guest", card.name))?;
        }
        GUEST_FIRST.add(&outer)?;
        LOCAL_LATER.add(&outer)?;
        LOCAL_FIRST.remove(&outer)?;
        // Behind a filter, the gateway answers at the relay's address.
        if asks_docker && filter::find()?.is_none() {
            let near = outer.find(&format!("{HOP}0"))?;
            let relay = IpAddr::V4(*dns::RELAY.ip());
            let added = outer.add_address(near, relay.into(), AddressScope::Link);
            added.context("give the DNS relay its address")?;
            DnsRelay::spawn(dns::RELAY, dns::RESOLVER)?;
        }
        Ok(cards)
    }

    fn join(&self, slot: usize, card: &Card, outer: &Netlink, procfs: &Procfs) -> Result<()> {
        let name = &format!("{HOP}{slot}");
        if self.parked.is_empty() {
            self.add_pair(outer, name, card)?;
            furnish(&Netlink::open_in(&self.namespace)?, card)?;
        } else {
            let parked = self
                .parked
                .get(slot)
                .context("the guest has too few cards")?;
            let parking = self.parking.as_ref().map(Netlink::open_in).transpose()?;
            let (there, here) = (parking.as_ref().unwrap_or(outer), own_network()?);
            let place = NetNsFd(here.as_fd().as_raw_fd());
            there.set_link(
                there.find(parked)?,
                [place, IfName(name.into()), Mtu(card.mtu)],
            )?;
        }
        let near = outer.find(name)?;
        procfs.write(&format!("sys/net/ipv4/conf/{name}/accept_local"), "1")?;
        procfs.write(&format!("sys/net/ipv4/conf/{name}/route_localnet"), "1")?;
        procfs.write(&format!("sys/net/ipv4/conf/{name}/rp_filter"), "2")?;
        if card.addresses.iter().any(|it| it.addr().is_ipv6()) {
            procfs.write(&format!("sys/net/ipv6/conf/{name}/disable_ipv6"), "0")?;
        }
        outer.raise(near)?;
        outer.add_address(near, IpAddr::V4(ROUTER).into(), AddressScope::Link)?;
        // Neither end may ask for the other's MAC, because the pod's namespace takes the guest's address for its own.
        for own in card.addresses.iter().map(IpNet::addr) {
            outer.add_neighbour(near, own, &card.mac)?;
            outer.add_route(GUEST_ROUTES, own.into(), near)?;
        }
        Ok(())
    }
}

pub fn own_network() -> Result<Handle> {
    Handle::open(NamespaceKind::Network, "/proc/self/ns/net".as_ref())
}

/// How many interfaces a guest would get in the caller's network namespace, if it has no gateway.
pub fn count_interfaces() -> Result<usize> {
    let netlink = Netlink::open()?;
    Ok(survey(&netlink, netlink.links()?)?.len())
}

/// Whether the caller's network namespace has more than a loopback interface.
pub fn has_network() -> Result<bool> {
    Ok(Netlink::open()?.links()?.iter().any(Link::leads_out))
}

/// Whether the caller's network namespace routes for a guest.
pub fn has_guest() -> Result<bool> {
    Ok(Netlink::open()?.index_of(&format!("{HOP}0"))?.is_some())
}

/// Leaves the caller's network namespace as it was found, however far [`Hop::connect`] got.
pub fn give_back(saved: &Saved) -> Result<()> {
    let (netlink, procfs) = (Netlink::open()?, Procfs::open()?);
    for link in netlink.links()? {
        if link.name.starts_with(HOP) {
            unless(&[libc::ENODEV], netlink.remove_link(link.index))?;
        }
    }
    LOCAL_FIRST.add(&netlink)?;
    LOCAL_LATER.remove(&netlink)?;
    GUEST_FIRST.remove(&netlink)?;
    for (path, value) in &saved.sysctls {
        procfs.write(path, value)?;
    }
    Nftables::open()?.remove(TABLE)
}

/// The engine's interfaces that have a global address.
fn survey(netlink: &Netlink, mut links: Vec<Link>) -> Result<Vec<Card>> {
    links.retain(|it| it.leads_out() && !it.name.starts_with(OURS));
    let layout = Layout::read(netlink, links)?;
    let interface = |link: Link| {
        let own = layout.addresses.iter().filter(|it| {
            it.header.index == link.index && it.header.scope == AddressScope::Universe
        });
        let addresses = Vec::from_iter(own.filter_map(routing::network));
        let has_family = |is_ipv4| addresses.iter().any(|it| it.addr().is_ipv4() == is_ipv4);
        let is_through = |it: &&RouteMessage| it.attributes.contains(&Oif(link.index));
        let through = layout.routes.iter().filter(is_through);
        let mut routes = Vec::from_iter(through.filter_map(routing::destination));
        routes.retain(|to| has_family(to.addr().is_ipv4()) && !routing::is_link_local_v6(to));
        (!addresses.is_empty()).then_some(Card {
            mac: link.mac[..].try_into().unwrap_or(GUEST_MAC),
            name: link.name,
            mtu: link.mtu,
            addresses,
            routes,
        })
    };
    Ok(layout.links.into_iter().filter_map(interface).collect())
}

/// The address of the guest's router, in the family of `like`.
fn router(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => ROUTER.into(),
        IpAddr::V6(_) => ROUTER_V6.into(),
    }
}

/// Stands in for an engine's interface where the gateway is the only way out.
fn to_gateway() -> Result<Card> {
    Ok(Card {
        name: "eth0".into(),
        mac: GUEST_MAC,
        mtu: LARGEST_MTU,
        addresses: Vec::from_iter(filter::has_ipv6()?.then(|| OWN[1].into())),
        routes: Vec::new(),
    })
}

/// Sets a card up in the guest's namespace. Of two that lead to one destination, the first is kept.
fn furnish(inner: &Netlink, card: &Card) -> Result<()> {
    let far = inner.find(&card.name)?;
    inner.raise(far)?;
    for &network in &card.addresses {
        inner.add_address(far, network, AddressScope::Universe)?;
        let added = inner.add_neighbour(far, router(network.addr()), &ROUTER_MAC);
        unless(&[libc::EEXIST], added)?;
    }
    for &to in &card.routes {
        let route = routing::route(libc::RT_TABLE_MAIN, to, far, Some(router(to.addr())));
        let added = inner.create_new(libc::RTM_NEWROUTE, &route);
        unless(&[libc::EEXIST], added).with_context(|| format!("add a route to {to}"))?;
    }
    Ok(())
}
