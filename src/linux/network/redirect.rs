//! Joins two interfaces with traffic control: what arrives on one leaves through the other.

use netlink_packet_route::tc::*;

use super::netlink::Netlink;
use base::error::Result;

const INGRESS_QUEUE: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
const PRIORITY: u32 = 1;

pub fn add(netlink: &Netlink, from: u32, to: u32) -> Result<()> {
    let mut ingress = TcMessage::with_index(from as i32);
    (ingress.header.handle, ingress.header.parent) = (INGRESS_QUEUE, TcHandle::INGRESS);
    ingress.attributes = vec![TcAttribute::Kind("ingress".into())];
    netlink.create(libc::RTM_NEWQDISC, &ingress)?;

    let mut filter = TcMessage::with_index(from as i32);
    filter.header.parent = INGRESS_QUEUE;
    filter.header.info = PRIORITY << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    let options = [
        TcFilterU32Option::Selector(every_packet()),
        TcFilterU32Option::Action(vec![send_through(to)]),
    ];
    filter.attributes = vec![
        TcAttribute::Kind("u32".into()),
        TcAttribute::Options(options.map(TcOption::U32).into()),
    ];
    netlink.create(libc::RTM_NEWTFILTER, &filter)
}

fn every_packet() -> TcU32Selector {
    let mut selector = TcU32Selector::default();
    (selector.flags, selector.nkeys) = (TcU32SelectorFlags::Terminal, 1);
    selector.keys.push(TcU32Key::default());
    selector
}

fn send_through(interface: u32) -> TcAction {
    let (mut mirror, mut action) = (TcMirror::default(), TcAction::default());
    (mirror.ifindex, mirror.eaction) = (interface, TcMirrorActionType::EgressRedir);
    mirror.generic.action = TcActionType::Stolen;
    let options = vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror))];
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(options),
    ];
    action
}
