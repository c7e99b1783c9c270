//! The addresses that the names in `egress_deny` are known to have.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use hickory_proto::rr::Record;

use egress::orders::Orders;
use egress::{Name, Rule};

/// For each rule, so that a flood beneath one wildcard can't crowd out another rule's.
const MOST_ADDRESSES: usize = 512;
/// A host still serves at an address that its name has rotated away from. In the end, somebody else gets that.
const KEPT: Duration = Duration::from_secs(3600);

/// By each rule's place in `egress_deny`, with when the address was last seen.
#[derive(Default)]
pub struct Denied(HashMap<usize, HashMap<IpAddr, Instant>>);

impl Denied {
    /// `records` answer a query for `asked`. Each name in a chain of CNAMEs has the addresses at its end.
    pub fn learn(&mut self, orders: &Orders, asked: &Name, records: &[Record]) {
        if !orders.egress.denies_names() {
            return;
        }
        let owners = records
            .iter()
            .filter_map(|it| Name::parse(&it.name.to_ascii()).ok());
        let mut names = Vec::from_iter(owners.chain([asked.clone()]));
        names.dedup();
        for index in orders.egress.denials_of(&names) {
            let known = self.0.entry(index).or_default();
            for address in records
                .iter()
                .filter_map(|it| it.data.ip_addr())
                .take(MOST_ADDRESSES)
            {
                known.insert(orders.around.meaning(address), Instant::now());
                if known.len() > MOST_ADDRESSES
                    && let Some((&oldest, _)) = known.iter().min_by_key(|(_, seen)| **seen)
                {
                    known.remove(&oldest);
                }
            }
        }
    }

    /// The denials whose hosts are at `address`.
    pub fn at(&self, orders: &Orders, address: IpAddr) -> Vec<Rule> {
        let address = orders.around.meaning(address);
        let rules = self.0.iter().filter(|(_, known)| {
            known
                .get(&address)
                .is_some_and(|seen| seen.elapsed() < KEPT)
        });
        Vec::from_iter(rules.map(|(&index, _)| orders.egress.deny[index].clone()))
    }
}
