//! Joins two interfaces with traffic control: what arrives on one leaves through the other.

use netlink_packet_route::tc::*;

use super::netlink::Netlink;
use crate::error::{Result, unless};

const INGRESS_QUEUE: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};

/// Which packets go to the other interface.
pub struct Rule {
    /// Also marks the filter as ours. It is high, so that the engine's filters come first.
    priority: u32,
    protocol: i32,
    /// An offset into the packet, a mask, and what the masked word must be.
    keys: &'static [(i32, u32, u32)],
    /// Whether this namespace receives them too.
    shared: bool,
}

const ANY: &[(i32, u32, u32)] = &[(0, 0, 0)];

pub const EVERYTHING: Rule = Rule {
    priority: 0xf5cd,
    protocol: libc::ETH_P_ALL,
    keys: ANY,
    shared: false,
};

/// Docker's resolver asks other servers from inside the container's namespace. It needs to find
/// the gateway, and to get the answers: IPv4 with no options, UDP, from port 53.
pub const FOR_RESOLVER: [Rule; 2] = [
    Rule {
        priority: 0xf5cb,
        protocol: libc::ETH_P_ARP,
        keys: ANY,
        shared: true,
    },
    Rule {
        priority: 0xf5cc,
        protocol: libc::ETH_P_IP,
        keys: &[
            (0, 0x0f00_0000, 5 << 24),
            (8, 0x00ff_0000, 17 << 16),
            (20, 0xffff_0000, 53 << 16),
        ],
        shared: true,
    },
];

impl Rule {
    pub fn add(&self, netlink: &Netlink, from: u32, to: u32) -> Result<()> {
        let mut ingress = TcMessage::with_index(from as i32);
        (ingress.header.handle, ingress.header.parent) = (INGRESS_QUEUE, TcHandle::INGRESS);
        ingress.attributes = vec![TcAttribute::Kind("ingress".into())];
        // This fails if the interface has an ingress queue already, which serves as well.
        let queue = netlink.create(libc::RTM_NEWQDISC, &ingress);
        let mut filter = self.on(from);
        let options = [
            TcFilterU32Option::Selector(self.selector()),
            TcFilterU32Option::Action(vec![self.action(to)]),
        ];
        filter.attributes = vec![
            TcAttribute::Kind("u32".into()),
            TcAttribute::Options(options.map(TcOption::U32).into()),
        ];
        let added = netlink.create(libc::RTM_NEWTFILTER, &filter);
        added.map_err(|error| queue.err().unwrap_or(error))
    }

    fn selector(&self) -> TcU32Selector {
        let mut selector = TcU32Selector::default();
        (selector.flags, selector.nkeys) = (TcU32SelectorFlags::Terminal, self.keys.len() as u8);
        for &fields in self.keys {
            let mut key = TcU32Key::default();
            (key.off, key.mask, key.val) = fields;
            selector.keys.push(key);
        }
        selector
    }

    fn action(&self, to: u32) -> TcAction {
        let (mut mirror, mut action) = (TcMirror::default(), TcAction::default());
        (mirror.ifindex, mirror.generic.action, mirror.eaction) = match self.shared {
            true => (to, TcActionType::Ok, TcMirrorActionType::EgressMirror),
            false => (to, TcActionType::Stolen, TcMirrorActionType::EgressRedir),
        };
        let options = vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror))];
        action.attributes = vec![
            TcActionAttribute::Kind("mirred".into()),
            TcActionAttribute::Options(options),
        ];
        action
    }

    fn on(&self, interface: u32) -> TcMessage {
        let mut filter = TcMessage::with_index(interface as i32);
        filter.header.parent = INGRESS_QUEUE;
        filter.header.info = self.priority << 16 | u32::from((self.protocol as u16).to_be());
        filter
    }
}

/// Removes whichever of our filters an interface has.
pub fn remove(netlink: &Netlink, from: u32) -> Result<()> {
    for rule in FOR_RESOLVER.iter().chain([&EVERYTHING]) {
        let removed = netlink.change(libc::RTM_DELTFILTER, &rule.on(from));
        unless(&[libc::ENOENT, libc::EINVAL, libc::ENODEV], removed)?;
    }
    Ok(())
}
