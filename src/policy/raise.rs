//! The rules of a container whose tier, or whose profile's, was raised. Nothing that the operator set
//! for either tier is lost, and neither tier's relaxations are gained.

use super::inherit::stricter;
use super::{Choice, Facts, Policy, Rules};
use base::error::{Error, Result};

impl Policy {
    /// The rules that a container with this choice will get, unless it is refused.
    pub fn foresee(&self, choice: &Choice) -> Option<Rules> {
        rules(self, choice, &Facts::default()).ok()?
    }
}

/// `None` for `trusted`.
pub(super) fn rules(policy: &Policy, choice: &Choice, facts: &Facts) -> Result<Option<Rules>> {
    let lower = choice
        .raised_from
        .and_then(|tier| Some((tier, choice.table(policy, tier)?)));
    let (Some((from, lower)), Some(own)) = (lower, choice.table(policy, choice.tier)) else {
        return Ok(choice.table(policy, choice.tier).cloned());
    };
    let both = [lower.spelled_out(), policy.beside(choice.tier, own, lower)];
    let [lower, own] = both.map(|rules| resolved(rules, facts));
    let (tier, path) = (choice.tier, policy.path.display());
    stricter([from, tier], lower, own).map(Some).map_err(|key| {
        let why = format!(
            "keeps the rules of {from}, which it was raised from, and they differ in {key}"
        );
        Error::refused(
            tier,
            why,
            format!(
                "Set {key} alike under both {} in {path}.",
                if choice.profile.is_some() {
                    "the profile and that tier"
                } else {
                    "tiers"
                }
            ),
        )
    })
}

/// A link beneath one tier's folder may lead out of it, so grants are compared by where they lead.
fn resolved(mut rules: Rules, facts: &Facts) -> Rules {
    for path in rules
        .allowed_devices
        .iter_mut()
        .chain(&mut rules.allowed_host_paths)
        .chain(&mut rules.owned_host_paths)
    {
        *path = facts.real(path).to_owned();
    }
    rules
}
