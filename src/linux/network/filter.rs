//! The filter in a pod's network namespace: nothing leaves but the gateway's own traffic, and replies.
//!
//! All else that a workload sends, from this namespace or over the hop, is routed into a tun that the
//! gateway reads. The gateway relays datagrams there. It answers a SYN with a reset, or dials and then
//! writes the SYN back, which a rule hands to its listener. So `connect` succeeds only if the real host
//! answered. When the gateway is gone, nobody reads the tun.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
};
use netlink_packet_route::address::{AddressMessage, AddressScope};
use netlink_packet_route::link::LinkAttribute::Mtu;
use serde::{Deserialize, Serialize};

use super::dns;
use super::netlink::{Netlink, link};
use super::nftables::Way::{In, Out};
use super::nftables::{Nftables, Table, rule};
use super::routing::{self, NO_IPV6, Steer};
use crate::enforce::procfs::Procfs;
use base::error::{Context, Result, ensure, unless};
use egress::{Egress, stand_in};

const TABLE: &str = "stockade";
const NOTE_VERSION: u32 = 1;
/// The start of the name of each of Stockade's interfaces here.
pub(super) const OURS: &str = "stockade-";
pub(super) const HOP: &str = "stockade-hop";
const TUN: &str = "stockade-tun";

/// On the gateway's sockets. Setting it takes CAP_NET_RAW, which no workload with a list may keep.
pub const GATEWAY: u32 = 0x5354_0001;
pub(super) const TO_TUN: u32 = 0x5354_0002;
/// On a flow that somebody outside began.
pub(super) const INBOUND: u32 = 0x5354_0003;

const TUN_ROUTES: u8 = 83;
const STEERING: [Steer; 3] = [
    Steer {
        priority: 10,
        mark: Some(TO_TUN),
        table: Some(TUN_ROUTES),
    },
    Steer {
        priority: 11,
        mark: Some(TO_TUN),
        table: None,
    },
    // After the main table. A socket needs some route before any rule can see its packet.
    Steer {
        priority: 40_000,
        mark: Some(0),
        table: Some(TUN_ROUTES),
    },
];

/// Above the ports that Linux picks by itself.
const PORT: u16 = 61_953;
/// Link-local, so that a program that looks for its pod's address passes over it.
pub(super) const LISTENER: Ipv4Addr = Ipv4Addr::new(169, 254, 53, 5);
const LISTENERS: [IpAddr; 2] = [IpAddr::V4(LISTENER), IpAddr::V6(stand_in::at(1).1)];
/// The workload's own, where no engine gave it any.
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
    let mut table = Table::new(TABLE);
    // Before connection tracking, which must first see a SYN when the gateway writes it back.
    table.chain(
        "sent",
        ("filter", NF_INET_LOCAL_OUT, -300),
        [
            rule().marked(GATEWAY).accept(),
            rule().to(docker).port(IPPROTO_UDP, dns::PORT).accept(),
            rule().to(docker).port(IPPROTO_TCP, dns::PORT).accept(),
            // Docker's resolver really listens on another port, and would pass any name on.
            rule().to(docker).discard(),
            // And its daemon must not get an answer from a listener of the workload's.
            rule()
                .loopback(Out)
                .roots()
                .port(IPPROTO_UDP, dns::PORT)
                .discard(),
            rule()
                .loopback(Out)
                .roots()
                .port(IPPROTO_TCP, dns::PORT)
                .discard(),
            rule().loopback(Out).accept(),
            rule().opening().untrack(),
        ],
    );
    table.chain(
        "sent-by-guest",
        ("filter", NF_INET_PRE_ROUTING, -300),
        [rule().device(In, HOP).opening().untrack()],
    );
    table.chain(
        "steer",
        ("route", NF_INET_LOCAL_OUT, -150),
        [
            rule().flow_is_redirected().accept(),
            rule().marked(GATEWAY).accept(),
            rule().loopback(Out).accept(),
            rule().flow_marked(INBOUND).accept(),
            rule().discovery().accept(),
            rule().mark(TO_TUN),
        ],
    );
    table.chain(
        "arrive",
        ("filter", NF_INET_PRE_ROUTING, -150),
        [
            // With tcp_fwmark_accept, a listener of the workload's would inherit the gateway's mark.
            rule().loopback(In).mark(0),
            rule().flow_is_redirected().accept(),
            rule().flow_marked(INBOUND).accept(),
            rule().device(In, HOP).mark(TO_TUN),
            rule().device(In, OURS).accept(),
            rule().loopback(In).accept(),
            rule().flow_is_new().mark_flow(INBOUND),
        ],
    );
    // Ahead of Docker's own translation.
    table.chain(
        "ask-engine",
        ("nat", NF_INET_LOCAL_OUT, -110),
        [
            rule().marked(GATEWAY).accept(),
            rule()
                .to(docker)
                .protocol(IPPROTO_UDP)
                .redirect((docker, PORT).into()),
            rule()
                .to(docker)
                .protocol(IPPROTO_TCP)
                .redirect((LISTENERS[0], PORT).into()),
        ],
    );
    let admit = |listener| {
        rule()
            .device(In, TUN)
            .opening()
            .redirect((listener, PORT).into())
    };
    table.chain(
        "admit",
        ("nat", NF_INET_PRE_ROUTING, -110),
        LISTENERS.map(admit),
    );
    // This chain alone seals the namespace, whatever its routes and interfaces are or become.
    table.chain(
        "leave",
        ("filter", NF_INET_POST_ROUTING, 0),
        [
            rule().loopback(Out).accept(),
            rule().marked(GATEWAY).accept(),
            rule().device(Out, OURS).accept(),
            rule().flow_marked(INBOUND).replying(true).accept(),
            rule().marked(0).discovery().accept(),
            rule().discard(),
        ],
    );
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
    ensure!(
        note.version == NOTE_VERSION,
        "a newer Stockade has set the network's egress rules"
    );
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
    STEERING
        .into_iter()
        .try_for_each(|it| it.remove(&netlink))?;
    if let Some(index) = find_tun(&netlink)? {
        netlink
            .change(libc::RTM_DELLINK, &link(index, []))
            .context("remove the tun")?;
    }
    Nftables::open()?.remove(TABLE)
}

/// The tun has a carrier while it is open, and only the gateway holds it.
pub fn has_gateway() -> Result<bool> {
    let netlink = Netlink::open()?;
    find_tun(&netlink)?.map_or(Ok(false), |index| netlink.has_carrier(index))
}

/// Whether a gateway has ever been here. It is cheaper to ask than [`find`].
pub fn has_tun() -> Result<bool> {
    Ok(find_tun(&Netlink::open()?)?.is_some())
}

fn find_tun(netlink: &Netlink) -> Result<Option<u32>> {
    netlink.index_of(TUN)
}

/// Whether the gateway listens for IPv6.
pub(super) fn has_ipv6() -> Result<bool> {
    Ok(networks()?.iter().any(|it| it.addr() == LISTENERS[1]))
}

/// The networks that the caller's namespace is on, each with its own address there.
pub fn networks() -> Result<Vec<IpNet>> {
    let addresses: Vec<AddressMessage> = Netlink::open()?
        .dump(libc::RTM_GETADDR)
        .context("list the addresses")?;
    Ok(addresses
        .iter()
        .filter_map(routing::held)
        .map(|(network, _)| network)
        .collect())
}

/// Makes the gateway's descriptors, in the order of its protocol. `is_bare` says that no engine gives the
/// workload a network, and `is_native` that it lives in this namespace.
pub fn open(is_bare: bool, is_native: bool) -> Result<Vec<OwnedFd>> {
    let tun = sys::tap::create_tun(TUN).context("make a tun with /dev/net/tun")?;
    let (netlink, procfs) = (Netlink::open()?, Procfs::open()?);
    let index = netlink.find(TUN)?.index;
    // What comes back has the pod's own address as its source, or one that another interface leads to.
    procfs.write(&format!("sys/net/ipv4/conf/{TUN}/accept_local"), "1")?;
    procfs.write(&format!("sys/net/ipv4/conf/{TUN}/rp_filter"), "2")?;
    netlink.change(libc::RTM_SETLINK, &link(index, [Mtu(u16::MAX.into())]))?;
    netlink.raise(index)?;
    let has_routed_ipv6 = |it: &IpNet| matches!(it.addr(), IpAddr::V6(it) if !it.is_loopback() && !it.is_unicast_link_local());
    let wants_ipv6 = is_bare || networks()?.iter().any(has_routed_ipv6);
    if wants_ipv6 {
        // Docker 20 turns it off for every interface but its own.
        unless(
            &[libc::ENOENT],
            procfs.write(&format!("sys/net/ipv6/conf/{TUN}/disable_ipv6"), "0"),
        )?;
    }
    let engine_dns = UdpSocket::bind((*dns::RESOLVER.ip(), PORT)).context("listen for DNS")?;
    let mut ends = vec![tun, engine_dns.into()];
    for (listener, own) in LISTENERS
        .into_iter()
        .zip(OWN)
        .take(1 + usize::from(wants_ipv6))
    {
        let add = |address: IpAddr, scope| {
            netlink.create(
                libc::RTM_NEWADDR,
                &routing::address(index, address.into(), scope),
            )
        };
        let excuses: &[i32] = if listener.is_ipv6() { &NO_IPV6 } else { &[] };
        if unless(excuses, add(listener, AddressScope::Link))
            .context("give the tun its address")?
            .is_none()
        {
            continue;
        }
        let route = routing::route(TUN_ROUTES, routing::anywhere(listener), index, None);
        if is_bare && is_native {
            add(own, AddressScope::Universe).context("give the workload its address")?;
        }
        netlink
            .create(libc::RTM_NEWROUTE, &route)
            .context("add a route to the tun")?;
        let address = SocketAddr::new(listener, PORT);
        ends.push(listen(address).with_context(|| format!("listen at {address}"))?);
    }
    STEERING.into_iter().try_for_each(|it| it.add(&netlink))?;
    Ok(ends)
}

/// The kernel announces a new IPv6 address from a queue, so it may not be there to bind to yet.
fn listen(address: SocketAddr) -> Result<OwnedFd> {
    let socket = socket2::Socket::new(
        socket2::Domain::for_address(address),
        socket2::Type::STREAM,
        None,
    )?;
    socket.set_reuse_address(true)?;
    socket.set_freebind_v4(true)?;
    socket.bind(&address.into())?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(TcpListener::from(socket).into())
}
