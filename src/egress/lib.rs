//! Egress rules, and the one function that decides by them. Pure, and shared by both programs.
//!
//! A workload gets what *every* one of its lists allows and no denial covers, so whoever adds a list can
//! only narrow. Rules and traffic spell hosts through one parser, `host`.

#[cfg(test)]
extern crate self as egress;

/// Lets serde store a type as the text that it displays, and read it back with `$parse`.
macro_rules! stored_as_text {
    ($type:ty, $parse:expr) => {
        impl TryFrom<String> for $type {
            type Error = base::error::Error;

            fn try_from(text: String) -> base::error::Result<Self> {
                $parse(&text)
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    };
}

mod address;
mod decide;
pub mod dns;
mod host;
pub mod local;
pub mod orders;
#[cfg(test)]
mod properties;
mod rule;
#[cfg(test)]
mod samples;
pub mod secret;
pub mod tally;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use address::{effective_address, is_among, parse_range, stand_in};
pub use decide::{Attempt, DECRYPTED_HOST, Protocol, Surroundings, Verdict};
pub use host::{Host, Name};
pub use local::{Exception, LocalRule};
pub use rule::{MOST_RULES, Rule, list};

/// With no list at all, only the denials hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub lists: Vec<Vec<Rule>>,
    pub deny: Vec<Rule>,
    /// Where a name may lead, besides public addresses.
    pub private_ranges: Vec<IpNet>,
}

impl Egress {
    pub fn is_open(&self) -> bool {
        self.lists.is_empty() && self.deny.is_empty()
    }

    /// Whether this allows all that `other` does. Where that depends on an answer or a node, it says no.
    pub fn covers(&self, other: &Self) -> bool {
        let stays_public = |rule: &Rule| rule.is_for_names() && other.private_ranges.is_empty();
        let holds = |wide: &Vec<Rule>, narrow: &Vec<Rule>| {
            let is_held = |rule: &Rule| wide.iter().any(|it| it.covers(rule, stays_public(rule)));
            narrow.iter().all(is_held)
        };
        let is_ours = |range: &IpNet| self.private_ranges.iter().any(|it| it.contains(range));
        let is_denied_too = |rule: &Rule| other.denies_all_of(&rule.as_denial());
        let is_narrowed = |wide| other.lists.iter().any(|narrow| holds(wide, narrow));
        other.lists.iter().any(Vec::is_empty)
            || self.lists.iter().all(is_narrowed)
                && self.deny.iter().all(is_denied_too)
                && (self.lists.is_empty() || other.private_ranges.iter().all(is_ours))
    }

    /// Whether asking for `rule` is asking for nothing that this leaves out.
    pub fn grants(&self, rule: &Rule) -> bool {
        let covers = |it: &Rule| it.covers(rule, rule.may_be_all_public());
        self.lists.iter().all(|list| list.iter().any(covers)) && !self.denies_all_of(rule)
    }

    fn denies_all_of(&self, rule: &Rule) -> bool {
        let mut denials = self.deny.iter().map(Rule::as_denial);
        denials.any(|it| it.covers(rule, false))
    }

    /// Whether a denial is about names. If so, the host that a client names matters even at an allowed address.
    pub fn denies_names(&self) -> bool {
        self.deny.iter().any(Rule::is_for_names)
    }
}

fn joined(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}

impl std::fmt::Display for Egress {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.lists[..] {
            [] => out.write_str("anything")?,
            lists if lists.iter().any(Vec::is_empty) => return out.write_str("nothing"),
            [only] => write!(out, "only {}", joined(only))?,
            lists => {
                let lists = Vec::from_iter(lists.iter().map(|it| format!("[{}]", joined(it))));
                write!(out, "only what is in {}", lists.join(" and in "))?
            }
        }
        if !self.deny.is_empty() {
            write!(out, "; never {}", joined(&self.deny))?;
        }
        if !self.private_ranges.is_empty() {
            write!(out, "; names may lead to {}", joined(&self.private_ranges))?;
        }
        Ok(())
    }
}

// A record has its rules as operators type them.
base::as_they_are! { Egress, Rule, LocalRule, secret::Grant, secret::Secret }
