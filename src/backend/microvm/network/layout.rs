//! What the engine put in the container's network namespace: read on the host, and repeated in the
//! guest.

use libc::{
    IFA_ADDRESS, IFA_BROADCAST, IFA_LOCAL, IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, NDA_DST,
    NDA_LLADDR, RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_VIA,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{CARDS, ETHERNET_MTU, MAX_INTERFACES, TAP_PREFIX, initial_mac, resolver};
use crate::enforce::netlink::{Body, Netlink};
use crate::error::{Context, Result, ensure};
use crate::log;

// The sizes of `ifinfomsg`, `ifaddrmsg`, `rtmsg` and `ndmsg`.
const LINK: usize = 16;
const ADDRESS: usize = 8;
const ROUTE: usize = 12;
const NEIGHBOUR: usize = 12;

const RTNH_F_ONLINK: u32 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    mac: Vec<u8>,
    hardware: u16,
    up: bool,
}

impl Link {
    pub fn all(netlink: &Netlink) -> Result<Vec<Self>> {
        let links = netlink
            .dump(libc::RTM_GETLINK, LINK)
            .context("list the network interfaces")?;
        let describe = |link: &Body| Self {
            index: link.interface(),
            name: String::from_utf8_lossy(link.get(IFLA_IFNAME).unwrap_or_default())
                .trim_end_matches('\0')
                .into(),
            mtu: link.number(IFLA_MTU).unwrap_or(ETHERNET_MTU),
            mac: link.get(IFLA_ADDRESS).unwrap_or_default().to_vec(),
            hardware: u16::from_ne_bytes(link.field(2)),
            up: u32::from_ne_bytes(link.field(8)) & libc::IFF_UP as u32 != 0,
        };
        Ok(links.iter().map(describe).collect())
    }

    /// The request that brings an interface up.
    pub fn raise(index: u32) -> Body {
        Body::of(&[0, index, libc::IFF_UP as u32, libc::IFF_UP as u32])
    }
}

/// The guest's network card `n` stands in for `links[n]`. Interface indexes are the host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub links: Vec<Link>,
    addresses: Vec<Body>,
    routes: Vec<Body>,
    neighbours: Vec<Body>,
}

impl Layout {
    pub fn read(netlink: &Netlink) -> Result<Self> {
        let mut links = Link::all(netlink)?;
        links.retain(|link| {
            link.up && link.hardware != libc::ARPHRD_LOOPBACK && !link.name.starts_with(TAP_PREFIX)
        });
        for link in &links {
            ensure!(
                link.hardware == libc::ARPHRD_ETHER,
                "interface {} is not Ethernet, so a microVM can't take it over",
                link.name
            );
        }
        ensure!(
            links.len() <= MAX_INTERFACES,
            "the container has {} network interfaces, and a microVM takes at most {MAX_INTERFACES}",
            links.len()
        );
        let known = |index: u32| links.iter().any(|link| link.index == index);

        let addresses = netlink
            .dump(libc::RTM_GETADDR, ADDRESS)
            .context("list the addresses")?;
        let addresses = addresses
            .into_iter()
            .filter(|address| known(address.interface()));

        let routes = netlink
            .dump(libc::RTM_GETROUTE, ROUTE)
            .context("list the routes")?;
        let mut routes: Vec<_> = routes
            .into_iter()
            .filter(|route| is_repeatable(route, known))
            .collect();
        // A gateway has to be reachable before a route can go through it.
        routes.sort_by_key(|route| route.get(RTA_GATEWAY).or(route.get(RTA_VIA)).is_some());

        let neighbours = netlink
            .dump(libc::RTM_GETNEIGH, NEIGHBOUR)
            .context("list the neighbours")?;
        let neighbours = neighbours.into_iter().filter(|neighbour| {
            known(neighbour.interface())
                && u16::from_ne_bytes(neighbour.field(8)) == libc::NUD_PERMANENT
        });
        Ok(Self {
            addresses: addresses.map(portable_address).collect(),
            routes: routes.into_iter().map(portable_route).collect(),
            neighbours: neighbours
                .map(|entry| entry.keeping(&[NDA_DST, NDA_LLADDR]))
                .collect(),
            links,
        })
    }

    pub fn add_resolver(&mut self, tap: u32) {
        let mac = initial_mac(self.links.len()).into();
        let name = resolver::CARD.into();
        self.links.push(Link {
            index: tap,
            name,
            mtu: ETHERNET_MTU,
            mac,
            hardware: libc::ARPHRD_ETHER,
            up: true,
        });
        self.addresses.push(resolver::address(tap, resolver::GUEST));
    }

    /// Configures the guest's network cards, and returns the names of those that are left over.
    pub fn apply(&self, netlink: &Netlink) -> Result<Vec<String>> {
        // The kernel's names for the cards are the very ones that engines choose.
        let present = Link::all(netlink)?;
        let (mut cards, mut spare) = (Vec::new(), Vec::new());
        for slot in 0..CARDS {
            let card = present.iter().find(|link| link.mac == initial_mac(slot));
            let index = card
                .with_context(|| format!("network card {slot} is missing"))?
                .index;
            let name = format!("{TAP_PREFIX}{slot}");
            let rename = Body::of(&[0, index, 0, 0]).with_text(IFLA_IFNAME, &name);
            netlink
                .change(libc::RTM_SETLINK, rename)
                .with_context(|| format!("rename network card {slot}"))?;
            match self.links.get(slot) {
                Some(link) => cards.push((link, index)),
                None => spare.push(name),
            }
        }
        for &(link, card) in &cards {
            self.apply_link(netlink, link, card)
                .with_context(|| format!("configure {}", link.name))?;
        }
        for route in &self.routes {
            let card = cards
                .iter()
                .find(|(link, _)| Some(link.index) == route.number(RTA_OIF));
            let (link, card) = card.context("a route has no interface")?;
            let route = route
                .clone()
                .keeping(&ROUTE_ATTRIBUTES[1..])
                .with(RTA_OIF, card.to_ne_bytes());
            add(netlink, libc::RTM_NEWROUTE, route)
                .with_context(|| format!("add a route through {}", link.name))?;
        }
        Ok(spare)
    }

    fn apply_link(&self, netlink: &Netlink, link: &Link, card: u32) -> Result<(), Errno> {
        let identity = Body::of(&[0, card, 0, 0])
            .with_text(IFLA_IFNAME, &link.name)
            .with(IFLA_ADDRESS, &link.mac)
            .with(IFLA_MTU, link.mtu.to_ne_bytes());
        netlink.change(libc::RTM_SETLINK, identity)?;
        netlink.change(libc::RTM_SETLINK, Link::raise(card))?;
        for (kind, entries) in [
            (libc::RTM_NEWADDR, &self.addresses),
            (libc::RTM_NEWNEIGH, &self.neighbours),
        ] {
            for entry in entries
                .iter()
                .filter(|entry| entry.interface() == link.index)
            {
                add(netlink, kind, entry.clone().on_interface(card))?;
            }
        }
        Ok(())
    }
}

/// The kernel makes some entries by itself, such as an interface's link-local address.
fn add(netlink: &Netlink, kind: u16, entry: Body) -> Result<(), Errno> {
    match netlink.create(kind, entry) {
        Err(Errno::EXIST) => Ok(()),
        other => other,
    }
}

const ROUTE_ATTRIBUTES: [u16; 7] = [
    RTA_OIF,
    RTA_DST,
    RTA_GATEWAY,
    RTA_VIA,
    RTA_PRIORITY,
    RTA_PREFSRC,
    RTA_METRICS,
];

fn is_repeatable(route: &Body, known: impl Fn(u32) -> bool) -> bool {
    let [family, _, _, _, table, _, _, kind] = route.field(0);
    if table == libc::RT_TABLE_LOCAL || ![libc::AF_INET, libc::AF_INET6].contains(&family.into()) {
        return false;
    }
    let plain = table == libc::RT_TABLE_MAIN
        && kind == libc::RTN_UNICAST
        && route.number(RTA_OIF).is_some_and(known);
    if !plain {
        log::warn(
            "the microVM leaves out a route: it takes unicast routes of the main table, with one next hop",
        );
    }
    plain
}

fn portable_route(mut route: Body) -> Body {
    let flags = u32::from_ne_bytes(route.field(8)) & RTNH_F_ONLINK;
    route.fixed[8..].copy_from_slice(&flags.to_ne_bytes());
    route.keeping(&ROUTE_ATTRIBUTES)
}

/// The host has held the address until now, so there is no duplicate to wait for. Its prefix route
/// comes with the other routes, unless the engine deleted it, as point-to-point plugins do.
fn portable_address(address: Body) -> Body {
    let flags = libc::IFA_F_NODAD | libc::IFA_F_NOPREFIXROUTE;
    address
        .keeping(&[IFA_ADDRESS, IFA_LOCAL, IFA_BROADCAST])
        .with(libc::IFA_FLAGS, flags.to_ne_bytes())
}
