//! Addresses, routes and routing rules that the filter and the hop add to a pod's namespace.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::RouteAttribute::{Destination, Gateway, Oif};
use netlink_packet_route::route::{
    RouteAddress, RouteFlags, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::rule::RuleAttribute::{FwMark, FwMask, Priority};
use netlink_packet_route::rule::{RuleAction, RuleMessage};

use super::netlink::Netlink;
use base::error::{Context, Result, unless};

pub fn family(address: IpAddr) -> AddressFamily {
    [AddressFamily::Inet, AddressFamily::Inet6][usize::from(address.is_ipv6())]
}

/// The address that a message describes, with its prefix length.
pub fn network(message: &AddressMessage) -> Option<IpNet> {
    // On a point-to-point link, `Address` is the other end.
    let own = message.attributes.iter().rev().find_map(|it| match it {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
        _ => None,
    });
    IpNet::new(own?, message.header.prefix_len).ok()
}

pub fn destination(route: &RouteMessage) -> Option<IpNet> {
    let given = route.attributes.iter().find_map(|it| match it {
        Destination(RouteAddress::Inet(it)) => Some(IpAddr::V4(*it)),
        Destination(RouteAddress::Inet6(it)) => Some(IpAddr::V6(*it)),
        _ => None,
    });
    let address = given.unwrap_or(match route.header.address_family {
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    });
    let range = IpNet::new(address, route.header.destination_prefix_length);
    Some(range.ok()?.trunc())
}

pub fn is_link_local_v6(range: &IpNet) -> bool {
    matches!(range.addr(), IpAddr::V6(it) if it.is_unicast_link_local())
}

pub fn route(table: u8, to: IpNet, index: u32, via: Option<IpAddr>) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = family(to.addr());
    header.destination_prefix_length = to.prefix_len();
    (header.table, header.protocol, header.kind) = (table, RouteProtocol::Boot, RouteType::Unicast);
    header.flags.set(RouteFlags::Onlink, via.is_some());
    message.attributes = vec![Destination(to.addr().into()), Oif(index)];
    message.attributes.extend(via.map(|it| Gateway(it.into())));
    message
}

/// The destination of a default route, in the family of `like`.
pub fn anywhere(like: IpAddr) -> IpNet {
    IpNet::new_assert(like, 0).trunc()
}

impl Netlink {
    pub fn addresses(&self) -> Result<Vec<AddressMessage>> {
        self.dump(libc::RTM_GETADDR).context("list the addresses")
    }

    /// The address is usable at once, and brings no route.
    pub fn add_address(&self, index: u32, address: IpNet, scope: AddressScope) -> Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family(address.addr());
        message.header.prefix_len = address.prefix_len();
        message.header.scope = scope;
        message.header.index = index;
        let flags = AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute);
        message.attributes = vec![AddressAttribute::Local(address.addr()), flags];
        self.create(libc::RTM_NEWADDR, &message)
    }

    /// Adds a route with no next hop.
    pub fn add_route(&self, table: u8, to: IpNet, index: u32) -> Result<()> {
        self.create(libc::RTM_NEWROUTE, &route(table, to, index, None))
    }

    pub fn add_neighbour(&self, index: u32, address: IpAddr, mac: &[u8]) -> Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family(address);
        message.header.ifindex = index;
        message.header.state = NeighbourState::Permanent;
        let address = match address {
            IpAddr::V4(it) => NeighbourAddress::Inet(it),
            IpAddr::V6(it) => NeighbourAddress::Inet6(it),
        };
        let mac = NeighbourAttribute::LinkLayerAddress(mac.into());
        message.attributes = vec![NeighbourAttribute::Destination(address), mac];
        self.create(libc::RTM_NEWNEIGH, &message)
    }
}

/// A rule as `ip rule` shows it, for IPv4 and IPv6 alike.
#[derive(Clone, Copy)]
pub struct RoutingRule {
    priority: u32,
    mark: Option<u32>,
    table: Option<u8>,
}

impl RoutingRule {
    /// Looks up packets with `mark`, or all packets, in `table`. With no table, their destination is unreachable.
    pub const fn new(priority: u32, mark: Option<u32>, table: Option<u8>) -> Self {
        Self {
            priority,
            mark,
            table,
        }
    }

    pub fn add(self, netlink: &Netlink) -> Result<()> {
        let send = |rule| netlink.create_new(libc::RTM_NEWRULE, &rule);
        self.each(libc::EEXIST, send).context("add a routing rule")
    }

    pub fn remove(self, netlink: &Netlink) -> Result<()> {
        let send = |rule| netlink.change(libc::RTM_DELRULE, &rule);
        self.each(libc::ENOENT, send)
            .context("remove a routing rule")
    }

    /// Sends the rule for each family. The errno `already` means that there was nothing to do.
    fn each(self, already: i32, send: impl Fn(RuleMessage) -> Result<()>) -> Result<()> {
        let mut rule = RuleMessage::default();
        (rule.header.action, rule.header.table) = match self.table {
            Some(table) => (RuleAction::ToTable, table),
            None => (RuleAction::Unreachable, 0),
        };
        rule.attributes = vec![Priority(self.priority)];
        if let Some(mark) = self.mark {
            rule.attributes.extend([FwMark(mark), FwMask(u32::MAX)]);
        }
        rule.header.family = AddressFamily::Inet;
        unless(&[already], send(rule.clone()))?;
        rule.header.family = AddressFamily::Inet6;
        unless(&[already, libc::EAFNOSUPPORT], send(rule)).map(drop)
    }
}
