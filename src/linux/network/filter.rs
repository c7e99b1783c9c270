//! The filter in a pod's network namespace: nothing leaves but the gateway's own traffic, and replies.
//!
//! All else that a workload sends, from this namespace or over the hop, is routed into a tun that the
//! gateway reads. The gateway relays datagrams there. It answers a SYN with a reset, or dials and then
//! writes the SYN back, which a rule hands to its listener. So `connect` succeeds only if the real host
//! answered. When the gateway is gone, nobody reads the tun.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
};
use netlink_packet_route::address::AddressScope;
use netlink_packet_route::link::LinkAttribute::Mtu;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::dns;
use super::netlink::Netlink;
use super::nftables::Direction::{In, Out};
use super::nftables::{Nftables, Table, rule};
use super::routing::{self, RoutingRule};
use crate::enforce::procfs::Procfs;
use base::error::{Context, Result, bail, unless};
use egress::{Egress, stand_in};

const TABLE: &str = "stockade";
const NOTE_VERSION: u32 = 1;
/// The start of the name of each of Stockade's interfaces here.
pub(super) const OURS: &str = "stockade-";
pub(super) const HOP: &str = "stockade-hop";
const TUN: &str = "stockade-tun";

/// The mark on the gateway's sockets. Setting a mark takes CAP_NET_RAW, which no workload with a list may keep.
pub const GATEWAY: u32 = 0x5354_0001;
pub(super) const TO_TUN: u32 = 0x5354_0002;
/// The mark on a flow that somebody outside began.
pub(super) const INBOUND: u32 = 0x5354_0003;

const TUN_ROUTES: u8 = 83;
const ROUTING_RULES: [RoutingRule; 3] = [
    RoutingRule::new(10, Some(TO_TUN), Some(TUN_ROUTES)),
    RoutingRule::new(11, Some(TO_TUN), None),
    // After the main table. A socket needs some route before any rule can see its packet.
    RoutingRule::new(40_000, Some(0), Some(TUN_ROUTES)),
];

/// The errnos by which a kernel or a namespace says that it has no IPv6.
const NO_IPV6: [i32; 3] = [libc::EACCES, libc::EAFNOSUPPORT, libc::EOPNOTSUPP];

/// Where the gateway listens. It is above the ports that Linux picks by itself.
const PORT: u16 = 61_953;
/// Link-local, so that a program that looks for its pod's address passes over it.
pub(super) const LISTENER: Ipv4Addr = Ipv4Addr::new(169, 254, 53, 5);
const LISTENERS: [IpAddr; 2] = [IpAddr::V4(LISTENER), IpAddr::V6(stand_in::at(1).1)];
/// The workload's addresses, where no engine gave it any.
pub(super) const OWN: [IpAddr; 2] = [IpAddr::V4(stand_in::at(2).0), IpAddr::V6(stand_in::at(2).1)];

/// Kept in the table, where any later container finds it, whatever its state folder.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    egress: Egress,
    deposits: PathBuf,
}

fn table(egress: &Egress, deposits: &Path) -> Result<Table> {
    let docker = *dns::RESOLVER.ip();
    let to_docker = || rule().sent_to(docker);
    let roots_query = |protocol| {
        let roots = rule().loopback(Out).sent_by_root();
        roots.port(protocol, dns::PORT)
    };
    let mut table = Table::new(TABLE);

    // Before connection tracking, which must first see a SYN when the gateway writes it back.
    let mut chain = table.chain("sent", "filter", NF_INET_LOCAL_OUT, -300);
    chain.add(rule().marked(GATEWAY).accept());
    chain.add(to_docker().port(IPPROTO_UDP, dns::PORT).accept());
    chain.add(to_docker().port(IPPROTO_TCP, dns::PORT).accept());
    // Docker's resolver really listens on another port, and would pass any name on.
    chain.add(to_docker().discard());
    // Docker's daemon must not get an answer from a listener of the workload's.
    chain.add(roots_query(IPPROTO_UDP).discard());
    chain.add(roots_query(IPPROTO_TCP).discard());
    chain.add(rule().loopback(Out).accept());
    chain.add(rule().syn().untrack());

    let mut chain = table.chain("sent-by-guest", "filter", NF_INET_PRE_ROUTING, -300);
    chain.add(rule().device(In, HOP).syn().untrack());

    let mut chain = table.chain("steer", "route", NF_INET_LOCAL_OUT, -150);
    chain.add(rule().flow_is_redirected().accept());
    chain.add(rule().marked(GATEWAY).accept());
    chain.add(rule().loopback(Out).accept());
    chain.add(rule().flow_marked(INBOUND).accept());
    chain.add(rule().discovery().accept());
    chain.add(rule().mark(TO_TUN));

    let mut chain = table.chain("arrive", "filter", NF_INET_PRE_ROUTING, -150);
    // With tcp_fwmark_accept, a listener of the workload's would inherit the gateway's mark.
    chain.add(rule().loopback(In).mark(0));
    chain.add(rule().flow_is_redirected().accept());
    chain.add(rule().flow_marked(INBOUND).accept());
    chain.add(rule().device(In, HOP).mark(TO_TUN));
    chain.add(rule().device(In, OURS).accept());
    chain.add(rule().loopback(In).accept());
    chain.add(rule().flow_is_new().mark_flow(INBOUND));

    // Ahead of Docker's own translation.
    let mut chain = table.chain("ask-engine", "nat", NF_INET_LOCAL_OUT, -110);
    chain.add(rule().marked(GATEWAY).accept());
    for (protocol, to) in [(IPPROTO_UDP, docker), (IPPROTO_TCP, LISTENER)] {
        chain.add(to_docker().protocol(protocol).redirect(to.into(), PORT));
    }

    let mut chain = table.chain("admit", "nat", NF_INET_PRE_ROUTING, -110);
    chain.extend(LISTENERS.map(|it| rule().device(In, TUN).syn().redirect(it, PORT)));

    // This chain alone seals the namespace, whatever its routes and interfaces are or become.
    let mut chain = table.chain("leave", "filter", NF_INET_POST_ROUTING, 0);
    chain.add(rule().loopback(Out).accept());
    chain.add(rule().marked(GATEWAY).accept());
    chain.add(rule().device(Out, OURS).accept());
    chain.add(rule().flow_marked(INBOUND).replying(true).accept());
    chain.add(rule().marked(0).discovery().accept());
    chain.add(rule().discard());

    table.note(&serde_json::to_string(&Note {
        version: NOTE_VERSION,
        egress: egress.clone(),
        deposits: deposits.into(),
    })?);
    Ok(table)
}

/// The filter of the caller's network namespace.
pub struct Filter {
    pub egress: Egress,
    /// The socket at which its gateway takes secrets.
    pub deposits: PathBuf,
    /// Differs once anything in it has been changed.
    pub listing: Vec<u8>,
}

pub fn find() -> Result<Option<Filter>> {
    let Some(found) = Nftables::open()?.find(TABLE)? else {
        return Ok(None);
    };
    let note: Note =
        serde_json::from_slice(&found.note).context("read the network's egress rules")?;
    if note.version != NOTE_VERSION {
        bail!("a newer Stockade has set the network's egress rules");
    }
    Ok(Some(Filter {
        egress: note.egress,
        deposits: note.deposits,
        listing: found.listing,
    }))
}

/// Seals the caller's network namespace, until [`open`] gives a gateway its ends.
pub fn install(egress: &Egress, deposits: &Path) -> Result<()> {
    Nftables::open()?.load(&table(egress, deposits)?)
}

pub fn remove() -> Result<()> {
    let netlink = Netlink::open()?;
    for rule in ROUTING_RULES {
        rule.remove(&netlink)?;
    }
    if let Some(index) = netlink.index_of(TUN)? {
        netlink.remove_link(index).context("remove the tun")?;
    }
    Nftables::open()?.remove(TABLE)
}

/// The tun has a carrier while it is open, and only the gateway holds it.
pub fn has_gateway() -> Result<bool> {
    Netlink::open()?.has_carrier(TUN)
}

/// Whether a gateway has ever been here. Unlike [`find`], this needs no nftables.
pub fn has_tun() -> Result<bool> {
    Ok(Netlink::open()?.index_of(TUN)?.is_some())
}

/// Whether the gateway listens for IPv6.
pub(super) fn has_ipv6() -> Result<bool> {
    Ok(networks()?.iter().any(|it| it.addr() == LISTENERS[1]))
}

/// The networks that the caller's namespace is on, each with its own address there.
pub fn networks() -> Result<Vec<IpNet>> {
    let addresses = Netlink::open()?.addresses()?;
    Ok(addresses.iter().filter_map(routing::network).collect())
}

/// Makes the gateway's descriptors, in the order of its protocol. `is_bare` says that no engine gives the
/// workload a network, and `is_native` that it lives in this namespace.
pub fn open(is_bare: bool, is_native: bool) -> Result<Vec<OwnedFd>> {
    let tun = sys::tap::create_tun(TUN).context("make a tun with /dev/net/tun")?;
    let (netlink, procfs) = (Netlink::open()?, Procfs::open()?);
    let index = netlink.find(TUN)?;
    // What comes back has the pod's own address as its source, or one that another interface leads to.
    procfs.write(&format!("sys/net/ipv4/conf/{TUN}/accept_local"), "1")?;
    procfs.write(&format!("sys/net/ipv4/conf/{TUN}/rp_filter"), "2")?;
    netlink.set_link(index, [Mtu(u16::MAX.into())])?;
    netlink.raise(index)?;
    let is_routed_ipv6 = |it: &IpNet| {
        it.addr().is_ipv6() && !it.addr().is_loopback() && !routing::is_link_local_v6(it)
    };
    let wants_ipv6 = is_bare || networks()?.iter().any(is_routed_ipv6);
    if wants_ipv6 {
        // Docker 20 turns IPv6 off for every interface but its own.
        let enabled = procfs.write(&format!("sys/net/ipv6/conf/{TUN}/disable_ipv6"), "0");
        unless(&[libc::ENOENT], enabled)?;
    }
    let engine_dns = UdpSocket::bind((*dns::RESOLVER.ip(), PORT)).context("listen for DNS")?;
    let mut ends = vec![tun, engine_dns.into()];
    let families = 1 + usize::from(wants_ipv6);
    for (listener, own) in LISTENERS.into_iter().zip(OWN).take(families) {
        let excuses: &[i32] = if listener.is_ipv6() { &NO_IPV6 } else { &[] };
        let added = netlink.add_address(index, listener.into(), AddressScope::Link);
        let Some(()) = unless(excuses, added).context("give the tun its address")? else {
            continue;
        };
        if is_bare && is_native {
            let added = netlink.add_address(index, own.into(), AddressScope::Universe);
            added.context("give the workload its address")?;
        }
        let added = netlink.add_route(TUN_ROUTES, routing::anywhere(listener), index);
        added.context("add a route to the tun")?;
        let address = SocketAddr::new(listener, PORT);
        ends.push(listen(address).with_context(|| format!("listen at {address}"))?);
    }
    for rule in ROUTING_RULES {
        rule.add(&netlink)?;
    }
    Ok(ends)
}

fn listen(address: SocketAddr) -> Result<OwnedFd> {
    let family = [AddressFamily::INET, AddressFamily::INET6][usize::from(address.is_ipv6())];
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // The kernel announces a new IPv6 address from a queue, so it may not be there to bind to yet.
    sockopt::set_ip_freebind(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}
