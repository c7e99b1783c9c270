//! What the steps of confinement share.

use super::decision::Changes;
use super::keys::Rules;
use super::tier::Tier;

/// The rules, and the list of what the steps have changed.
pub(super) struct Confiner<'a> {
    pub tier: Tier,
    pub raised_from: Option<Tier>,
    pub profile: Option<&'a str>,
    pub rules: &'a Rules,
    pub policy_path: &'a std::path::Path,
    /// Whether the container has leased ids.
    pub is_leased: bool,
    pub changes: Changes,
}

impl Confiner<'_> {
    /// Records a change. `rule` completes the sentence "tier X ...".
    pub fn changed(&mut self, field: &str, change: impl std::fmt::Display, rule: &str) {
        self.changes
            .add(field, change, format_args!("tier {} {rule}", self.tier));
    }

    /// How to tell the operator to set a key of this tier.
    pub fn setting(&self, key: &str) -> String {
        let table = |tier| format!("[tiers.{tier}]");
        let mut tables = Vec::from_iter(self.raised_from.into_iter().chain([self.tier]).map(table));
        if let Some(name) = self.profile {
            tables[0] = format!("[profiles.{name}]");
        }
        format!(
            "{key} under {} in {}",
            tables.join(" and "),
            self.policy_path.display()
        )
    }
}
