//! Asks the kernel, without sending anything, whether an address is the node's.

use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

/// Whether the gateway's own network namespace has the address. If the kernel can't say, it is taken to.
pub fn is_own(address: IpAddr) -> bool {
    let to = SocketAddr::new(address, 1);
    let ask = || {
        let probe = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
        match address {
            // Only an address of the host's own can name an interface.
            IpAddr::V4(it) => probe.set_multicast_if_v4(&it).map(|()| true),
            // The kernel sends to such an address from that same one.
            IpAddr::V6(_) => {
                probe.connect(&to.into())?;
                Ok(probe
                    .local_addr()?
                    .as_socket()
                    .is_some_and(|it| it.ip() == address))
            }
        }
    };
    let is_a_no = |error: std::io::Error| {
        let answers = [
            libc::EADDRNOTAVAIL,
            libc::ENETUNREACH,
            libc::EHOSTUNREACH,
            libc::EAFNOSUPPORT,
        ];
        error.raw_os_error().is_some_and(|it| answers.contains(&it))
    };
    ask().unwrap_or_else(|error| !is_a_no(error))
}
