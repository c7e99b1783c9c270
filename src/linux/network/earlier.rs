//! Before 0.2.0, a guest took over the interfaces of its network namespace, and its record says what it took.
//! This puts that back when such a container is deleted.

use netlink_packet_route::AddressFamily::Inet;
use netlink_packet_route::link::LinkAttribute::IfName;
use netlink_packet_route::rule::{RuleAttribute, RuleMessage};
use netlink_packet_route::tc::{TcHandle, TcMessage};

use super::format::{Body, decode};
use super::layout::Layout;
use super::netlink::{Netlink, link};
use crate::enforce::namespaces::Handle;
use base::error::{Result, unless};

/// The engine may have removed an interface already.
const IS_GONE: [i32; 3] = [libc::ENODEV, libc::ENOENT, libc::EINVAL];

/// What the record of a gVisor guest says that it took.
#[derive(serde::Deserialize)]
pub struct Taken {
    /// The namespace's inode.
    namespace: Option<u64>,
    addresses: Vec<Body>,
    routes: Vec<Body>,
}

/// gVisor took the addresses, and had an interface and three routing rules for Docker's resolver.
pub fn undo_gvisor(namespace: &Handle, taken: Taken) -> Result<()> {
    if namespace.inode().ok() != taken.namespace {
        return Ok(());
    }
    let netlink = Netlink::open_in(namespace)?;
    let resolvers = link(0, [IfName("dns0".into())]);
    unless(&IS_GONE, netlink.change(libc::RTM_DELLINK, &resolvers))?;
    for priority in 100..=102 {
        let mut rule = RuleMessage::default();
        (rule.header.family, rule.attributes) = (Inet, vec![RuleAttribute::Priority(priority)]);
        unless(&IS_GONE, netlink.change(libc::RTM_DELRULE, &rule))?;
    }
    let layout = Layout {
        addresses: decode(taken.addresses)?,
        routes: decode(taken.routes)?,
        ..Layout::default()
    };
    let restored = layout.portable().repeat(&netlink, |index| index);
    unless(&[libc::ENODEV], restored).map(drop)
}

/// A microVM had up to three filters on each interface's ingress queue.
pub fn undo_microvm(namespace: &Handle) -> Result<()> {
    let netlink = Netlink::open_in(namespace)?;
    for interface in netlink.links()? {
        for priority in 0xf5cb..=0xf5cd {
            let mut filter = TcMessage::with_index(interface.index as i32);
            filter.header.parent = TcHandle::from(0xffff_0000);
            filter.header.info = priority << 16;
            unless(&IS_GONE, netlink.change(libc::RTM_DELTFILTER, &filter))?;
        }
    }
    Ok(())
}
