//! The addresses that the names in `egress_deny` are known to have.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use hickory_proto::rr::Record;

use egress::{Egress, Name, Rule, effective_address};

/// The limit is for each rule, so that a flood beneath one wildcard can't crowd out another rule's.
const MOST_ADDRESSES: usize = 512;
/// A host still serves at an address that its name has rotated away from. In the end, somebody else gets that.
const KEPT: Duration = Duration::from_secs(3600);

/// For each rule, by its index in `egress_deny`: the addresses, and when each was last seen.
#[derive(Default)]
pub struct DeniedAddresses(HashMap<usize, HashMap<IpAddr, Instant>>);

impl DeniedAddresses {
    /// `records` answer a query for `asked`. Each name in a chain of CNAMEs has the addresses at its end.
    pub fn learn(&mut self, egress: &Egress, asked: &Name, records: &[Record]) {
        if !egress.denies_names() {
            return;
        }
        let owner = |record: &Record| Name::parse(&record.name.to_ascii()).ok();
        let mut names = Vec::from_iter(records.iter().filter_map(owner).chain([asked.clone()]));
        names.dedup();
        for index in egress.denials_of(&names) {
            let known = self.0.entry(index).or_default();
            let addresses = records.iter().filter_map(|it| it.data.ip_addr());
            for address in addresses.take(MOST_ADDRESSES) {
                known.insert(effective_address(address), Instant::now());
                if known.len() > MOST_ADDRESSES
                    && let Some((&oldest, _)) = known.iter().min_by_key(|(_, seen)| **seen)
                {
                    known.remove(&oldest);
                }
            }
        }
    }

    /// The denials whose hosts are at `address`.
    pub fn at(&self, egress: &Egress, address: IpAddr) -> Vec<Rule> {
        let denial = |(&index, known): (&usize, &HashMap<_, Instant>)| {
            let seen = known.get(&effective_address(address))?;
            (seen.elapsed() < KEPT).then(|| egress.deny[index].clone())
        };
        self.0.iter().filter_map(denial).collect()
    }
}
