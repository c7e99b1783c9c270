//! Asks the kernel, without sending anything, whether an address is the node's.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

/// The errors by which the kernel says that it does not have the address.
const NOT_OURS: [Errno; 4] = [
    Errno::ADDRNOTAVAIL,
    Errno::NETUNREACH,
    Errno::HOSTUNREACH,
    Errno::AFNOSUPPORT,
];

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
                let source = probe.local_addr()?.as_socket();
                Ok(source.is_some_and(|it| it.ip() == address))
            }
        }
    };
    ask().unwrap_or_else(|error| {
        Errno::from_io_error(&error).is_none_or(|it| !NOT_OURS.contains(&it))
    })
}
