//! Counts destinations in bounded memory. The gateway reports these, and the audit log holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Protocol;

/// Of the denied, of the allowed and of the queries that were allowed. A flood of one kind can't crowd out another.
const MOST: usize = 256;
/// Stands for all that came after those.
const REST: &str = "(others)";
/// More than a name and a port, or a reason with a name in it.
const LONGEST: usize = 320;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// `HOST:PORT`, or for a query only the name.
    pub destination: String,
    pub protocol: Protocol,
    pub allowed: bool,
    /// Of the first time.
    pub reason: String,
    pub count: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_such_name: bool,
}

#[derive(Default)]
pub struct Tally([BTreeMap<(String, Protocol), Destination>; 3]);

impl Tally {
    pub fn add(&mut self, mut seen: Destination) {
        for text in [&mut seen.destination, &mut seen.reason] {
            text.retain(|c| c == ' ' || c.is_ascii_graphic());
            text.truncate(LONGEST);
        }
        let known = &mut self.0
            [usize::from(seen.allowed) * (1 + usize::from(seen.protocol == Protocol::Dns))];
        if known.len() >= MOST && !known.contains_key(&(seen.destination.clone(), seen.protocol)) {
            (seen.destination, seen.reason) =
                (REST.into(), format!("more than {MOST} destinations"));
        }
        let count = seen.count;
        let entry = known.entry((seen.destination.clone(), seen.protocol));
        entry
            .and_modify(|it| it.count = it.count.saturating_add(count))
            .or_insert(seen);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(BTreeMap::is_empty)
    }

    /// Leaves it empty.
    pub fn take(&mut self) -> Vec<Destination> {
        Vec::from_iter(
            std::mem::take(&mut self.0)
                .into_iter()
                .flat_map(BTreeMap::into_values),
        )
    }
}

#[derive(Serialize)]
pub struct Denial {
    pub destination: String,
    pub count: u64,
    pub reason: String,
}

/// Each once, the most frequent first.
pub fn denials(all: &[Destination]) -> Vec<Denial> {
    let mut denied: BTreeMap<&str, Denial> = BTreeMap::new();
    for it in all.iter().filter(|it| !it.allowed) {
        let new = || Denial {
            destination: it.destination.clone(),
            count: 0,
            reason: it.reason.clone(),
        };
        let denial = denied.entry(&it.destination).or_insert_with(new);
        denial.count = denial.count.saturating_add(it.count);
    }
    let mut denied = Vec::from_iter(denied.into_values());
    denied.sort_by_key(|it| std::cmp::Reverse(it.count));
    denied
}

#[test]
fn a_flood_of_denials_is_counted_whole_and_hides_nothing_that_was_allowed() {
    let seen = |destination: String, allowed| Destination {
        destination,
        protocol: Protocol::Tcp,
        allowed,
        reason: String::new(),
        count: 1,
        no_such_name: false,
    };
    let mut tally = Tally::default();
    (0..10_000).for_each(|port| tally.add(seen(format!("a.test:{port}\n"), false)));
    tally.add(seen("b.test:443".into(), true));
    let all = tally.take();
    assert_eq!(
        (all.len(), all.iter().map(|it| it.count).sum()),
        (MOST + 2, 10_001u64)
    );
    assert!(
        all.contains(&seen("b.test:443".into(), true))
            && all.contains(&seen("a.test:0".into(), false))
    );
}
