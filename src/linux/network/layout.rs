//! What an engine put in a network namespace, in a form that can be repeated in another.

use netlink_packet_route::AddressFamily::{Inet, Inet6};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourMessage, NeighbourState::Permanent,
};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteType};

use super::netlink::{Link, Netlink};
use base::error::{Context, Result, unless};

#[derive(Default)]
pub struct Layout {
    pub links: Vec<Link>,
    pub addresses: Vec<AddressMessage>,
    pub routes: Vec<RouteMessage>,
    pub neighbours: Vec<NeighbourMessage>,
}

impl Layout {
    /// Reads the layout of `links`. Of the routes, it takes the unicast ones of the main table that have one next hop.
    pub fn read(netlink: &Netlink, links: Vec<Link>) -> Result<Self> {
        let known = |index: u32| links.iter().any(|link| link.index == index);
        let mut addresses = netlink.addresses()?;
        addresses.retain(|it| known(it.header.index));
        let neighbours = netlink.dump(libc::RTM_GETNEIGH);
        let mut neighbours: Vec<NeighbourMessage> = neighbours.context("list the neighbours")?;
        neighbours.retain(|it| known(it.header.ifindex) && it.header.state == Permanent);
        let routes = netlink.dump(libc::RTM_GETROUTE);
        let mut routes: Vec<RouteMessage> = routes.context("list the routes")?;
        routes.retain_mut(|it| {
            [Inet, Inet6].contains(&it.header.address_family)
                && (it.header.table, it.header.kind) == (libc::RT_TABLE_MAIN, RouteType::Unicast)
                && interface_of(it).is_some_and(|index| known(*index))
        });
        Ok(Self {
            links,
            addresses,
            routes,
            neighbours,
        }
        .portable())
    }

    /// Keeps only the attributes that define an entry, and puts the routes in an order in which they can be added.
    pub fn portable(mut self) -> Self {
        use AddressAttribute::{Address, Broadcast, Local};
        use NeighbourAttribute::LinkLayerAddress;
        use RouteAttribute::{Destination, Gateway, Metrics, Oif, PrefSource, Priority, Via};
        let of_address = |it: &_| matches!(it, Address(_) | Local(_) | Broadcast(_));
        let of_neighbour =
            |it: &_| matches!(it, NeighbourAttribute::Destination(_) | LinkLayerAddress(_));
        let is_next_hop = |it: &_| matches!(it, Gateway(_) | Via(_));
        let is_preference = |it: &_| matches!(it, Priority(_) | PrefSource(_) | Metrics(_));
        let of_route =
            |it: &_| matches!(it, Oif(_) | Destination(_)) || is_next_hop(it) || is_preference(it);
        for address in &mut self.addresses {
            address.attributes.retain(of_address);
        }
        for neighbour in &mut self.neighbours {
            neighbour.attributes.retain(of_neighbour);
        }
        for route in &mut self.routes {
            route.header.flags &= RouteFlags::Onlink;
            route.attributes.retain(of_route);
        }
        // A gateway has to be reachable before a route can go through it.
        let has_next_hop = |route: &RouteMessage| route.attributes.iter().any(is_next_hop);
        self.routes.sort_by_key(has_next_hop);
        self
    }

    /// Adds every entry, each on the interface that `counterpart` gives for its own.
    pub fn repeat(&self, netlink: &Netlink, counterpart: impl Fn(u32) -> u32) -> Result<()> {
        // The kernel makes some entries by itself, such as the route to an address's own network.
        let added = |result| unless(&[libc::EEXIST], result).map(drop);
        for mut address in self.addresses.iter().cloned() {
            address.header.index = counterpart(address.header.index);
            added(netlink.create(libc::RTM_NEWADDR, &address)).context("add an address")?;
        }
        for mut neighbour in self.neighbours.iter().cloned() {
            neighbour.header.ifindex = counterpart(neighbour.header.ifindex);
            added(netlink.create(libc::RTM_NEWNEIGH, &neighbour)).context("add a neighbour")?;
        }
        for mut route in self.routes.iter().cloned() {
            let index = interface_of(&mut route).context("a route has no interface")?;
            *index = counterpart(*index);
            added(netlink.create(libc::RTM_NEWROUTE, &route)).context("add a route")?;
        }
        Ok(())
    }
}

/// The index of the interface that a route leaves through.
fn interface_of(route: &mut RouteMessage) -> Option<&mut u32> {
    route.attributes.iter_mut().find_map(|it| match it {
        RouteAttribute::Oif(index) => Some(index),
        _ => None,
    })
}
