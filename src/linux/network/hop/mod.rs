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
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use serde::{Deserialize, Serialize};

pub(super) use self::table::TO_GUEST;
use self::table::{NEAR, TABLE, table};
use super::dns::{self, DnsRelay};
use super::filter::{self, HOP, OURS, OWN};
use super::layout::Layout;
use super::native::new_namespace;
use super::netlink::{Link, Netlink, link};
use super::nftables::Nftables;
use super::routing::{self, Steer};
use crate::enforce::namespaces::{Handle, inode_of};
use crate::enforce::procfs::Procfs;
use base::error::{Context, Result, ensure, unless};
use bundle::NamespaceKind;

const GUEST_ROUTES: u8 = 84;
const STEER_TO_GUEST: Steer = Steer {
    priority: 1,
    mark: Some(TO_GUEST),
    table: Some(GUEST_ROUTES),
};
const LOCAL_FIRST: Steer = Steer {
    priority: 0,
    mark: None,
    table: Some(libc::RT_TABLE_LOCAL),
};
const LOCAL_LATER: Steer = Steer {
    priority: 2,
    ..LOCAL_FIRST
};

const NEAR_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x53);
const NEAR_MAC: [u8; 6] = [0x02, b'S', b'T', b'K', 1, 1];
const FAR_MAC: [u8; 6] = [0x02, b'S', b'T', b'K', 1, 2];

/// What the hop changes in the pod's namespace, and can't derive again.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    pub namespace: Option<u64>,
    sysctls: Vec<(String, String)>,
}

/// The guest's namespace.
pub struct Hop(pub Handle);

impl Hop {
    pub fn begin() -> Result<Self> {
        new_namespace().map(Self)
    }

    /// Joins it to the caller's namespace, once the engine has set that up. Returns whether the guest has a
    /// network. `save` is called before the first change.
    pub fn connect(
        &self,
        asks_docker: bool,
        save: impl FnOnce(&Saved) -> Result<()>,
    ) -> Result<bool> {
        let outer = Netlink::open()?;
        let inner = Netlink::open_in(&self.0)?;
        let procfs = Procfs::open()?;
        let all = outer.links()?;
        ensure!(
            !all.iter().any(|it| it.name.starts_with(HOP)),
            "another guest has taken over this network namespace"
        );
        let mut interfaces = survey(&outer, all)?;
        if interfaces.is_empty() {
            if !filter::has_gateway()? {
                return Ok(false);
            }
            let link = Link {
                name: "eth0".into(),
                mtu: 65_520,
                ..Link::default()
            };
            interfaces.push(Interface {
                link,
                addresses: Vec::from_iter(filter::has_ipv6()?.then(|| OWN[1].into())),
                routes: Vec::new(),
            });
        }
        let addresses = |it: &[Interface]| {
            Vec::from_iter(it.iter().flat_map(|it| &it.addresses).map(IpNet::addr))
        };
        // The gateway's stand-ins and `kubectl port-forward` need an IPv4 address.
        if !addresses(&interfaces).iter().any(IpAddr::is_ipv4) {
            interfaces[0].addresses.push(OWN[0].into());
        }
        let has_ipv6 = addresses(&interfaces).iter().any(IpAddr::is_ipv6);
        let first = addresses(&interfaces)
            .into_iter()
            .find(IpAddr::is_ipv4)
            .context("the guest has no address")?;

        let mut switches = vec!["ipv4/ip_forward", "ipv4/icmp_errors_use_inbound_ifaddr"];
        switches.extend(has_ipv6.then_some("ipv6/conf/all/forwarding"));
        let read = |name: &&str| {
            Ok((
                format!("sys/net/{name}"),
                std::fs::read_to_string(format!("/proc/sys/net/{name}"))?,
            ))
        };
        let sysctls = switches
            .iter()
            .map(read)
            .collect::<Result<Vec<_>>>()
            .context("read the pod's sysctls")?;
        let saved = Saved {
            version: 1,
            namespace: inode_of("self", NamespaceKind::Network),
            sysctls,
        };
        save(&saved)?;
        Nftables::open()?.load(&table(first))?;
        saved
            .sysctls
            .iter()
            .try_for_each(|(path, _)| procfs.write(path, "1"))?;
        for (number, interface) in interfaces.iter().enumerate() {
            let joined = interface.join(&format!("{HOP}{number}"), self, [&outer, &inner], &procfs);
            joined.with_context(|| format!("route {} to the guest", interface.link.name))?;
        }
        // What has no route ends at the gateway, or is refused by the pod's namespace.
        for interface in &interfaces {
            let index = inner.find(&interface.link.name)?.index;
            for to in interface
                .addresses
                .iter()
                .map(|it| routing::anywhere(it.addr()))
            {
                if !interfaces.iter().any(|it| it.routes.contains(&to)) {
                    add_guest_route(&inner, to, index)?;
                }
            }
        }
        STEER_TO_GUEST.add(&outer)?;
        LOCAL_LATER.add(&outer)?;
        LOCAL_FIRST.remove(&outer)?;
        // Behind a filter, the gateway answers at the relay's address.
        if asks_docker && filter::find()?.is_none() {
            let near = outer.find(&format!("{HOP}0"))?;
            let relay = IpAddr::V4(*dns::RELAY.ip());
            let address = routing::address(near.index, relay.into(), AddressScope::Link);
            outer
                .create(libc::RTM_NEWADDR, &address)
                .context("give the DNS relay its address")?;
            DnsRelay::spawn(dns::RELAY, dns::RESOLVER)?;
        }
        Ok(true)
    }
}

/// Whether the caller's network namespace has more than a loopback interface.
pub fn has_network() -> Result<bool> {
    let is_way_out = |it: &Link| it.up && it.hardware != libc::ARPHRD_LOOPBACK;
    Ok(Netlink::open()?.links()?.iter().any(is_way_out))
}

/// Whether the caller's network namespace routes for a guest.
pub fn has_guest() -> Result<bool> {
    Ok(Netlink::open()?.index_of(&format!("{HOP}0"))?.is_some())
}

/// Leaves the caller's network namespace as it was found, however far [`Hop::connect`] got.
pub fn give_back(saved: &Saved) -> Result<()> {
    let (netlink, procfs) = (Netlink::open()?, Procfs::open()?);
    for end in netlink
        .links()?
        .iter()
        .filter(|it| it.name.starts_with(HOP))
    {
        unless(
            &[libc::ENODEV],
            netlink.change(libc::RTM_DELLINK, &link(end.index, [])),
        )?;
    }
    LOCAL_FIRST.add(&netlink)?;
    [LOCAL_LATER, STEER_TO_GUEST]
        .into_iter()
        .try_for_each(|it| it.remove(&netlink))?;
    saved
        .sysctls
        .iter()
        .try_for_each(|(path, value)| procfs.write(path, value))?;
    Nftables::open()?.remove(TABLE)
}

/// One of the engine's interfaces.
struct Interface {
    link: Link,
    addresses: Vec<IpNet>,
    /// The destinations that are reached through it.
    routes: Vec<IpNet>,
}

fn survey(netlink: &Netlink, mut links: Vec<Link>) -> Result<Vec<Interface>> {
    links.retain(|it| it.up && it.hardware != libc::ARPHRD_LOOPBACK && !it.name.starts_with(OURS));
    let mut layout = Layout::read(netlink, links)?;
    layout
        .addresses
        .retain(|it| it.header.scope == AddressScope::Universe);
    let mut interfaces = Vec::new();
    for link in layout.links {
        let held = layout.addresses.iter().filter_map(routing::held);
        let addresses = Vec::from_iter(
            held.filter(|(_, index)| *index == link.index)
                .map(|(it, _)| it),
        );
        let routes = layout
            .routes
            .iter()
            .filter(|it| it.attributes.contains(&RouteAttribute::Oif(link.index)));
        let has_family = |to: &IpNet| {
            addresses
                .iter()
                .any(|it| it.addr().is_ipv4() == to.addr().is_ipv4())
        };
        let is_links_own =
            |to: &IpNet| matches!(to.addr(), IpAddr::V6(it) if it.is_unicast_link_local());
        let routes = routes
            .filter_map(destination)
            .filter(|to| has_family(to) && !is_links_own(to))
            .collect();
        interfaces.extend((!addresses.is_empty()).then_some(Interface {
            link,
            addresses,
            routes,
        }));
    }
    Ok(interfaces)
}

fn destination(route: &RouteMessage) -> Option<IpNet> {
    let given = route.attributes.iter().find_map(|it| match it {
        RouteAttribute::Destination(RouteAddress::Inet(it)) => Some(IpAddr::V4(*it)),
        RouteAttribute::Destination(RouteAddress::Inet6(it)) => Some(IpAddr::V6(*it)),
        _ => None,
    });
    let like = OWN
        .into_iter()
        .find(|it| routing::family(*it) == route.header.address_family)?;
    IpNet::new(
        given.unwrap_or(like),
        route.header.destination_prefix_length,
    )
    .ok()
    .map(|it| it.trunc())
}

fn router(like: IpAddr) -> IpAddr {
    if like.is_ipv4() {
        NEAR.into()
    } else {
        NEAR_V6.into()
    }
}

/// Of two interfaces that lead to one destination, the first is kept.
fn add_guest_route(inner: &Netlink, to: IpNet, index: u32) -> Result<()> {
    let route = routing::route(libc::RT_TABLE_MAIN, to, index, Some(router(to.addr())));
    unless(
        &[libc::EEXIST],
        inner.create_new(libc::RTM_NEWROUTE, &route),
    )
    .map(drop)
    .with_context(|| format!("add a route to {to}"))
}

impl Interface {
    /// Neither end ever asks for the other's MAC: in the pod's namespace, the guest's address is its own.
    fn join(
        &self,
        name: &str,
        hop: &Hop,
        [outer, inner]: [&Netlink; 2],
        procfs: &Procfs,
    ) -> Result<()> {
        let mac = if self.link.mac.len() == FAR_MAC.len() {
            self.link.mac.clone()
        } else {
            FAR_MAC.into()
        };
        let (mtu, namespace) = (self.link.mtu, hop.0.as_fd().as_raw_fd());
        let far = link(
            0,
            [
                IfName(self.link.name.clone()),
                Address(mac.clone()),
                Mtu(mtu),
                NetNsFd(namespace),
            ],
        );
        let veth = LinkInfo(vec![
            Info::Kind(InfoKind::Veth),
            Info::Data(InfoData::Veth(InfoVeth::Peer(far))),
        ]);
        let near = link(
            0,
            [
                IfName(name.into()),
                Address(NEAR_MAC.into()),
                Mtu(mtu),
                veth,
            ],
        );
        outer
            .create(libc::RTM_NEWLINK, &near)
            .context("add a veth pair")?;
        let (near, far) = (outer.find(name)?.index, inner.find(&self.link.name)?.index);
        for (switch, value) in [
            ("accept_local", "1"),
            ("route_localnet", "1"),
            ("rp_filter", "2"),
        ] {
            procfs.write(&format!("sys/net/ipv4/conf/{name}/{switch}"), value)?;
        }
        if self.addresses.iter().any(|it| it.addr().is_ipv6()) {
            procfs.write(&format!("sys/net/ipv6/conf/{name}/disable_ipv6"), "0")?;
        }
        outer.raise(near)?;
        inner.raise(far)?;
        outer.create(
            libc::RTM_NEWADDR,
            &routing::address(near, IpAddr::V4(NEAR).into(), AddressScope::Link),
        )?;
        for &network in &self.addresses {
            let own = network.addr();
            outer.create(libc::RTM_NEWNEIGH, &routing::neighbour(near, own, &mac))?;
            outer.create(
                libc::RTM_NEWROUTE,
                &routing::route(GUEST_ROUTES, own.into(), near, None),
            )?;
            inner.create(
                libc::RTM_NEWADDR,
                &routing::address(far, network, AddressScope::Universe),
            )?;
            unless(
                &[libc::EEXIST],
                inner.create(
                    libc::RTM_NEWNEIGH,
                    &routing::neighbour(far, router(own), &NEAR_MAC),
                ),
            )?;
        }
        self.routes
            .iter()
            .try_for_each(|&to| add_guest_route(inner, to, far))
    }
}
