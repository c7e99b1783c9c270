//! The packets that come out of the tun, and the answers that go in.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, Ipv4Header, NetSlice, PacketBuilder,
    PacketBuilderStep, SlicedPacket, TransportSlice, icmpv4, icmpv6,
};

const HOPS: u8 = 64;
/// Enough of a packet for its sender's kernel to find the socket.
const QUOTED: usize = 128;

pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub kind: Kind,
    /// All of a SYN, and the start of any other.
    pub bytes: Vec<u8>,
}

pub enum Kind {
    /// A SYN, with its sequence number.
    Opening(u32),
    /// With its payload.
    Datagram(Vec<u8>),
    /// A ping, another protocol, or a fragment.
    Other,
}

impl Packet {
    /// `None` for what deserves no answer: junk, an error, a stray segment, or a packet for a group.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to): (IpAddr, IpAddr) = match sliced.net? {
            NetSlice::Ipv4(it) => (
                it.header().source_addr().into(),
                it.header().destination_addr().into(),
            ),
            NetSlice::Ipv6(it) => (
                it.header().source_addr().into(),
                it.header().destination_addr().into(),
            ),
            NetSlice::Arp(_) => return None,
        };
        let (ports, kind) = match sliced.transport {
            Some(TransportSlice::Tcp(it)) if it.syn() && !it.ack() && !it.rst() => (
                [it.source_port(), it.destination_port()],
                Kind::Opening(it.sequence_number()),
            ),
            Some(TransportSlice::Udp(it)) => (
                [it.source_port(), it.destination_port()],
                Kind::Datagram(it.payload().into()),
            ),
            _ if to.is_multicast() => return None,
            Some(TransportSlice::Icmpv4(it)) if it.type_u8() == icmpv4::TYPE_ECHO_REQUEST => {
                ([0; 2], Kind::Other)
            }
            Some(TransportSlice::Icmpv6(it)) if it.type_u8() == icmpv6::TYPE_ECHO_REQUEST => {
                ([0; 2], Kind::Other)
            }
            None => ([0; 2], Kind::Other),
            Some(_) => return None,
        };
        let kept = match kind {
            Kind::Opening(_) => bytes,
            _ => &bytes[..bytes.len().min(QUOTED)],
        };
        Some(Self {
            from: (from, ports[0]).into(),
            to: (to, ports[1]).into(),
            kind,
            bytes: kept.into(),
        })
    }

    /// What makes its sender fail at once, with ECONNREFUSED.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let (start, mut answer) = (start(self.to, self.from)?, Vec::new());
        let quoted = &self.bytes[..self.bytes.len().min(QUOTED)];
        match self.kind {
            Kind::Opening(sequence) => {
                let reset = start.tcp(self.to.port(), self.from.port(), 0, 0).rst();
                reset.ack(sequence.wrapping_add(1)).write(&mut answer, &[])
            }
            _ if self.to.is_ipv4() => {
                let kind = Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port);
                start.icmpv4(kind).write(&mut answer, quoted)
            }
            _ => {
                let kind = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port);
                start.icmpv6(kind).write(&mut answer, quoted)
            }
        }
        .ok()?;
        Some(answer)
    }

    /// A datagram to its sender, from where it was sent.
    pub fn reply(&self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut answer = Vec::new();
        start(self.to, self.from)?
            .udp(self.to.port(), self.from.port())
            .write(&mut answer, payload)
            .ok()?;
        Some(answer)
    }
}

fn start(from: SocketAddr, to: SocketAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    Some(match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header =
                Ipv4Header::new(0, HOPS, IpNumber::UDP, from.octets(), to.octets()).ok()?;
            // The way to a guest may be narrower than the tun.
            header.dont_fragment = false;
            PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
        _ => return None,
    })
}
