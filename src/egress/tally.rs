//! Counts destinations in bounded memory. The gateway reports these, and the audit log holds them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Protocol;

/// The most destinations of each kind: denied, allowed, and allowed queries. A flood of one kind can't crowd out another.
const MOST: usize = 256;
/// Stands for all destinations past that limit.
const REST: &str = "(others)";
/// More than a name and a port, or a reason with a name in it.
const LONGEST: usize = 320;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// `HOST:PORT`, or for a query only the name.
    pub destination: String,
    pub protocol: Protocol,
    pub allowed: bool,
    /// The reason for the first of these decisions.
    pub reason: String,
    pub count: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_such_name: bool,
}

/// Requests that carried a secret's placeholder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretUse {
    pub name: String,
    /// The id of the container whose placeholder it is.
    pub container: String,
    pub host: String,
    /// Where it was, if the value did not take its place.
    pub misplaced: Option<Misplaced>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Misplaced {
    Url,
    Body,
    OtherHost,
    Unencrypted,
}

/// One line of a gateway's report.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Seen {
    Destination(Destination),
    Secret(SecretUse),
}

#[derive(Default)]
pub struct Tally {
    destinations: [BTreeMap<(String, Protocol), Destination>; 3],
    /// The uses that worked, and the misplaced ones. Both lists are short enough to search.
    uses: [Vec<SecretUse>; 2],
}

fn tidy(text: &mut String) {
    text.retain(|c| c == ' ' || c.is_ascii_graphic());
    text.truncate(LONGEST);
}

impl Tally {
    pub fn add(&mut self, mut seen: Destination) {
        tidy(&mut seen.destination);
        tidy(&mut seen.reason);
        let kind = usize::from(seen.allowed) * (1 + usize::from(seen.protocol == Protocol::Dns));
        let known = &mut self.destinations[kind];
        if known.len() >= MOST && !known.contains_key(&(seen.destination.clone(), seen.protocol)) {
            seen.destination = REST.into();
            seen.reason = format!("more than {MOST} destinations");
        }
        let (key, count) = ((seen.destination.clone(), seen.protocol), seen.count);
        let add = |it: &mut Destination| it.count = it.count.saturating_add(count);
        known.entry(key).and_modify(add).or_insert(seen);
    }

    pub fn add_use(&mut self, mut seen: SecretUse) {
        tidy(&mut seen.name);
        tidy(&mut seen.container);
        tidy(&mut seen.host);
        let known = &mut self.uses[usize::from(seen.misplaced.is_some())];
        let find = |all: &[SecretUse], seen: &SecretUse| {
            all.iter().position(|it| {
                (&it.name, &it.container, &it.host, it.misplaced)
                    == (&seen.name, &seen.container, &seen.host, seen.misplaced)
            })
        };
        if known.len() >= MOST && find(known, &seen).is_none() {
            seen.host = REST.into();
            // Only a gateway that was broken into has so many names.
            if known.len() >= 2 * MOST {
                (seen.name, seen.container) = (REST.into(), REST.into());
            }
        }
        match find(known, &seen) {
            Some(index) => known[index].count = known[index].count.saturating_add(seen.count),
            None => known.push(seen),
        }
    }

    pub fn take_uses(&mut self) -> Vec<SecretUse> {
        std::mem::take(&mut self.uses).concat()
    }

    pub fn is_empty(&self) -> bool {
        self.destinations.iter().all(BTreeMap::is_empty) && self.uses.iter().all(Vec::is_empty)
    }

    /// Leaves it with no destinations.
    pub fn take(&mut self) -> Vec<Destination> {
        let kinds = std::mem::take(&mut self.destinations);
        kinds.into_iter().flat_map(BTreeMap::into_values).collect()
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
        allowed,
        count: 1,
        ..Destination::default()
    };
    let mut tally = Tally::default();
    (0..10_000).for_each(|port| tally.add(seen(format!("a.test:{port}\n"), false)));
    tally.add(seen("b.test:443".into(), true));
    let all = tally.take();
    assert_eq!(all.len(), MOST + 2);
    assert_eq!(all.iter().map(|it| it.count).sum::<u64>(), 10_001);
    assert!(all.contains(&seen("b.test:443".into(), true)));
    assert!(all.contains(&seen("a.test:0".into(), false)));
}
