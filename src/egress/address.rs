//! Which addresses are public, and which one an IPv6 form stands for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use base::error::{Result, bail};

pub(super) const fn v4(address: [u8; 4], length: u8) -> IpNet {
    let [a, b, c, d] = address;
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length))
}

/// The groups after `start` are zero.
pub(super) const fn v6(start: &[u16], length: u8) -> IpNet {
    let (mut bits, mut index) = (0, 0);
    while index < start.len() {
        bits |= (start[index] as u128) << (112 - 16 * index);
        index += 1;
    }
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_bits(bits), length))
}

/// The documentation ranges are left out on purpose, so that tests can use them.
const NOT_PUBLIC: [IpNet; 21] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    // Shared, with Alibaba's metadata service.
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    // The IETF's own, with Oracle's old metadata service; and 6to4 relays.
    v4([192, 0, 0, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    stand_in::RANGES[0],
    // Multicast, reserved and broadcast.
    v4([224, 0, 0, 0], 3),
    // Azure's platform address, and IBM Cloud's service networks.
    v4([168, 63, 129, 16], 32),
    v4([161, 26, 0, 0], 16),
    v4([166, 8, 0, 0], 14),
    // The ranges that GKE gives to a cluster's Services.
    v4([34, 118, 224, 0], 20),
    v6(&[0x2600, 0x2d00, 0, 4], 64),
    // All that is not global unicast.
    v6(&[0, 0], 3),
    v6(&[0x4000, 0], 2),
    v6(&[0x8000, 0], 1),
    // The IETF's own, with Teredo.
    v6(&[0x2001, 0], 23),
    // 6to4. A single such address is judged by its `effective_address`.
    v6(&[0x2002, 0], 16),
];

/// The IPv4 address that a mapped, NAT64 or 6to4 address reaches. Any other is itself.
pub fn effective_address(address: IpAddr) -> IpAddr {
    let IpAddr::V6(long) = address else {
        return address;
    };
    match long.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => address,
    }
}

/// Whether one of `ranges` has the address, or the one that it means.
pub fn is_among(address: IpAddr, ranges: &[IpNet]) -> bool {
    let forms = [address.to_canonical(), effective_address(address)];
    let has_it = |range: &IpNet| forms.iter().any(|it| range.contains(it));
    ranges.iter().any(has_it)
}

/// `local` are the networks of the node and the pod.
pub(super) fn is_public(address: IpAddr, local: &[IpNet]) -> bool {
    let meant = effective_address(address);
    !NOT_PUBLIC.iter().chain(local).any(|it| it.contains(&meant))
        && !local.iter().any(|it| it.contains(&address))
}

pub(super) fn is_all_public(range: &IpNet) -> bool {
    let overlaps = |it: &IpNet| it.contains(range) || range.contains(it);
    !NOT_PUBLIC.iter().any(overlaps)
}

/// An address, or a range such as `10.0.0.0/8`.
pub fn parse_range(text: &str) -> Result<IpNet> {
    let single = |_| text.parse::<IpAddr>().map(IpNet::from);
    let Ok(range) = text.parse().or_else(single) else {
        bail!("{text:?} is not an address, or a range such as 203.0.113.0/24");
    };
    let (network, address) = (range.trunc(), range.addr());
    if range != network {
        bail!("{range} has bits set beyond its length. Write {network} or {address}");
    }
    Ok(match (address.to_canonical(), range) {
        (IpAddr::V4(short), IpNet::V6(long)) => v4(short.octets(), long.prefix_len() - 96),
        _ => range,
    })
}

/// The addresses that the gateway gives out for names, so that a connection tells which name it is for.
/// They come from the ranges for benchmarks, which no real host has.
pub mod stand_in {
    use super::*;

    pub const RANGES: [IpNet; 2] = [v4([198, 18, 0, 0], 15), v6(&[0x2001, 2], 48)];
    /// The offset of the first stand-in. The addresses before it are for the ends of Stockade's own links.
    const FIRST: u32 = 256;

    /// The address at `offset` in each of the ranges.
    pub const fn at(offset: u32) -> (Ipv4Addr, Ipv6Addr) {
        (
            Ipv4Addr::from_bits(0xc612_0000 + offset),
            Ipv6Addr::from_bits((0x2001_0002 << 96) + offset as u128),
        )
    }

    pub fn of(index: u16) -> (Ipv4Addr, Ipv6Addr) {
        at(FIRST + u32::from(index))
    }

    pub fn index(address: IpAddr) -> Option<u16> {
        let (short, long) = of(0);
        match address {
            IpAddr::V4(it) => it.to_bits().checked_sub(short.to_bits())?.try_into().ok(),
            IpAddr::V6(it) => it.to_bits().checked_sub(long.to_bits())?.try_into().ok(),
        }
    }
}

#[test]
fn an_address_is_judged_as_the_one_that_it_means() {
    let local = ["198.51.100.0/24".parse().unwrap()];
    let judge = |text: &str| is_public(text.parse().unwrap(), &local);
    let hidden = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.169.254 172.31.255.255 192.168.0.1 224.0.0.1 \
        255.255.255.255 168.63.129.16 100.100.100.200 192.0.0.192 198.18.1.0 198.51.100.9 :: ::1 ::10.0.0.1 fe80::1 \
        fd00:ec2::254 ff02::1 ::ffff:10.0.0.1 ::ffff:169.254.169.254 64:ff9b::a00:1 64:ff9b:1::1 2002:a9fe:a9fe::1 \
        2001:0:1::1 ::ffff:198.51.100.9 34.118.224.1 34.118.239.255 2600:2d00:0:4::a";
    for address in hidden.split_whitespace() {
        assert!(!judge(address), "{address}");
    }
    let public = "203.0.113.7 192.0.2.1 172.32.0.0 223.255.255.255 2001:db8::1 ::ffff:203.0.113.7 \
        64:ff9b::cb00:7107 2002:cb00:7107::1 34.118.240.0";
    for address in public.split_whitespace() {
        assert!(judge(address), "{address}");
    }
}
