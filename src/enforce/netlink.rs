//! Requests to the kernel's routing socket, in the caller's network namespace.

use std::os::fd::OwnedFd;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer,
    NlasIterator,
};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

const MESSAGE_HEADER: usize = 16;
/// The kernel never sends a larger datagram in answer to a dump.
const DATAGRAM: usize = 32 * 1024;

/// The body of a message: the fixed structure of its type, then attributes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Body {
    pub fixed: Vec<u8>,
    attributes: Vec<(u16, Vec<u8>)>,
}

impl Body {
    /// A structure of 32-bit fields.
    pub fn of(words: &[u32]) -> Self {
        let fixed = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        Self {
            fixed,
            attributes: Vec::new(),
        }
    }

    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.attributes.push((kind, value.as_ref().to_vec()));
        self
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, [text.as_bytes(), b"\0"].concat())
    }

    pub fn with_nested(self, kind: u16, inner: Self) -> Result<Self> {
        Ok(self.with(kind, inner.encode()?))
    }

    /// Drops the attributes that only describe the state of an entry.
    pub fn keeping(mut self, kinds: &[u16]) -> Self {
        self.attributes.retain(|(kind, _)| kinds.contains(kind));
        self
    }

    pub fn get(&self, kind: u16) -> Option<&[u8]> {
        let found = self.attributes.iter().find(|attribute| attribute.0 == kind);
        found.map(|(_, value)| &value[..])
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.get(kind)?.first_chunk()?))
    }

    /// The `N` bytes of the fixed structure at `offset`.
    pub fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.fixed[offset + index])
    }

    /// Links, addresses and neighbours all keep their interface's index in the second word.
    pub fn interface(&self) -> u32 {
        u32::from_ne_bytes(self.field(4))
    }

    pub fn on_interface(mut self, index: u32) -> Self {
        self.fixed[4..8].copy_from_slice(&index.to_ne_bytes());
        self
    }

    fn encode(self) -> Result<Vec<u8>> {
        let mut bytes = self.fixed;
        let attributes = self
            .attributes
            .into_iter()
            .map(|(kind, value)| DefaultNla::new(kind, value));
        attributes
            .collect::<Vec<_>>()
            .emit(&mut bytes)
            .map_err(|_| Errno::MSGSIZE)?;
        Ok(bytes)
    }

    fn decode(payload: &[u8], fixed_size: usize) -> Result<Self> {
        let (fixed, rest) = payload.split_at_checked(fixed_size).ok_or(Errno::BADMSG)?;
        let attributes = NlasIterator::new(rest).map_err(|_| Errno::BADMSG)?;
        let attributes = attributes
            .map(|nla| (nla.kind_bare(), nla.value().to_vec()))
            .collect();
        Ok(Self {
            fixed: fixed.to_vec(),
            attributes,
        })
    }
}

pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> Result<Self> {
        rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )
        .map(Self)
    }

    /// Every entry of a table whose fixed structure has `fixed_size` bytes.
    pub fn dump(&self, kind: u16, fixed_size: usize) -> Result<Vec<Body>> {
        let request = Body::of(&vec![0; fixed_size / 4]);
        let answers = self.exchange(kind, NLM_F_DUMP, request)?;
        answers
            .iter()
            .map(|payload| Body::decode(payload, fixed_size))
            .collect()
    }

    pub fn create(&self, kind: u16, body: Body) -> Result<()> {
        self.exchange(kind, NLM_F_ACK | NLM_F_CREATE, body)
            .map(drop)
    }

    pub fn change(&self, kind: u16, body: Body) -> Result<()> {
        self.exchange(kind, NLM_F_ACK, body).map(drop)
    }

    fn exchange(&self, kind: u16, flags: u16, body: Body) -> Result<Vec<Vec<u8>>> {
        let body = body.encode()?;
        let length = (MESSAGE_HEADER + body.len()) as u32;
        let flags = NLM_F_REQUEST | flags;
        let request = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &body,
        ];
        rustix::io::write(&self.0, &request.concat())?;

        let (mut answers, mut datagram) = (Vec::new(), vec![0; DATAGRAM]);
        loop {
            let (count, _) = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&self.0, &mut datagram[..], RecvFlags::empty())
            })?;
            let mut rest = &datagram[..count];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new(rest).map_err(|_| Errno::BADMSG)?;
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&message.message_type().into()) {
                    return match message
                        .payload()
                        .first_chunk()
                        .map(|code| i32::from_ne_bytes(*code))
                    {
                        Some(code @ -4095..0) => Err(Errno::from_raw_os_error(-code)),
                        _ => Ok(answers),
                    };
                }
                answers.push(message.payload().to_vec());
                rest = rest
                    .get((message.length() as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }
}
