//! The node's own addresses: all that its kernel takes for itself, on whatever interface a packet arrives.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NLM_F_DUMP, NlasIterator, parse_ip, parse_u32};
use netlink_packet_route::route::{RouteHeader, RouteMessage, RouteType};

use super::netlink::Netlink;
use base::error::{Context, Result};
use egress::LocalRule;
use egress::local::is_closed;

/// In IPVS mode, kube-proxy puts the address of every Service on this interface.
const SERVICES: &str = "kube-ipvs0";

/// The addresses of the caller's network namespace, without those that every local rule closes.
pub fn addresses() -> Result<Vec<IpNet>> {
    read(&Netlink::open()?)
}

/// The node's addresses if `rule` closes them, and otherwise none.
pub fn closed_by(rule: Option<&LocalRule>) -> Result<Vec<IpNet>> {
    match rule.is_some_and(|it| it.closes_node) {
        true => addresses(),
        false => Ok(Vec::new()),
    }
}

fn read(netlink: &Netlink) -> Result<Vec<IpNet>> {
    let routes = netlink.exchange(libc::RTM_GETROUTE, NLM_F_DUMP, &RouteMessage::default());
    let routes = routes.context("list the node's addresses")?;
    let services = netlink.index_of(SERVICES)?;
    let own = routes.iter().filter_map(|it| delivered_here(it));
    let own = own.filter(|(_, interface)| services.is_none() || *interface != services);
    let ranges = BTreeSet::from_iter(own.map(|(range, _)| range));
    Ok(Vec::from_iter(ranges))
}

/// The range and the interface of a route to the node itself. Only these two attributes are decoded, so that no
/// other route on the node can fail a start.
fn delivered_here(route: &[u8]) -> Option<(IpNet, Option<u32>)> {
    let header = RouteHeader::parse(route).ok()?;
    let is_here =
        [RouteType::Local, RouteType::Anycast, RouteType::Broadcast].contains(&header.kind);
    // Other tables have such routes for transparent proxies, and for every address.
    (is_here && header.table == libc::RT_TABLE_LOCAL).then_some(())?;
    let (mut address, mut interface): (Option<IpAddr>, _) = (None, None);
    for attribute in NlasIterator::new(&route[header.buffer_len()..]).map_while(Result::ok) {
        match attribute.kind() {
            libc::RTA_DST => address = parse_ip(attribute.value()).ok(),
            libc::RTA_OIF => interface = parse_u32(attribute.value()).ok(),
            _ => {}
        }
    }
    let range = IpNet::new(address?, header.destination_prefix_length).ok()?;
    (!is_closed(&range)).then_some((range, interface))
}

/// Follows the addresses of the network namespace in which it was opened, from any other.
pub struct Changes {
    notices: Netlink,
    questions: Netlink,
}

impl Changes {
    pub fn open() -> Result<Self> {
        let groups = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        Ok(Self {
            notices: Netlink::subscribed(groups as u32)?,
            questions: Netlink::open()?,
        })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.notices.as_fd(), self.questions.as_fd()]
    }

    pub fn addresses(&self) -> Result<Vec<IpNet>> {
        read(&self.questions)
    }

    /// Returns once the addresses may have changed.
    pub fn wait(&self) -> Result<()> {
        while let Some(routes) = self.notices.notices()? {
            if routes.iter().any(|it| delivered_here(it).is_some()) {
                break;
            }
        }
        Ok(())
    }
}
