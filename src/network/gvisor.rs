//! The network namespace that gVisor takes over, and its way to Docker's resolver.
//!
//! runsc takes over each interface that is up and has an address. So a veth pair is added with
//! only the guest's end up. Once runsc has taken that, the other end gets the relay's address.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use netlink_packet_route::AddressFamily::Inet;
use netlink_packet_route::IpProtocol;
use netlink_packet_route::address::AddressScope::Universe;
use netlink_packet_route::link::LinkAttribute::{IfName, LinkInfo};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkInfo as Info};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};

use super::dns::{self, DnsRelay};
use super::format::Saved;
use super::layout::Layout;
use super::netlink::{Netlink, link, pair_address};
use crate::bundle::NamespaceKind::Network;
use crate::enforce::namespaces::{Handle, inode_of};
use crate::error::{Context, Result, unless};

const GUEST_END: &str = "dns0";
const RELAY_END: &str = "dns0-relay";

/// The IPv4 addresses and routes that the engine configured, which runsc removes. `None` if there is
/// only a loopback interface.
pub fn survey() -> Result<Option<Saved>> {
    let netlink = Netlink::open()?;
    let mut links = netlink.links()?;
    links.retain(|link| link.hardware != libc::ARPHRD_LOOPBACK);
    if !links.iter().any(|link| link.up) {
        return Ok(None);
    }
    let mut layout = Layout::read(&netlink, links)?;
    layout
        .addresses
        .retain(|it| (it.header.family, it.header.scope) == (Inet, Universe));
    layout.routes.retain(|it| it.header.address_family == Inet);
    Ok(Some(Saved::of(inode_of("self", Network), &layout)))
}

/// Has `boot` start gVisor with a link to a relay for Docker's resolver.
pub fn with_resolver(saved: &Saved, boot: impl FnOnce() -> Result<()>) -> Result<()> {
    let netlink = Netlink::open()?;
    let raise = |name, address: Ipv4Addr| {
        let index = netlink.find(name)?.index;
        netlink.create(libc::RTM_NEWADDR, &pair_address(index, address, Universe))?;
        netlink.raise(index)
    };
    let peer = InfoData::Veth(InfoVeth::Peer(link(0, [IfName(RELAY_END.into())])));
    let veth = LinkInfo(vec![Info::Kind(InfoKind::Veth), Info::Data(peer)]);
    let added = netlink.create(
        libc::RTM_NEWLINK,
        &link(0, [IfName(GUEST_END.into()), veth]),
    );
    added
        .and_then(|()| raise(GUEST_END, dns::GUEST))
        .context("add a veth pair for the DNS relay")?;
    boot()?;
    raise(RELAY_END, *dns::RELAY.ip()).context("give the DNS relay its address")?;
    // Docker asks about outside names from within this namespace, so it needs the addresses that
    // the guest has taken.
    let restored = saved.layout()?.repeat(&netlink, |index| index);
    let add = |rule: &RuleMessage| netlink.create(libc::RTM_NEWRULE, rule);
    restored
        .and_then(|()| only_dns().iter().try_for_each(add))
        .context("give Docker's resolver its routes back")?;
    DnsRelay::spawn(dns::RELAY, dns::RESOLVER)
}

/// Leaves the namespace at `path` as it was found, unless that is gone or is another by now.
pub fn give_back(path: &Path, saved: &Saved) -> Result<()> {
    let namespace = Handle::open(Network, path).ok();
    let Some(namespace) = namespace.filter(|it| it.inode().ok() == saved.namespace) else {
        return Ok(());
    };
    let netlink = Netlink::open_in(&namespace)?;
    // The engine may have removed an interface already.
    let is_gone = [libc::ENODEV, libc::ENOENT];
    unless(
        &is_gone,
        netlink.change(libc::RTM_DELLINK, &link(0, [IfName(GUEST_END.into())])),
    )?;
    for rule in only_dns() {
        unless(&is_gone, netlink.change(libc::RTM_DELRULE, &rule))?;
    }
    unless(
        &[libc::ENODEV],
        saved.layout()?.repeat(&netlink, |index| index),
    )
    .map(drop)
}

/// The host's kernel sees all of the guest's traffic and would answer it with resets, so these rules
/// leave it no route for anything but DNS.
fn only_dns() -> [RuleMessage; 3] {
    use RuleAttribute::{Destination, DestinationPortRange, IpProtocol as Protocol, Priority};
    let rule = |action, table, dst_len, attributes| {
        let mut rule = RuleMessage::default();
        let header = &mut rule.header;
        (header.family, header.action, header.table, header.dst_len) =
            (Inet, action, table, dst_len);
        rule.attributes = attributes;
        rule
    };
    let (main, start, end) = (libc::RT_TABLE_MAIN, dns::PORT, dns::PORT);
    let to_guest = vec![Priority(100), Destination(IpAddr::V4(dns::GUEST))];
    let queries = vec![
        Priority(101),
        Protocol(IpProtocol::Udp),
        DestinationPortRange(RulePortRange { start, end }),
    ];
    [
        rule(RuleAction::ToTable, main, 32, to_guest),
        rule(RuleAction::ToTable, main, 0, queries),
        rule(RuleAction::Unreachable, 0, 0, vec![Priority(102)]),
    ]
}
