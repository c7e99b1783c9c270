//! A layout as microVM protocol 1 carries it.

use netlink_packet_core::{DefaultNla, Emitable, NlasIterator, Parseable};
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::netlink::{self, Link, bytes};
use base::error::Result;
use base::mirror::{Mirror, mirror};

#[derive(Debug, Serialize, Deserialize)]
pub struct Carried {
    links: Vec<StoredLink>,
    addresses: Vec<Body>,
    routes: Vec<Body>,
    neighbours: Vec<Body>,
}

mirror! { StoredLink for Link { index: u32, name: String, mtu: u32, mac: Vec<u8>, hardware: u16, up: bool } }

/// A netlink message: the structure of its type, then attributes.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Body {
    fixed: Vec<u8>,
    attributes: Vec<(u16, Vec<u8>)>,
}

impl Carried {
    pub(super) fn of(layout: &Layout) -> Self {
        Self {
            links: Mirror::of(&layout.links),
            addresses: encode(&layout.addresses),
            routes: encode(&layout.routes),
            neighbours: encode(&layout.neighbours),
        }
    }

    pub(super) fn layout(self) -> Result<Layout> {
        Ok(Layout {
            links: self.links.back(),
            addresses: decode(self.addresses)?,
            routes: decode(self.routes)?,
            neighbours: decode(self.neighbours)?,
        })
    }
}

fn encode<T: Default + Emitable>(messages: &[T]) -> Vec<Body> {
    let split = |message: &T| {
        let mut fixed = bytes(message);
        let rest = fixed.split_off(T::default().buffer_len());
        let all = NlasIterator::new(&rest).flatten();
        let attributes = all.map(|it| (it.kind(), it.value().into())).collect();
        Body { fixed, attributes }
    };
    messages.iter().map(split).collect()
}

pub(super) fn decode<T: Parseable<[u8]>>(bodies: Vec<Body>) -> Result<Vec<T>> {
    let join = |Body { fixed, attributes }| {
        let attribute = |(kind, value)| DefaultNla::new(kind, value);
        let attributes = Vec::from_iter(attributes.into_iter().map(attribute));
        [fixed, bytes(&attributes.as_slice())].concat()
    };
    netlink::parse_all(bodies.into_iter().map(join))
}
