//! Docker's resolver at 127.0.0.11, for a guest that has a loopback interface of its own.
//!
//! Docker 28 writes that address into `resolv.conf` only after `create` has mounted the file. So the
//! file is left alone, and the address is made to work: a relay in the guest passes queries over a
//! card of their own to a relay on the host.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::backend::dns::{self, Relay};
use crate::bundle::Spec;
use crate::enforce::netlink::Body;
use crate::error::Result;

/// The name of that card in the guest.
pub const CARD: &str = "resolver";

pub const HOST: SocketAddrV4 = SocketAddrV4::new(dns::ADDRESS, dns::PORT);
pub const GUEST: Ipv4Addr = Ipv4Addr::from_bits(dns::ADDRESS.to_bits() + 1);

pub fn is_wanted(spec: &Spec) -> Result<bool> {
    Ok(dns::resolv_conf(spec, dns::ADDRESS)?.is_some())
}

/// The request that gives an interface one of the two addresses.
pub fn address(interface: u32, address: Ipv4Addr) -> Body {
    let head = [libc::AF_INET as u8, 30, 0, libc::RT_SCOPE_LINK];
    Body::of(&[u32::from_ne_bytes(head), interface]).with(libc::IFA_LOCAL, address.octets())
}

/// Each relay dies with its caller.
pub fn serve_on_host() -> Result<()> {
    Relay::spawn(HOST, dns::RESOLVER)
}

pub fn serve_in_guest() -> Result<()> {
    Relay::spawn(dns::RESOLVER, HOST)
}
