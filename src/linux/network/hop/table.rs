//! The hop's nftables rules, which tell the guest's packets from those of the pod's own namespace.

use std::net::{IpAddr, Ipv4Addr};

use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT,
    NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
};

use crate::network::dns;
use crate::network::filter::{GATEWAY, HOP, TO_TUN};
use crate::network::nftables::Way::{In, Out};
use crate::network::nftables::{Table, rule};

pub const TABLE: &str = "stockade-hop";
pub const TO_GUEST: u32 = 0x5354_0004;
/// On a flow that began in the pod's namespace.
const LOCAL: u32 = 0x5354_0005;

/// The guest's router.
pub const NEAR: Ipv4Addr = Ipv4Addr::new(169, 254, 53, 9);

pub fn table(guest: IpAddr) -> Table {
    let forwarded = || {
        rule()
            .to(Ipv4Addr::LOCALHOST)
            .protocol(IPPROTO_TCP)
            .replying(false)
    };
    let to_relay = |protocol| rule().to(*dns::RELAY.ip()).port(protocol, dns::PORT);
    let mut table = Table::new(TABLE);
    // Two kernels pick ports for one address.
    table.chain(
        "dial",
        ("filter", NF_INET_LOCAL_OUT, -300),
        [rule().marked(GATEWAY).own_zone()],
    );
    table.chain(
        "arrive",
        ("filter", NF_INET_PRE_ROUTING, -140),
        [
            rule().loopback(In).accept(),
            rule().device(In, HOP).accept(),
            rule().flow_marked(LOCAL).accept(),
            rule().discovery().accept(),
            rule().mark(TO_GUEST),
        ],
    );
    table.chain(
        "sent",
        ("route", NF_INET_LOCAL_OUT, -140),
        [
            forwarded().mark(TO_GUEST).accept(),
            rule().flow_is_new().mark_flow(LOCAL),
            rule().flow_marked(LOCAL).accept(),
            rule().marked(TO_TUN).accept(),
            rule().marked(GATEWAY).accept(),
            rule().discovery().accept(),
            rule().mark(TO_GUEST),
        ],
    );
    // An engine forwards a port by dialling this namespace's loopback.
    table.chain(
        "forward-port",
        ("nat", NF_INET_LOCAL_OUT, -100),
        [forwarded().redirect((guest, 0).into())],
    );
    table.chain(
        "as-router",
        ("nat", NF_INET_POST_ROUTING, 100),
        [rule()
            .device(Out, HOP)
            .from(Ipv4Addr::LOCALHOST)
            .send_as(NEAR)],
    );
    // The guest reaches no socket of this namespace but by a rule, and nobody else is routed for.
    table.chain(
        "receive",
        ("filter", NF_INET_LOCAL_IN, 0),
        [
            rule().flow_is_redirected().accept(),
            rule().flow_is_known().accept(),
            to_relay(IPPROTO_UDP).accept(),
            to_relay(IPPROTO_TCP).accept(),
            rule().device(In, HOP).discard(),
        ],
    );
    table.chain(
        "pass",
        ("filter", NF_INET_FORWARD, 0),
        [
            rule().device(In, HOP).accept(),
            rule().device(Out, HOP).accept(),
            rule().discard(),
        ],
    );
    table
}
