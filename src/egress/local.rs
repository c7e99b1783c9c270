//! The local rule: what a confined workload can't reach, whatever its list says and without one.
//!
//! The kernel enforces it in an engine's network, and a gateway judges by it too.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{is_among, v4, v6};
use super::host::parse_port;
use super::{Rule, joined};
use base::error::{Context, Error, Result};

const LINK_LOCAL: [IpNet; 2] = [v4([169, 254, 0, 0], 16), v6(&[0xfe80], 10)];

/// Where a cloud answers a node with its credentials or its settings, outside the link-local ranges.
const PLATFORM: [IpNet; 9] = [
    // Azure.
    v4([168, 63, 129, 16], 32),
    // Alibaba.
    v4([100, 100, 100, 200], 32),
    v6(&[0xfd00, 0x100, 0, 0, 0, 0, 0x100, 0x200], 128),
    // Oracle.
    v4([192, 0, 0, 192], 32),
    v6(&[0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
    // AWS, with its pod identity agent.
    v6(&[0xfd00, 0xec2], 64),
    // Google.
    v6(&[0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128),
    // Akamai.
    v6(&[0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128),
    // Scaleway.
    v6(&[0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128),
];

/// What both confined tiers keep out of reach.
pub fn closed_ranges() -> impl Iterator<Item = IpNet> {
    LINK_LOCAL.into_iter().chain(PLATFORM)
}

pub fn is_link_local(range: &IpNet) -> bool {
    LINK_LOCAL.iter().any(|it| it.contains(range))
}

pub fn is_closed(range: &IpNet) -> bool {
    closed_ranges().any(|it| it.contains(range))
}

/// The IPv6 addresses that a NAT64 translator turns into an IPv4 `range`.
pub fn through_nat64(range: &IpNet) -> Option<IpNet> {
    let IpNet::V4(range) = range else { return None };
    let [.., high, low] = range.addr().to_ipv6_mapped().segments();
    let segments = [0x64, 0xff9b, 0, 0, 0, 0, high, low];
    Some(v6(&segments, 96 + range.prefix_len()))
}

/// One entry of `local_access`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Exception {
    /// `None` is each of the node's own addresses.
    pub range: Option<IpNet>,
    /// `None` is every port, and every protocol.
    pub port: Option<u16>,
}

impl Exception {
    /// What an egress rule allows, if it is one for addresses.
    pub fn of(rule: &Rule) -> Option<Self> {
        let (range, port) = rule.addresses()?;
        let range = Some(range);
        Some(Self { range, port })
    }

    pub fn covers(&self, other: &Self) -> bool {
        let has_range = match (self.range, other.range) {
            (Some(ours), Some(theirs)) => ours.contains(&theirs),
            (ours, theirs) => ours == theirs,
        };
        has_range && self.port.is_none_or(|it| other.port == Some(it))
    }

    /// Whether it is for a single address, and that is among `node`.
    pub fn names_one_of(&self, node: &[IpNet]) -> bool {
        self.single().is_some_and(|it| is_among(it, node))
    }

    /// Its address, if it has only one and that is not closed for another reason than being the node's.
    pub fn single(&self) -> Option<IpAddr> {
        let is_single = |it: &IpNet| it.prefix_len() == it.max_prefix_len() && !is_closed(it);
        self.range.filter(is_single).map(|it| it.addr())
    }
}

impl FromStr for Exception {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let of_node = |port| Self { range: None, port };
        match text.trim().split_once(':').unwrap_or((text.trim(), "*")) {
            ("node", "*") => Ok(of_node(None)),
            ("node", port) => Ok(of_node(Some(parse_port(port)?))),
            _ => Self::of(&text.parse()?).with_context(|| {
                format!("{text:?} is not an address, a range, \"node\" or \"node:PORT\"")
            }),
        }
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.range, self.port) {
            (Some(range), port) => Rule::for_addresses(range, port).fmt(out),
            (None, Some(port)) => write!(out, "node:{port}"),
            (None, None) => out.write_str("node"),
        }
    }
}

stored_as_text!(Exception, Exception::from_str);

/// The record, the audit log and the evidence store it under these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalRule {
    /// Whether the node's own addresses are out of reach too.
    pub closes_node: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exceptions: Vec<Exception>,
    /// The operator's resolvers that the rule could otherwise close. Their port 53 stays open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resolvers: Vec<IpAddr>,
    /// What stays open to a gateway alone: the operator's proxy, and resolvers on another port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub for_gateway: Vec<Exception>,
}

impl LocalRule {
    /// Why the rule keeps a workload from `address`, if it does. With no `port`, an exception for any port opens it.
    pub fn denial(&self, address: IpAddr, port: Option<u16>, is_nodes: bool) -> Option<String> {
        let (what, is_only_nodes) = match () {
            () if is_among(address, &LINK_LOCAL) => ("link-local", false),
            () if is_among(address, &PLATFORM) => ("a cloud's platform endpoint", false),
            () if is_nodes && self.closes_node => ("the node's own", true),
            () => return None,
        };
        let opens = |it: &Exception| {
            it.range
                .map_or(is_only_nodes, |range| is_among(address, &[range]))
                && it.port.zip(port).is_none_or(|(open, asked)| open == asked)
        };
        let reason = format!("{address} is {what}, and local_access does not open it");
        (!self.exceptions.iter().any(opens)).then_some(reason)
    }

    /// Whether its exceptions leave nothing to enforce.
    pub fn is_void(&self) -> bool {
        let is_open = |range: IpNet| {
            let (range, port) = (Some(range), None);
            let all = Exception { range, port };
            self.exceptions.iter().any(|it| it.covers(&all))
        };
        is_open(IpNet::new_assert(Ipv4Addr::UNSPECIFIED.into(), 0)) && is_open(v6(&[], 0))
    }
}

impl fmt::Display for LocalRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.closes_node {
            true => "no link-local address, platform endpoint or address of the node's",
            false => "no link-local address or platform endpoint",
        })?;
        if !self.exceptions.is_empty() {
            write!(out, ", except {}", joined(&self.exceptions))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_denied(closes_node: bool, exceptions: &str, address: &str, port: u16) -> bool {
        let exceptions = exceptions.split_whitespace().map(|it| it.parse().unwrap());
        let rule = LocalRule {
            closes_node,
            exceptions: exceptions.collect(),
            ..LocalRule::default()
        };
        let node = ["10.0.0.1/32", "169.254.20.10/32"].map(|it| it.parse().unwrap());
        let address = address.parse().unwrap();
        rule.denial(address, Some(port), is_among(address, &node))
            .is_some()
    }

    #[test]
    fn every_clouds_endpoint_is_closed_in_each_of_its_spellings() {
        let closed = "169.254.169.254 169.254.170.2 169.254.0.23 168.63.129.16 100.100.100.200 192.0.0.192 \
            fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fd00:42::42 \
            fd00:100::100:200 fe80::a9fe:a9fe ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe::1";
        for address in closed.split_whitespace() {
            assert!(is_denied(false, "node", address, 80), "{address}");
        }
        for address in ["10.0.0.1", "168.63.129.17", "fd00::1", "203.0.113.7"] {
            assert!(!is_denied(false, "", address, 80), "{address}");
        }
        let translated = through_nat64(&LINK_LOCAL[0]).unwrap();
        assert_eq!(translated.to_string(), "64:ff9b::a9fe:0/112");
    }

    #[test]
    fn an_exception_opens_only_its_own_addresses_and_port() {
        for (exceptions, address, port, denied) in [
            ("", "10.0.0.1", 22, true),
            ("", "::ffff:10.0.0.1", 22, true),
            ("", "10.0.0.2", 22, false),
            ("node", "10.0.0.1", 22, false),
            ("node", "169.254.20.10", 22, true),
            ("node:80", "10.0.0.1", 80, false),
            ("node:80", "10.0.0.1", 22, true),
            ("10.0.0.0/8:22", "10.0.0.1", 22, false),
            ("169.254.170.23:80", "169.254.170.23", 80, false),
            ("169.254.170.23:80", "169.254.170.23", 81, true),
            ("169.254.170.23:80", "169.254.169.254", 80, true),
        ] {
            let found = is_denied(true, exceptions, address, port);
            assert_eq!(found, denied, "{exceptions}: {address}:{port}");
        }
    }

    #[test]
    fn an_exception_reads_back_as_it_is_shown_and_takes_no_name() {
        for text in ["node", "node:80", "10.0.0.0/8:53", "[fe80::1]:80", "::/0"] {
            assert_eq!(text.parse::<Exception>().unwrap().to_string(), text);
        }
        for text in ["example.com", "public", "nodes", "node:0", "node:http"] {
            assert!(text.parse::<Exception>().is_err(), "{text}");
        }
    }
}
