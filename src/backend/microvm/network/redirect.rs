//! Joins two interfaces with traffic control: what arrives on one leaves through the other.

use rustix::io::{Errno, Result};

use crate::enforce::netlink::{Body, Netlink};

// From linux/pkt_sched.h, linux/pkt_cls.h and linux/tc_act/tc_mirred.h.
const TC_H_INGRESS: u32 = 0xffff_fff1;
const INGRESS_HANDLE: u32 = 0xffff_0000;
const TCA_U32_SEL: u16 = 5;
const TCA_U32_ACT: u16 = 7;
const TC_U32_TERMINAL: u8 = 1;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TC_ACT_OK: u32 = 0;
const TC_ACT_STOLEN: u32 = 4;
const TCA_EGRESS_REDIR: u32 = 1;
const TCA_EGRESS_MIRROR: u32 = 2;

/// Which packets go to the other interface.
pub struct Rule {
    /// Also marks the filter as ours. It is high, so that the engine's filters come first.
    priority: u32,
    protocol: i32,
    /// An offset into the packet, a mask, and what the masked word must be.
    keys: &'static [(u32, u32, u32)],
    /// Whether this namespace receives them too.
    shared: bool,
}

const ANY: &[(u32, u32, u32)] = &[(0, 0, 0)];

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
        let ingress = Body::of(&[0, from, INGRESS_HANDLE, TC_H_INGRESS, 0])
            .with_text(libc::TCA_KIND, "ingress");
        // This fails if the interface has an ingress queue already, which serves as well.
        let queue = netlink.create(libc::RTM_NEWQDISC, ingress);

        let (verdict, action) = if self.shared {
            (TC_ACT_OK, TCA_EGRESS_MIRROR)
        } else {
            (TC_ACT_STOLEN, TCA_EGRESS_REDIR)
        };
        let parameters = Body::default().with_nested(
            TCA_MIRRED_PARMS,
            Body::of(&[0, 0, verdict, 0, 0, action, to]),
        )?;
        let mirred = Body::default()
            .with_text(TCA_ACT_KIND, "mirred")
            .with_nested(TCA_ACT_OPTIONS, parameters)?;
        let options = Body::default()
            .with_nested(TCA_U32_SEL, self.selector())?
            .with_nested(TCA_U32_ACT, Body::default().with_nested(1, mirred)?)?;
        let filter = self
            .on(from)
            .with_text(libc::TCA_KIND, "u32")
            .with_nested(libc::TCA_OPTIONS, options)?;
        netlink
            .create(libc::RTM_NEWTFILTER, filter)
            .map_err(|errno| queue.err().unwrap_or(errno))
    }

    /// A `tc_u32_sel` and its keys.
    fn selector(&self) -> Body {
        let head = u32::from_ne_bytes([TC_U32_TERMINAL, 0, self.keys.len() as u8, 0]);
        let keys = self
            .keys
            .iter()
            .flat_map(|&(offset, mask, value)| [mask.to_be(), value.to_be(), offset, 0]);
        Body::of(&[head, 0, 0, 0].into_iter().chain(keys).collect::<Vec<_>>())
    }

    fn on(&self, interface: u32) -> Body {
        let protocol = u32::from((self.protocol as u16).to_be());
        Body::of(&[
            0,
            interface,
            0,
            INGRESS_HANDLE,
            self.priority << 16 | protocol,
        ])
    }
}

/// Removes whichever of our filters an interface has.
pub fn remove(netlink: &Netlink, from: u32) -> Result<()> {
    let remove = |rule: &Rule| match netlink.change(libc::RTM_DELTFILTER, rule.on(from)) {
        Err(Errno::NOENT | Errno::INVAL | Errno::NODEV) => Ok(()),
        other => other,
    };
    FOR_RESOLVER
        .iter()
        .chain([&EVERYTHING])
        .try_for_each(remove)
}
