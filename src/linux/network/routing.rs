//! Addresses, routes and routing rules that the filter and the hop add to a pod's namespace.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::netlink::Netlink;
use base::error::{Context, Result, unless};

pub const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];
/// How a kernel or a namespace says that it has no IPv6.
pub const NO_IPV6: [i32; 3] = [libc::EACCES, libc::EAFNOSUPPORT, libc::EOPNOTSUPP];

pub fn family(address: IpAddr) -> AddressFamily {
    FAMILIES[usize::from(address.is_ipv6())]
}

/// An address with its prefix length, and the index of its interface.
pub fn held(message: &AddressMessage) -> Option<(IpNet, u32)> {
    // On a point-to-point link, `Address` is the other end.
    let own = message.attributes.iter().rev().find_map(|it| match it {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
        _ => None,
    });
    Some((
        IpNet::new(own?, message.header.prefix_len).ok()?,
        message.header.index,
    ))
}

/// It is usable at once, and brings no route.
pub fn address(index: u32, address: IpNet, scope: AddressScope) -> AddressMessage {
    let mut message = AddressMessage::default();
    let header = &mut message.header;
    header.family = family(address.addr());
    header.prefix_len = address.prefix_len();
    header.scope = scope;
    header.index = index;
    message.attributes = vec![
        AddressAttribute::Local(address.addr()),
        AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
    ];
    message
}

pub fn route(table: u8, to: IpNet, index: u32, via: Option<IpAddr>) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = family(to.addr());
    header.destination_prefix_length = to.prefix_len();
    (header.table, header.protocol, header.kind) = (table, RouteProtocol::Boot, RouteType::Unicast);
    header.flags.set(RouteFlags::Onlink, via.is_some());
    message.attributes = vec![
        RouteAttribute::Destination(to.addr().into()),
        RouteAttribute::Oif(index),
    ];
    message
        .attributes
        .extend(via.map(|it| RouteAttribute::Gateway(it.into())));
    message
}

/// The destination of a default route, in the family of `like`.
pub fn anywhere(like: IpAddr) -> IpNet {
    IpNet::new_assert(like, 0).trunc()
}

pub fn neighbour(index: u32, address: IpAddr, mac: &[u8]) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    let header = &mut message.header;
    header.family = family(address);
    header.ifindex = index;
    header.state = NeighbourState::Permanent;
    let address = match address {
        IpAddr::V4(it) => NeighbourAddress::Inet(it),
        IpAddr::V6(it) => NeighbourAddress::Inet6(it),
    };
    message.attributes = vec![
        NeighbourAttribute::Destination(address),
        NeighbourAttribute::LinkLayerAddress(mac.into()),
    ];
    message
}

/// A routing rule, for IPv4 and IPv6 alike. With no table, the destination is unreachable.
#[derive(Clone, Copy)]
pub struct Steer {
    pub priority: u32,
    pub mark: Option<u32>,
    pub table: Option<u8>,
}

impl Steer {
    pub fn add(self, netlink: &Netlink) -> Result<()> {
        self.each(libc::EEXIST, |rule| {
            netlink.create_new(libc::RTM_NEWRULE, rule)
        })
        .context("add a routing rule")
    }

    pub fn remove(self, netlink: &Netlink) -> Result<()> {
        self.each(libc::ENOENT, |rule| netlink.change(libc::RTM_DELRULE, rule))
            .context("remove a routing rule")
    }

    fn each(self, already: i32, send: impl Fn(&RuleMessage) -> Result<()>) -> Result<()> {
        FAMILIES.into_iter().try_for_each(|family| {
            let mut rule = RuleMessage::default();
            (rule.header.family, rule.header.table) = (family, self.table.unwrap_or(0));
            rule.header.action = self
                .table
                .map_or(RuleAction::Unreachable, |_| RuleAction::ToTable);
            rule.attributes = vec![RuleAttribute::Priority(self.priority)];
            let mark = self
                .mark
                .map(|it| [RuleAttribute::FwMark(it), RuleAttribute::FwMask(u32::MAX)]);
            rule.attributes.extend(mark.into_iter().flatten());
            let absent = if family == AddressFamily::Inet6 {
                libc::EAFNOSUPPORT
            } else {
                already
            };
            unless(&[already, absent], send(&rule)).map(drop)
        })
    }
}
