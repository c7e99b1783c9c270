//! The routed hop: a guest gets a namespace of its own, and the pod's namespace routes for it.
//!
//! A guest writes raw frames, which only routing shows to netfilter. For each of the pod's interfaces it
//! gets one with the same name and addresses, and no packet is rewritten on its way. The pod's namespace
//! keeps those addresses too, for the gateway and the engine: flows that begin there are marked as its
//! own, and whatever else arrives is routed to the guest ahead of the local table.

mod table;

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

use ipnet::IpNet;
use netlink_packet_route::address::AddressScope;
use netlink_packet_route::link::LinkAttribute::{Address, IfName, LinkInfo, Mtu, NetNsFd};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkInfo as Info};
use netlink_packet_route::route::{RouteAttribute::Oif, RouteMessage};
use serde::{Deserialize, Serialize};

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
pub struct Hop(pub Handle);

impl Hop {
    pub fn begin() -> Result<Self> {
        new_namespace().map(Self)
    }

    /// Joins the guest's namespace to the caller's, once the engine has set that up. Returns whether the guest
    /// has a network. `save` is called before the first change.
    pub fn connect(
        &self,
        asks_docker: bool,
        save: impl FnOnce(&Saved) -> Result<()>,
    ) -> Result<bool> {
        let outer = Netlink::open()?;
        let inner = Netlink::open_in(&self.0)?;
        let procfs = Procfs::open()?;
        let all = outer.links()?;
        if all.iter().any(|it| it.name.starts_with(HOP)) {
            bail!("another guest has taken over this network namespace");
        }
        let mut interfaces = survey(&outer, all)?;
        if interfaces.is_empty() {
            if !filter::has_gateway()? {
                return Ok(false);
            }
            interfaces.push(Interface::to_gateway()?);
        }
        let mut addresses = interfaces.iter().flat_map(|it| &it.addresses);
        let has_ipv6 = addresses.clone().any(|it| it.addr().is_ipv6());
        let ipv4 = addresses.find(|it| it.addr().is_ipv4()).map(IpNet::addr);
        // The gateway's stand-ins and `kubectl port-forward` need an IPv4 address.
        if ipv4.is_none() {
            interfaces[0].addresses.push(OWN[0].into());
        }

        let saved = Saved::read(has_ipv6).context("read the pod's sysctls")?;
        save(&saved)?;
        Nftables::open()?.load(&table(ipv4.unwrap_or(OWN[0])))?;
        for (path, _) in &saved.sysctls {
            procfs.write(path, "1")?;
        }
        for (number, interface) in interfaces.iter().enumerate() {
            let joined = interface.join(&format!("{HOP}{number}"), self, [&outer, &inner], &procfs);
            joined.with_context(|| format!("route {} to the guest", interface.link.name))?;
        }
        // A packet that has no route in the pod ends at the gateway, or is refused by the pod's namespace.
        for interface in &interfaces {
            let index = inner.find(&interface.link.name)?;
            for address in &interface.addresses {
                let to = routing::anywhere(address.addr());
                if !interfaces.iter().any(|it| it.routes.contains(&to)) {
                    add_guest_route(&inner, to, index)?;
                }
            }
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
        Ok(true)
    }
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

/// One of the engine's interfaces.
#[derive(Default)]
struct Interface {
    link: Link,
    addresses: Vec<IpNet>,
    /// The destinations that are reached through the interface.
    routes: Vec<IpNet>,
}

/// The engine's interfaces that have a global address.
fn survey(netlink: &Netlink, mut links: Vec<Link>) -> Result<Vec<Interface>> {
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
        (!addresses.is_empty()).then_some(Interface {
            link,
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

/// Of two interfaces that lead to one destination, the first is kept.
fn add_guest_route(inner: &Netlink, to: IpNet, index: u32) -> Result<()> {
    let route = routing::route(libc::RT_TABLE_MAIN, to, index, Some(router(to.addr())));
    let added = inner.create_new(libc::RTM_NEWROUTE, &route);
    unless(&[libc::EEXIST], added).with_context(|| format!("add a route to {to}"))?;
    Ok(())
}

impl Interface {
    /// Stands in for an engine's interface where the gateway is the only way out.
    fn to_gateway() -> Result<Self> {
        let mut interface = Self::default();
        interface.link.name = "eth0".into();
        interface.link.mtu = 65_520;
        interface.addresses = Vec::from_iter(filter::has_ipv6()?.then(|| OWN[1].into()));
        Ok(interface)
    }

    /// Makes a veth pair. Its near end is `name` in the pod's namespace, and its far end copies this interface.
    fn join(
        &self,
        name: &str,
        hop: &Hop,
        [outer, inner]: [&Netlink; 2],
        procfs: &Procfs,
    ) -> Result<()> {
        let mac = self.link.mac[..].try_into().unwrap_or(GUEST_MAC);
        let end = |name: &str, mac: [u8; 6], more| {
            let common = [IfName(name.into()), Address(mac.into()), Mtu(self.link.mtu)];
            link(0, Vec::from_iter(common.into_iter().chain([more])))
        };
        let far = end(&self.link.name, mac, NetNsFd(hop.0.as_fd().as_raw_fd()));
        let peer = Info::Data(InfoData::Veth(InfoVeth::Peer(far)));
        let veth = LinkInfo(vec![Info::Kind(InfoKind::Veth), peer]);
        let added = outer.create(libc::RTM_NEWLINK, &end(name, ROUTER_MAC, veth));
        added.context("add a veth pair")?;
        let (near, far) = (outer.find(name)?, inner.find(&self.link.name)?);
        procfs.write(&format!("sys/net/ipv4/conf/{name}/accept_local"), "1")?;
        procfs.write(&format!("sys/net/ipv4/conf/{name}/route_localnet"), "1")?;
        procfs.write(&format!("sys/net/ipv4/conf/{name}/rp_filter"), "2")?;
        if self.addresses.iter().any(|it| it.addr().is_ipv6()) {
            procfs.write(&format!("sys/net/ipv6/conf/{name}/disable_ipv6"), "0")?;
        }
        outer.raise(near)?;
        inner.raise(far)?;
        outer.add_address(near, IpAddr::V4(ROUTER).into(), AddressScope::Link)?;
        // Neither end may ask for the other's MAC, because the pod's namespace takes the guest's address for its own.
        for &network in &self.addresses {
            let own = network.addr();
            outer.add_neighbour(near, own, &mac)?;
            outer.add_route(GUEST_ROUTES, own.into(), near)?;
            inner.add_address(far, network, AddressScope::Universe)?;
            let added = inner.add_neighbour(far, router(own), &ROUTER_MAC);
            unless(&[libc::EEXIST], added)?;
        }
        let add_route = |&to| add_guest_route(inner, to, far);
        self.routes.iter().try_for_each(add_route)
    }
}
