//! The hop's nftables rules, which tell the guest's packets from those of the pod's own namespace.

use std::net::{IpAddr, Ipv4Addr};

use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT,
    NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
};

use crate::network::dns;
use crate::network::filter::{GATEWAY, HOP, TO_TUN};
use crate::network::nftables::Direction::{In, Out};
use crate::network::nftables::{Table, rule};

pub const TABLE: &str = "stockade-hop";
pub const TO_GUEST: u32 = 0x5354_0004;
/// The mark on a flow that began in the pod's namespace.
const LOCAL: u32 = 0x5354_0005;

/// The address of the guest's router, which is the hop's end in the pod's namespace.
pub const ROUTER: Ipv4Addr = Ipv4Addr::new(169, 254, 53, 9);

/// `forwarder` is the port on the loopback at which a tunnel to the guest's own loopback listens.
pub fn table(guest: IpAddr, forwarder: Option<u16>) -> Table {
    let to_loopback = rule().sent_to(Ipv4Addr::LOCALHOST);
    let forwarded = to_loopback.protocol(IPPROTO_TCP).replying(false);
    let to_relay = |protocol| rule().sent_to(*dns::RELAY.ip()).port(protocol, dns::PORT);
    let mut table = Table::new(TABLE);

    // The host's kernel and the guest's pick ports for one address, and may pick the same.
    let mut chain = table.chain("dial", "filter", NF_INET_LOCAL_OUT, -300);
    chain.add(rule().marked(GATEWAY).own_zone());

    let mut chain = table.chain("arrive", "filter", NF_INET_PRE_ROUTING, -140);
    chain.add(rule().loopback(In).accept());
    chain.add(rule().device(In, HOP).accept());
    chain.add(rule().flow_marked(LOCAL).accept());
    chain.add(rule().discovery().accept());
    chain.add(rule().mark(TO_GUEST));

    let mut chain = table.chain("sent", "route", NF_INET_LOCAL_OUT, -140);
    match forwarder {
        Some(_) => chain.add(rule().sent_to(Ipv4Addr::LOCALHOST).accept()),
        None => chain.add(forwarded.clone().mark(TO_GUEST).accept()),
    }
    chain.add(rule().flow_is_new().mark_flow(LOCAL));
    chain.add(rule().flow_marked(LOCAL).accept());
    chain.add(rule().marked(TO_TUN).accept());
    chain.add(rule().marked(GATEWAY).accept());
    chain.add(rule().discovery().accept());
    chain.add(rule().mark(TO_GUEST));

    // An engine forwards a port by dialling this namespace's loopback.
    let mut chain = table.chain("forward-port", "nat", NF_INET_LOCAL_OUT, -100);
    let loopback = IpAddr::V4(Ipv4Addr::LOCALHOST);
    chain.add(forwarded.redirect(
        forwarder.map_or(guest, |_| loopback),
        forwarder.unwrap_or(0),
    ));
    let mut chain = table.chain("as-router", "nat", NF_INET_POST_ROUTING, 100);
    chain.add(
        rule()
            .device(Out, HOP)
            .from(loopback.into())
            .send_as(ROUTER),
    );

    // The guest reaches a socket of this namespace only where a rule leads it there.
    let mut chain = table.chain("receive", "filter", NF_INET_LOCAL_IN, 0);
    chain.add(rule().flow_is_redirected().accept());
    chain.add(rule().flow_is_known().accept());
    chain.add(to_relay(IPPROTO_UDP).accept());
    chain.add(to_relay(IPPROTO_TCP).accept());
    chain.add(rule().device(In, HOP).discard());

    // This namespace routes only for the guest.
    let mut chain = table.chain("pass", "filter", NF_INET_FORWARD, 0);
    chain.add(rule().device(In, HOP).accept());
    chain.add(rule().device(Out, HOP).accept());
    chain.add(rule().discard());
    table
}
