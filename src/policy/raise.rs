//! The rules of a container whose tier, or whose profile's, was raised. Nothing that the operator set
//! for either tier is lost, and neither tier's relaxations are gained.

use super::inherit::stricter;
use super::{Choice, Facts, Policy, Rules};
use base::error::Result;

impl Policy {
    /// The rules that a container with this choice will get, unless it is refused.
    pub fn foresee(&self, choice: &Choice) -> Option<Rules> {
        rules(self, choice, &Facts::default()).ok()?
    }
}

/// `None` for `trusted`.
pub(super) fn rules(policy: &Policy, choice: &Choice, facts: &Facts) -> Result<Option<Rules>> {
    let own = choice.table(policy, choice.tier);
    let (Some(from), Some(own)) = (choice.raised_from, own) else {
        return Ok(own.cloned());
    };
    let lower = choice.table(policy, from).unwrap_or(own);
    let own = policy.comparable(choice.tier, own, lower);
    let [lower, own] = [lower.with_implied_keys(), own].map(|rules| resolved(rules, facts));
    let both = stricter([from, choice.tier], lower, own);
    both.map(Some).or_else(|key| {
        let tables = match choice.profile {
            Some(_) => "the profile and that tier",
            None => "tiers",
        };
        let why = format!(
            "keeps the rules of {from}, which it was raised from, and they differ in {key}"
        );
        let path = policy.path.display();
        let fix = format!("Set {key} alike under both {tables} in {path}.");
        choice.tier.refuse(why, fix)
    })
}

/// A link beneath one tier's folder may lead out of it, so grants are compared by where they lead.
fn resolved(mut rules: Rules, facts: &Facts) -> Rules {
    let lists = [
        &mut rules.allowed_devices,
        &mut rules.allowed_host_paths,
        &mut rules.owned_host_paths,
    ];
    for path in lists.into_iter().flatten() {
        *path = facts.real(path).to_owned();
    }
    rules
}
