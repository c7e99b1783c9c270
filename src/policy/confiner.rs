//! What the steps of confinement share.

use super::decision::Decision;
use super::keys::Rules;
use super::tier::Tier;

/// The rules of a confined tier, and the decision that the steps are filling in.
pub(super) struct Confiner<'a> {
    pub tier: Tier,
    pub rules: &'a Rules,
    pub decision: &'a mut Decision,
}

impl<'a> Confiner<'a> {
    pub fn new(rules: &'a Rules, decision: &'a mut Decision) -> Self {
        Self {
            tier: decision.choice.tier,
            rules,
            decision,
        }
    }

    /// Records a change. `rule` completes the sentence "tier X ...".
    pub fn changed(&mut self, field: &str, change: impl std::fmt::Display, rule: &str) {
        self.decision.changed(field, change, rule);
    }

    /// Tells the operator where to set a key of this tier.
    pub fn setting(&self, key: &str) -> String {
        let choice = &self.decision.choice;
        let mut tables = Vec::from_iter(choice.tiers().map(|tier| format!("[tiers.{tier}]")));
        if let Some(name) = &choice.profile {
            tables[0] = format!("[profiles.{name}]");
        }
        let path = self.decision.policy_path.display();
        format!("{key} under {} in {path}", tables.join(" and "))
    }
}
