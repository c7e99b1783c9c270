//! The packets that come out of the tun, and the answers that go in.

use std::net::IpAddr::{self, V4, V6};
use std::net::SocketAddr;

use etherparse::TransportSlice::{Icmpv4, Icmpv6, Tcp, Udp};
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, Ipv4Header, NetSlice, PacketBuilder,
    PacketBuilderStep, SlicedPacket, icmpv4, icmpv6,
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
    /// With its sequence number.
    Syn(u32),
    /// With its payload.
    Datagram(Vec<u8>),
    /// A ping, another protocol, or a fragment.
    Other,
}

impl Packet {
    /// `None` for what deserves no answer: junk, an error, a stray segment, or a packet for a group.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to) = match sliced.net? {
            NetSlice::Ipv4(it) => addresses(it.header().source(), it.header().destination()),
            NetSlice::Ipv6(it) => addresses(it.header().source(), it.header().destination()),
            NetSlice::Arp(_) => return None,
        };
        let ports = match &sliced.transport {
            Some(Tcp(it)) => [it.source_port(), it.destination_port()],
            Some(Udp(it)) => [it.source_port(), it.destination_port()],
            _ => [0; 2],
        };
        let kind = match sliced.transport {
            Some(Tcp(it)) if it.syn() && !it.ack() && !it.rst() => Kind::Syn(it.sequence_number()),
            Some(Udp(it)) => Kind::Datagram(it.payload().into()),
            _ if to.is_multicast() => return None,
            Some(Icmpv4(it)) if it.type_u8() == icmpv4::TYPE_ECHO_REQUEST => Kind::Other,
            Some(Icmpv6(it)) if it.type_u8() == icmpv6::TYPE_ECHO_REQUEST => Kind::Other,
            None => Kind::Other,
            Some(_) => return None,
        };
        let kept = match kind {
            Kind::Syn(_) => bytes,
            _ => &bytes[..bytes.len().min(QUOTED)],
        };
        Some(Self {
            from: (from, ports[0]).into(),
            to: (to, ports[1]).into(),
            kind,
            bytes: kept.into(),
        })
    }

    /// The packet that makes the sender fail at once, with ECONNREFUSED.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let start = self.answer_header()?;
        let mut answer = Vec::new();
        let quoted = &self.bytes[..self.bytes.len().min(QUOTED)];
        match self.kind {
            Kind::Syn(sequence) => {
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
        let start = self.answer_header()?.udp(self.to.port(), self.from.port());
        start.write(&mut answer, payload).ok()?;
        Some(answer)
    }

    fn answer_header(&self) -> Option<PacketBuilderStep<IpHeaders>> {
        Some(match (self.to.ip(), self.from.ip()) {
            (V4(from), V4(to)) => {
                let header = Ipv4Header::new(0, HOPS, IpNumber::UDP, from.octets(), to.octets());
                let mut header = header.ok()?;
                // The way to a guest may be narrower than the tun.
                header.dont_fragment = false;
                PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
            }
            (V6(from), V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
            _ => return None,
        })
    }
}

fn addresses<T: Into<IpAddr>>(from: T, to: T) -> (IpAddr, IpAddr) {
    (from.into(), to.into())
}
