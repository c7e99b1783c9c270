//! Where a workload looks for names.

use std::net::{Ipv4Addr, SocketAddrV4};

pub const PORT: u16 = 53;
pub const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Docker's resolver, in the network namespace of a container on a user-defined network.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), PORT);
