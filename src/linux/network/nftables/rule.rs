//! One rule, in words close to those of `nft`.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::{attribute, nest, number, text};

const REGISTER: u32 = 1;

/// Attributes that hold these numbers, and whose kinds count from 1.
fn numbers(values: &[u32]) -> Vec<u8> {
    let numbered = (1..).zip(values);
    numbered.flat_map(|(kind, &it)| number(kind, it)).collect()
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(1, value)])
}

/// The numbers are those of `nf_tables.h`, where each kind of expression counts its attributes from 1.
#[derive(Clone, Default)]
pub struct Rule(pub(super) Vec<Vec<u8>>);

#[derive(Clone, Copy)]
pub enum Direction {
    In = libc::NFT_META_IIFNAME as isize,
    Out = libc::NFT_META_OIFNAME as isize,
}

pub fn rule() -> Rule {
    Rule::default()
}

impl Rule {
    fn with(mut self, name: &str, attributes: &[Vec<u8>]) -> Self {
        self.0.push(nest(1, &[text(1, name), nest(2, attributes)]));
        self
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        let test = numbers(&[REGISTER, operator as u32]);
        self.with("cmp", &[test, data(3, value)])
    }

    fn is(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    fn masked(self, mask: &[u8]) -> Self {
        let operands = numbers(&[REGISTER, REGISTER, mask.len() as u32]);
        let xor = data(5, &vec![0; mask.len()]);
        self.with("bitwise", &[operands, data(4, mask), xor])
    }

    fn load(self, register: u32, value: &[u8]) -> Self {
        self.with("immediate", &[number(1, register), data(2, value)])
    }

    fn meta(self, key: i32) -> Self {
        self.with("meta", &[numbers(&[REGISTER, key as u32])])
    }

    fn payload(self, header: i32, offset: u32, length: u32) -> Self {
        let place = numbers(&[REGISTER, header as u32, offset, length]);
        self.with("payload", &[place])
    }

    /// Loads bytes from the header of a packet of this protocol.
    fn header_of(self, protocol: i32, offset: u32, length: u32) -> Self {
        self.protocol(protocol)
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length)
    }

    fn ct(self, key: i32) -> Self {
        self.with("ct", &[numbers(&[REGISTER, key as u32])])
    }

    fn ct_has(self, key: i32, bits: u32) -> Self {
        self.ct(key)
            .masked(&bits.to_ne_bytes())
            .compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    fn verdict(self, code: i32, chain: Option<&str>) -> Self {
        let mut verdict = vec![number(1, code as u32)];
        verdict.extend(chain.map(|it| text(2, it)));
        self.with("immediate", &[number(1, 0), nest(2, &[nest(2, &verdict)])])
    }

    /// An interface whose name starts with `prefix`. It need not exist yet.
    pub fn device(self, direction: Direction, prefix: &str) -> Self {
        self.meta(direction as i32).is(prefix.as_bytes())
    }

    pub fn loopback(self, direction: Direction) -> Self {
        self.device(direction, "lo\0")
    }

    pub fn marked(self, mark: u32) -> Self {
        self.meta(libc::NFT_META_MARK).is(&mark.to_ne_bytes())
    }

    /// The socket belongs to the host's root.
    pub fn sent_by_root(self) -> Self {
        self.meta(libc::NFT_META_SKUID).is(&[0; 4])
    }

    fn family_of(self, address: IpAddr) -> Self {
        self.meta(libc::NFT_META_NFPROTO).is(&[family(address)])
    }

    pub fn from(self, range: IpNet) -> Self {
        self.address([12, 8], range)
    }

    pub fn to(self, range: IpNet) -> Self {
        self.address([16, 24], range)
    }

    pub fn sent_to(self, address: Ipv4Addr) -> Self {
        self.to(IpNet::V4(address.into()))
    }

    /// `offsets` are those in the headers of IPv4 and of IPv6.
    fn address(self, offsets: [u32; 2], range: IpNet) -> Self {
        let value = octets(range.addr());
        let offset = offsets[usize::from(range.addr().is_ipv6())];
        let rule = self.family_of(range.addr());
        let loaded = rule.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, value.len() as u32);
        match range.prefix_len() == range.max_prefix_len() {
            true => loaded.is(&value),
            false => loaded.masked(&octets(range.netmask())).is(&value),
        }
    }

    pub fn protocol(self, protocol: i32) -> Self {
        self.meta(libc::NFT_META_L4PROTO).is(&[protocol as u8])
    }

    pub fn port(self, protocol: i32, port: u16) -> Self {
        self.header_of(protocol, 2, 2).is(&port.to_be_bytes())
    }

    /// The first packet of a TCP connection: SYN without ACK.
    pub fn syn(self) -> Self {
        let flags = self.header_of(libc::IPPROTO_TCP, 13, 1);
        flags.masked(&[0x12]).is(&[0x02])
    }

    /// Neighbour and multicast discovery, which IPv6 has in the place of ARP: ICMPv6's types from 130 to 143.
    pub fn discovery(self) -> Self {
        self.header_of(libc::IPPROTO_ICMPV6, 0, 1)
            .compare(libc::NFT_CMP_GTE, &[130])
            .compare(libc::NFT_CMP_LTE, &[143])
    }

    pub fn flow_is_new(self) -> Self {
        self.ct_has(libc::NFT_CT_STATE, 1 << 3)
    }

    /// Established, or related to one that is.
    pub fn flow_is_known(self) -> Self {
        self.ct_has(libc::NFT_CT_STATE, 1 << 1 | 1 << 2)
    }

    pub fn flow_is_redirected(self) -> Self {
        self.ct_has(libc::NFT_CT_STATUS, 1 << 5)
    }

    pub fn flow_marked(self, mark: u32) -> Self {
        self.ct(libc::NFT_CT_MARK).is(&mark.to_ne_bytes())
    }

    pub fn replying(self, wanted: bool) -> Self {
        self.ct(libc::NFT_CT_DIRECTION).is(&[wanted.into()])
    }

    pub fn mark(self, mark: u32) -> Self {
        let store = [number(2, libc::NFT_META_MARK as u32), number(3, REGISTER)];
        self.load(REGISTER, &mark.to_ne_bytes())
            .with("meta", &store)
    }

    pub fn mark_flow(self, mark: u32) -> Self {
        let store = [number(2, libc::NFT_CT_MARK as u32), number(4, REGISTER)];
        self.load(REGISTER, &mark.to_ne_bytes()).with("ct", &store)
    }

    /// Keeps the flow apart from any other with the same addresses and ports, in its first direction.
    pub fn own_zone(self) -> Self {
        let zone = [
            number(2, libc::NFT_CT_ZONE as u32),
            attribute(3, &[0]),
            number(4, REGISTER),
        ];
        self.load(REGISTER, &1u16.to_ne_bytes()).with("ct", &zone)
    }

    pub fn untrack(self) -> Self {
        self.with("notrack", &[])
    }

    /// Port 0 leaves the port as it is.
    pub fn redirect(self, address: IpAddr, port: u16) -> Self {
        self.translate(libc::NFT_NAT_DNAT, address, port)
    }

    pub fn send_as(self, source: Ipv4Addr) -> Self {
        self.translate(libc::NFT_NAT_SNAT, source.into(), 0)
    }

    fn translate(self, which: i32, address: IpAddr, port: u16) -> Self {
        let mut nat = vec![numbers(&[which as u32, family(address).into(), REGISTER])];
        nat.extend((port != 0).then(|| number(5, REGISTER + 1)));
        self.family_of(address)
            .load(REGISTER, &octets(address))
            .load(REGISTER + 1, &port.to_be_bytes())
            .with("nat", &nat)
    }

    /// Ends this chain. Later ones still see the packet.
    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT, None)
    }

    pub fn discard(self) -> Self {
        self.verdict(libc::NF_DROP, None)
    }

    /// The rest of this chain is passed over.
    pub fn go_to(self, chain: &str) -> Self {
        self.verdict(libc::NFT_GOTO, Some(chain))
    }

    /// Drops a segment of TCP, and answers it with a reset.
    pub fn reset(self) -> Self {
        self.with("reject", &[number(1, libc::NFT_REJECT_TCP_RST as u32)])
    }

    /// Drops a packet, and answers that its port is closed.
    pub fn refuse(self) -> Self {
        let code = attribute(2, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        let kind = number(1, libc::NFT_REJECT_ICMPX_UNREACH as u32);
        self.with("reject", &[kind, code])
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(it) => it.octets().to_vec(),
        IpAddr::V6(it) => it.octets().to_vec(),
    }
}

fn family(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(_) => libc::NFPROTO_IPV4 as u8,
        IpAddr::V6(_) => libc::NFPROTO_IPV6 as u8,
    }
}
