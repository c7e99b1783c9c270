//! The network namespace that a sandbox takes over, and its way to Docker's resolver.
//!
//! runsc takes over each interface that is up and has an address. So a veth pair is added with
//! only the guest's end up. Once runsc has taken that, the other end gets the relay's address.

use std::net::Ipv4Addr;

use libc::{
    IFA_ADDRESS, IFA_BROADCAST, IFA_LOCAL, IFLA_IFNAME, RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PRIORITY,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::backend::dns;
use crate::bundle::NamespaceKind::Network;
use crate::enforce::namespaces::{Handle, inode_of};
use crate::enforce::netlink::{Body, Netlink};
use crate::error::{Context, Result};
use crate::store::Container;

/// In the state folder.
const SAVED: &str = "runsc.network";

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

/// The IPv4 addresses and routes that the engine configured, which runsc removes.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    namespace: Option<u64>,
    addresses: Vec<Body>,
    routes: Vec<Body>,
}

impl Settings {
    /// Keeps them in the state folder too, for [`give_back`].
    pub fn save(container: &Container) -> Result<Self> {
        let settings = Self::read().context("read the network's settings")?;
        container
            .folder
            .replace(SAVED, &serde_json::to_vec(&settings)?)?;
        Ok(settings)
    }

    fn read() -> Result<Self, Errno> {
        let netlink = Netlink::open()?;
        let mut addresses = netlink.dump(libc::RTM_GETADDR, ADDRESS)?;
        addresses
            .retain(|address| matches!(address.field(0), [INET, _, _, libc::RT_SCOPE_UNIVERSE]));
        let mut routes = netlink.dump(libc::RTM_GETROUTE, ROUTE)?;
        routes.retain(|route| {
            matches!(
                route.field(0),
                [INET, _, _, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST]
            )
        });
        // A gateway has to be reachable before a route can go through it.
        routes.sort_by_key(|route| route.get(RTA_GATEWAY).is_some());
        Ok(Self {
            namespace: inode_of("self", Network),
            addresses,
            routes,
        })
    }

    fn restore(&self, netlink: &Netlink) -> Result<(), Errno> {
        let addresses = self.addresses.iter().map(|it| {
            (
                libc::RTM_NEWADDR,
                it.clone().keeping(&[IFA_ADDRESS, IFA_LOCAL, IFA_BROADCAST]),
            )
        });
        let routes = self.routes.iter().map(|route| {
            let mut route = route.clone().keeping(&[
                RTA_DST,
                RTA_GATEWAY,
                RTA_OIF,
                RTA_PRIORITY,
                libc::RTA_PREFSRC,
            ]);
            // Its flags describe the state of the link.
            route.fixed[8..].fill(0);
            (libc::RTM_NEWROUTE, route)
        });
        addresses
            .chain(routes)
            .try_for_each(|(kind, entry)| match netlink.create(kind, entry) {
                // An address brings the route to its own network.
                Err(Errno::EXIST) => Ok(()),
                result => result,
            })
    }
}

/// Leaves a network namespace that outlives the container as it was found.
pub fn give_back(container: &Container) -> Result<()> {
    let path = container.record.spec().joined(Network);
    let (Some(path), Some(saved)) = (path, container.folder.read(SAVED)?) else {
        return Ok(());
    };
    let settings: Settings = serde_json::from_slice(&saved)?;
    let namespace = Handle::open(Network, path)
        .ok()
        .filter(|it| it.inode().ok() == settings.namespace);
    let Some(namespace) = namespace else {
        return Ok(());
    };
    let netlink = namespace.visit(|| Ok(Netlink::open()?))?;
    let undo = |netlink: Netlink| {
        let link = Body::of(&[0; LINK / 4]).with_text(IFLA_IFNAME, GUEST_END);
        match netlink.change(libc::RTM_DELLINK, link) {
            Err(Errno::NODEV) => {}
            result => result?,
        }
        for rule in resolver_rules() {
            match netlink.change(libc::RTM_DELRULE, rule) {
                Err(Errno::NOENT) => {}
                result => result?,
            }
        }
        match settings.restore(&netlink) {
            // The engine has removed the interface already.
            Err(Errno::NODEV) => Ok(()),
            result => result,
        }
    };
    undo(netlink).with_context(|| format!("restore the addresses of {}", path.display()))
}

pub struct ResolverLink {
    netlink: Netlink,
    settings: Settings,
}

impl ResolverLink {
    /// Call it before the sandbox starts.
    pub fn add(settings: Settings) -> Result<Self> {
        let add = || -> Result<Self, Errno> {
            let link = Self {
                netlink: Netlink::open()?,
                settings,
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
        dns::Relay::spawn(
            std::net::SocketAddrV4::new(dns::ADDRESS, dns::PORT),
            dns::RESOLVER,
        )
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
        self.settings.restore(&self.netlink)?;
        resolver_rules()
            .into_iter()
            .try_for_each(|rule| self.netlink.create(libc::RTM_NEWRULE, rule))
    }
}

fn resolver_rules() -> [Body; 3] {
    let rule = |priority: u32, prefix, table, action| {
        let header = [[INET, prefix, 0, 0], [table, 0, 0, action], [0; 4]];
        Body::of(&header.map(u32::from_ne_bytes)).with(FRA_PRIORITY, priority.to_ne_bytes())
    };
    [
        rule(100, 32, libc::RT_TABLE_MAIN, FR_ACT_TO_TBL).with(FRA_DST, GUEST_ADDRESS.octets()),
        rule(101, 0, libc::RT_TABLE_MAIN, FR_ACT_TO_TBL)
            .with(FRA_IP_PROTO, [libc::IPPROTO_UDP as u8])
            .with(FRA_DPORT_RANGE, [dns::PORT.to_ne_bytes(); 2].concat()),
        rule(102, 0, 0, FR_ACT_UNREACHABLE),
    ]
}
