//! Gateway protocol 2: what Stockade gives `stockade-gateway`, and what comes back.
//!
//! The [`Orders`] are its standard input. Its standard output is a socket, on which it sends one empty
//! line when it is ready, and then a line of JSON for each `tally::Seen`. When that socket's other
//! direction is shut, it delivers what the workload has sent, reports the rest, and exits. Secrets come later,
//! at a socket of their own: see `secret::deposit`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Egress, Host, Surroundings};

pub const VERSION: u32 = 2;

/// Its further descriptors, in their order. The last is missing where there is no IPv6.
pub const DEPOSITS: i32 = 3;
pub const TUN: i32 = 4;
pub const ENGINE_DNS: i32 = 5;
pub const LISTENERS: [i32; 2] = [6, 7];

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub version: u32,
    pub egress: Egress,
    pub around: Surroundings,
    /// The operator's resolvers, in the order in which to ask them.
    pub resolvers: Vec<SocketAddr>,
    /// Docker's resolver, if the network has one, and the addresses at which a workload means that one.
    pub engine_resolver: Option<(SocketAddr, Vec<IpAddr>)>,
    pub proxy: Option<(Host, u16)>,
    /// What lets a socket through the filter, if the gateway is behind it.
    pub mark: Option<u32>,
}
