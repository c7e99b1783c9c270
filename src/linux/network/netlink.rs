//! Requests to the kernel over netlink.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    DecodeError, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST,
    NetlinkBuffer, NetlinkHeader, NlasIterator, Parseable, parse_i32, parse_string, parse_u32,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, recv, socket_with};

use crate::enforce::namespaces::Handle;
use base::error::{Context, Error, Result, unless};

/// The kernel never sends a larger datagram in answer to a dump.
const DATAGRAM: usize = 32 * 1024;

/// A network interface.
#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: Vec<u8>,
    /// One of the `ARPHRD_*`.
    pub hardware: u16,
    pub up: bool,
}

impl Link {
    /// Whether packets can leave the namespace through this interface.
    pub fn leads_out(&self) -> bool {
        self.up && self.hardware != libc::ARPHRD_LOOPBACK
    }
}

/// Only these attributes are decoded, so that no newer kernel's or rarer driver's can fail a start.
impl Parseable<[u8]> for Link {
    fn parse(payload: &[u8]) -> Result<Self, DecodeError> {
        let header = LinkHeader::parse(payload)?;
        let mut link = Self {
            index: header.index,
            hardware: header.link_layer_type.into(),
            up: header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in NlasIterator::new(&payload[header.buffer_len()..]) {
            let attribute = attribute?;
            let value = attribute.value();
            match attribute.kind() {
                libc::IFLA_IFNAME => link.name = parse_string(value).unwrap_or_default(),
                libc::IFLA_MTU => link.mtu = parse_u32(value)?,
                libc::IFLA_ADDRESS => link.mac = value.into(),
                _ => {}
            }
        }
        Ok(link)
    }
}

/// A request about the interface `index`, or with 0 about the one that the attributes name.
pub fn link(index: u32, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes.into());
    message
}

#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Netlink {
    /// In the caller's network namespace.
    pub fn open() -> Result<Self> {
        Self::of(None)
    }

    /// `None` stands for the routing protocol.
    pub fn of(protocol: Option<Protocol>) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol);
        socket.map(Self).context("open a netlink socket")
    }

    pub fn open_in(namespace: &Handle) -> Result<Self> {
        namespace.visit(Self::open)
    }

    /// Opens a socket that gets the kernel's notices for these groups.
    pub fn subscribed(groups: u32) -> Result<Self> {
        let netlink = Self::open()?;
        rustix::net::bind(&netlink, &SocketAddrNetlink::new(0, groups))
            .context("subscribe to the kernel's notices")?;
        Ok(netlink)
    }

    /// Waits for the next notices. `None` if the kernel has dropped some.
    pub fn notices(&self) -> Result<Option<Vec<Vec<u8>>>> {
        let mut notices = Vec::new();
        let received = self.receive(|notice| {
            notices.push(notice.payload().to_vec());
            Ok(false)
        });
        Ok(unless(&[libc::ENOBUFS], received)?.map(|_| notices))
    }

    /// The kernel's message about the interface of this name, if there is such an interface.
    fn describe(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        let request = link(0, [LinkAttribute::IfName(name.into())]);
        let answers = self.exchange(libc::RTM_GETLINK, NLM_F_ACK, &request);
        Ok(unless(&[libc::ENODEV], answers)?.and_then(|mut it| it.pop()))
    }

    pub fn index_of(&self, name: &str) -> Result<Option<u32>> {
        let links: Vec<Link> = parse_all(self.describe(name)?)?;
        // The kernel also answers to an interface's alternative names.
        Ok(links.iter().find(|it| it.name == name).map(|it| it.index))
    }

    /// The index of an interface that has to exist.
    pub fn find(&self, name: &str) -> Result<u32> {
        let index = self.index_of(name)?;
        index.with_context(|| format!("link not found: {name}"))
    }

    pub fn has_carrier(&self, name: &str) -> Result<bool> {
        let header = self.describe(name)?.map(|it| LinkHeader::parse(&it));
        let header = header.transpose().map_err(malformed)?;
        Ok(header.is_some_and(|it| it.flags.contains(LinkFlags::LowerUp)))
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let answers = self.exchange(libc::RTM_GETLINK, NLM_F_DUMP, &link(0, []));
        let links = answers.and_then(parse_all);
        links.context("list the network interfaces")
    }

    pub fn set_link(&self, index: u32, attributes: impl Into<Vec<LinkAttribute>>) -> Result<()> {
        self.change(libc::RTM_SETLINK, &link(index, attributes))
    }

    pub fn remove_link(&self, index: u32) -> Result<()> {
        self.change(libc::RTM_DELLINK, &link(index, []))
    }

    /// Brings an interface up.
    pub fn raise(&self, index: u32) -> Result<()> {
        let mut message = link(index, []);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.change(libc::RTM_SETLINK, &message)
    }

    /// Every entry of a table.
    pub fn dump<T: Default + Emitable + Parseable<[u8]>>(&self, kind: u16) -> Result<Vec<T>> {
        parse_all(self.exchange(kind, NLM_F_DUMP, &T::default())?)
    }

    pub fn create(&self, kind: u16, message: &impl Emitable) -> Result<()> {
        self.exchange(kind, NLM_F_ACK | NLM_F_CREATE, message)
            .map(drop)
    }

    /// Fails with EEXIST rather than adding a second.
    pub fn create_new(&self, kind: u16, message: &impl Emitable) -> Result<()> {
        self.exchange(kind, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, message)
            .map(drop)
    }

    pub fn change(&self, kind: u16, message: &impl Emitable) -> Result<()> {
        self.exchange(kind, NLM_F_ACK, message).map(drop)
    }

    pub fn exchange(&self, kind: u16, flags: u16, message: &dyn Emitable) -> Result<Vec<Vec<u8>>> {
        self.converse(&request(kind, flags, &bytes(message)))
    }

    /// Sends encoded requests, and returns the answers that come before the first acknowledgement or end of a dump.
    pub fn converse(&self, requests: &[u8]) -> Result<Vec<Vec<u8>>> {
        if requests.len() > DATAGRAM {
            // Only root may. Without it, a batch that is too large fails below.
            let _ = set_socket_send_buffer_size_force(self, 2 * requests.len());
        }
        rustix::io::write(&self.0, requests)?;
        let mut answers = Vec::new();
        let mut take = |answer: &NetlinkBuffer<&[u8]>| {
            if ![libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&answer.message_type().into()) {
                answers.push(answer.payload().to_vec());
                return Ok(false);
            }
            match answer.payload().get(..4).map(parse_i32) {
                Some(Ok(code @ -4095..0)) => Err(Errno::from_raw_os_error(-code).into()),
                _ => Ok(true),
            }
        };
        while !self.receive(&mut take)? {}
        Ok(answers)
    }

    /// Gives each message of one datagram to `take`, until `take` returns true. Returns whether it did.
    fn receive(&self, mut take: impl FnMut(&NetlinkBuffer<&[u8]>) -> Result<bool>) -> Result<bool> {
        let mut datagram = Vec::with_capacity(DATAGRAM);
        retry_on_intr(|| recv(self, spare_capacity(&mut datagram), RecvFlags::empty()))?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(malformed)?;
            if take(&message)? {
                return Ok(true);
            }
            let length = (message.length() as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
        }
        Ok(false)
    }
}

pub fn request(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let mut header = NetlinkHeader::default();
    (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
    header.length = (header.buffer_len() + body.len()) as u32;
    [&bytes(&header), body].concat()
}

pub fn bytes(message: &dyn Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

pub fn parse_all<T: Parseable<[u8]>>(bodies: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<T>> {
    let parse = |body: Vec<u8>| T::parse(&body).map_err(malformed);
    bodies.into_iter().map(parse).collect()
}

fn malformed(error: DecodeError) -> Error {
    Error::new(format!("malformed netlink message: {error}"))
}
