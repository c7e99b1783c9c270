//! gVisor's end of the hop.
//!
//! runsc takes a guest's interfaces once, when it boots, and an engine may make the network only later. So the guest
//! boots with blank cards, each one end of a veth pair, and its init gives them their names and addresses afterwards.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::LinkAttribute::{Address, IfName, Mtu};
use serde::{Deserialize, Serialize};

use super::router;
use crate::network::netlink::Netlink;
use crate::network::routing;
use base::error::{Context, Result, unless};

/// runsc passes over an interface that has no address.
pub(super) const PLACEHOLDER: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 53, 10));
const BLANK: &str = "stockade-card";

/// One interface as the guest is to have it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub addresses: Vec<IpNet>,
    /// The destinations that are reached through it.
    pub routes: Vec<IpNet>,
}

pub(super) fn blank(slot: usize) -> String {
    format!("{BLANK}{slot}")
}

/// In the guest: sets up one blank card for each of `cards`, and removes the others.
pub fn configure(cards: &[Card]) -> Result<()> {
    let netlink = Netlink::open()?;
    for link in netlink.links()? {
        let Some(slot) = link.name.strip_prefix(BLANK) else {
            continue;
        };
        match slot.parse().ok().and_then(|slot: usize| cards.get(slot)) {
            Some(card) => (card.apply(&netlink, link.index))
                .with_context(|| format!("configure {}", card.name))?,
            None => netlink
                .remove_link(link.index)
                .context("remove a blank card")?,
        }
    }
    Ok(())
}

impl Card {
    fn apply(&self, netlink: &Netlink, index: u32) -> Result<()> {
        netlink.change(libc::RTM_DELADDR, &address(index, PLACEHOLDER.into()))?;
        let settings = [
            IfName(self.name.clone()),
            Address(self.mac.into()),
            Mtu(self.mtu),
        ];
        netlink.set_link(index, settings)?;
        // gVisor gives an address a route to its own network, where nobody would answer for a neighbour. Of two routes
        // to one destination it takes the first.
        let own = self
            .addresses
            .iter()
            .map(IpNet::trunc)
            .filter(|it| !self.routes.contains(it));
        for to in self.routes.iter().copied().chain(own) {
            let route = routing::route(libc::RT_TABLE_MAIN, to, index, Some(router(to.addr())));
            let added = netlink.create(libc::RTM_NEWROUTE, &route);
            unless(&[libc::EEXIST], added).with_context(|| format!("add a route to {to}"))?;
        }
        let add = |&own| netlink.create(libc::RTM_NEWADDR, &address(index, own));
        self.addresses.iter().try_for_each(add)
    }
}

/// gVisor takes no flags with it.
fn address(index: u32, own: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    (message.header.family, message.header.prefix_len) =
        (routing::family(own.addr()), own.prefix_len());
    message.header.index = index;
    message.attributes = vec![AddressAttribute::Local(own.addr())];
    message
}
