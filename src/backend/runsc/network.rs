//! The sandbox's way to Docker's resolver. Every function works on the caller's network namespace.
//!
//! runsc takes over each interface that is up and has an address. So a veth pair is added with
//! only the guest's end up. Once runsc has taken that, the other end gets the relay's address.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use libc::{
    IFA_ADDRESS, IFA_BROADCAST, IFA_LOCAL, IFLA_IFNAME, RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PRIORITY,
};
use rustix::io::Errno;

use crate::backend::dns;
use crate::enforce::netlink::{Body, Netlink};
use crate::error::{Context, Result};

const GUEST_END: &str = "dns0";
const RELAY_END: &str = "dns0-relay";
const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::from_bits(dns::ADDRESS.to_bits() + 1);
const PREFIX: u8 = 30;

// The sizes of `ifinfomsg`, `ifaddrmsg` and `rtmsg`.
const LINK: usize = 16;
const ADDRESS: usize = 8;
const ROUTE: usize = 12;

// From linux/veth.h and linux/fib_rules.h.
const VETH_INFO_PEER: u16 = 1;
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_UNREACHABLE: u8 = 7;

const INET: u8 = libc::AF_INET as u8;
const UP: u32 = libc::IFF_UP as u32;

/// Whether there is more than a loopback interface.
pub fn has_interfaces() -> Result<bool> {
    let links = Netlink::open().and_then(|netlink| netlink.dump(libc::RTM_GETLINK, LINK));
    let flags = |link: &Body| u32::from_ne_bytes(link.field(8));
    let is_real = |link: &Body| flags(link) & (UP | libc::IFF_LOOPBACK as u32) == UP;
    Ok(links
        .context("list the network interfaces")?
        .iter()
        .any(is_real))
}

pub struct ResolverLink {
    netlink: Netlink,
    /// What the engine had configured, which runsc removes.
    addresses: Vec<Body>,
    routes: Vec<Body>,
}

impl ResolverLink {
    /// Call it before the sandbox starts.
    pub fn add() -> Result<Self> {
        let add = || -> Result<Self, Errno> {
            let netlink = Netlink::open()?;
            let mut addresses = netlink.dump(libc::RTM_GETADDR, ADDRESS)?;
            addresses.retain(|address| {
                matches!(address.field(0), [INET, _, _, libc::RT_SCOPE_UNIVERSE])
            });
            let mut routes = netlink.dump(libc::RTM_GETROUTE, ROUTE)?;
            routes.retain(|route| {
                matches!(
                    route.field(0),
                    [INET, _, _, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST]
                )
            });
            // A gateway has to be reachable before a route can go through it.
            routes.sort_by_key(|route| route.get(RTA_GATEWAY).is_some());
            let link = Self {
                netlink,
                addresses,
                routes,
            };
            link.add_pair()?;
            link.raise(GUEST_END, GUEST_ADDRESS)?;
            Ok(link)
        };
        add().context("add a veth pair for the DNS relay")
    }

    /// Call it once the sandbox has started.
    pub fn serve(self) -> Result<()> {
        self.raise(RELAY_END, dns::ADDRESS)
            .context("give the DNS relay its address")?;
        self.restore_for_resolver()
            .context("give Docker's resolver its routes back")?;
        let address = (dns::ADDRESS, dns::PORT);
        let sockets =
            UdpSocket::bind(address).and_then(|udp| Ok((udp, TcpListener::bind(address)?)));
        let (datagrams, listener) = sockets.context("open the DNS relay's sockets")?;
        dns::Relay::spawn(datagrams, listener)
    }

    fn add_pair(&self) -> Result<(), Errno> {
        let named = |name| Body::of(&[0; LINK / 4]).with_text(IFLA_IFNAME, name);
        let peer = Body::default().with_nested(VETH_INFO_PEER, named(RELAY_END))?;
        let veth = Body::default()
            .with_text(libc::IFLA_INFO_KIND, "veth")
            .with_nested(libc::IFLA_INFO_DATA, peer)?;
        self.netlink.create(
            libc::RTM_NEWLINK,
            named(GUEST_END).with_nested(libc::IFLA_LINKINFO, veth)?,
        )
    }

    fn raise(&self, name: &str, address: Ipv4Addr) -> Result<(), Errno> {
        let index = nix::net::if_::if_nametoindex(name)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        let header = Body::of(&[
            u32::from_ne_bytes([INET, PREFIX, 0, libc::RT_SCOPE_UNIVERSE]),
            index,
        ]);
        self.netlink
            .create(libc::RTM_NEWADDR, header.with(IFA_LOCAL, address.octets()))?;
        self.netlink
            .change(libc::RTM_SETLINK, Body::of(&[0, index, UP, UP]))
    }

    /// Docker asks about outside names from within this namespace, so it needs the addresses that
    /// the guest has taken. The host's kernel sees all of the guest's traffic and would answer it
    /// with resets, so it is left no route for anything but DNS.
    fn restore_for_resolver(&self) -> Result<(), Errno> {
        let addresses = self.addresses.iter().map(|it| {
            (
                libc::RTM_NEWADDR,
                it.clone().keeping(&[IFA_ADDRESS, IFA_LOCAL, IFA_BROADCAST]),
            )
        });
        let routes = self.routes.iter().map(|route| {
            let mut route = route
                .clone()
                .keeping(&[RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PRIORITY]);
            // Its flags describe the state of the link.
            route.fixed[8..].fill(0);
            (libc::RTM_NEWROUTE, route)
        });
        let rule = |priority: u32, prefix, table, action| {
            let header = [[INET, prefix, 0, 0], [table, 0, 0, action], [0; 4]];
            Body::of(&header.map(u32::from_ne_bytes)).with(FRA_PRIORITY, priority.to_ne_bytes())
        };
        let rules = [
            rule(100, 32, libc::RT_TABLE_MAIN, FR_ACT_TO_TBL).with(FRA_DST, GUEST_ADDRESS.octets()),
            rule(101, 0, libc::RT_TABLE_MAIN, FR_ACT_TO_TBL)
                .with(FRA_IP_PROTO, [libc::IPPROTO_UDP as u8])
                .with(FRA_DPORT_RANGE, [dns::PORT.to_ne_bytes(); 2].concat()),
            rule(102, 0, 0, FR_ACT_UNREACHABLE),
        ];
        for (kind, entry) in addresses
            .chain(routes)
            .chain(rules.map(|rule| (libc::RTM_NEWRULE, rule)))
        {
            match self.netlink.create(kind, entry) {
                // An address brings the route to its own network.
                Err(Errno::EXIST) => {}
                result => result?,
            }
        }
        Ok(())
    }
}
