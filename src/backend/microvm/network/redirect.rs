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
const TC_ACT_STOLEN: u32 = 4;
const TCA_EGRESS_REDIR: u32 = 1;

/// Marks our filter. It is high, so that any filter of the engine's sees a packet first.
const PRIORITY: u32 = 0xf5cd;

pub fn add(netlink: &Netlink, from: u32, to: u32) -> Result<()> {
    let ingress =
        Body::of(&[0, from, INGRESS_HANDLE, TC_H_INGRESS, 0]).with_text(libc::TCA_KIND, "ingress");
    // Where there already is an ingress queue, the kernel answers that it has nothing to change.
    let queue = netlink.create(libc::RTM_NEWQDISC, ingress);

    // A `tc_u32_sel` with one key whose mask is zero: it matches every packet.
    let mut selector = [0; 32];
    selector[..3].copy_from_slice(&[TC_U32_TERMINAL, 0, 1]);
    let parameters = Body::of(&[0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, to]);
    let mirred = Body::default()
        .with_text(TCA_ACT_KIND, "mirred")
        .with_nested(
            TCA_ACT_OPTIONS,
            Body::default().with_nested(TCA_MIRRED_PARMS, parameters)?,
        )?;
    let options = Body::default()
        .with(TCA_U32_SEL, selector)
        .with_nested(TCA_U32_ACT, Body::default().with_nested(1, mirred)?)?;
    let filter = our_filter(from)
        .with_text(libc::TCA_KIND, "u32")
        .with_nested(libc::TCA_OPTIONS, options)?;
    netlink
        .create(libc::RTM_NEWTFILTER, filter)
        .map_err(|errno| queue.err().unwrap_or(errno))
}

/// Removes our filter from an interface, if it has one.
pub fn remove(netlink: &Netlink, from: u32) -> Result<()> {
    match netlink.change(libc::RTM_DELTFILTER, our_filter(from)) {
        Err(Errno::NOENT | Errno::INVAL | Errno::NODEV) => Ok(()),
        other => other,
    }
}

fn our_filter(interface: u32) -> Body {
    let protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
    Body::of(&[0, interface, 0, INGRESS_HANDLE, PRIORITY << 16 | protocol])
}
