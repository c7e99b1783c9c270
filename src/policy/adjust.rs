//! The two ways in which one sandbox's policy differs from the file: `--user root`, and what it had before a restart.

use super::inherit::stricter;
use super::{Choice, Handler, Policy, RootUser, Rules, Tier};
use base::error::Result;

impl Policy {
    /// Replaces the table that binds `choice` as `tier`.
    fn adjust(&mut self, choice: &Choice, tier: Tier, rules: Rules) {
        let profile = choice
            .profile
            .as_ref()
            .and_then(|it| self.profiles.get_mut(it));
        let table = match profile.filter(|it| it.tier == tier) {
            Some(profile) => &mut profile.rules,
            None if tier == Tier::Untrusted => &mut self.untrusted,
            None => &mut self.standard,
        };
        self.is_adjusted |= *table != rules;
        *table = rules;
    }

    /// Gives `handler` a contained root, unless the operator has said that root is replaced or refused.
    pub fn contain_root(&mut self, handler: &Handler) -> Result<()> {
        let choice = handler.choose(self)?;
        for tier in choice.tiers() {
            let Some(mut rules) = choice.table(self, tier).cloned() else {
                continue;
            };
            let profile = choice.profile.as_ref().and_then(|it| self.profiles.get(it));
            let is_set = profile.is_some_and(|it| it.tier == tier && it.sets_root_user)
                || self.sets_root_user.contains(&tier);
            if is_set && matches!(rules.root_user, RootUser::Remap | RootUser::Refuse) {
                let fix = format!(
                    "Leave out --user, or set root_user = \"contain\" in {}.",
                    self.path.display()
                );
                return choice
                    .tier
                    .refuse("gives nobody root, since the policy sets root_user", fix);
            }
            rules.root_user = RootUser::Contain;
            self.adjust(&choice, tier, rules);
        }
        Ok(())
    }

    /// Makes this policy at least as strict for a sandbox as `earlier` was. Returns the handler to start it with.
    pub fn keep_to(
        &mut self,
        earlier: &Policy,
        handler: &Handler,
        wants_root: bool,
    ) -> Result<Handler> {
        let (then, now) = (handler.choose(earlier)?, handler.choose(self)?);
        let mut pinned = handler.clone();
        if then.tier > now.tier || then.backend > now.backend {
            let backend = then.backend.max(now.backend);
            pinned.tiers.push(then.tier.max(now.tier).to_string());
            pinned
                .backends
                .extend(backend.is_guest().then(|| backend.to_string()));
            // A handler that names a tier no longer gets the default profile.
            pinned.profiles.extend(now.profile);
        }
        if wants_root {
            self.contain_root(&pinned)?;
        }
        let choice = pinned.choose(self)?;
        let (Some(old), Some(own)) = (earlier.foresee(&then), choice.table(self, choice.tier))
        else {
            return Ok(pinned);
        };
        if old == *own {
            return Ok(pinned);
        }
        // Nothing tells which of two seccomp profiles is the stricter. One that the policy has dropped is kept.
        let mut own = own.with_implied_keys();
        own.seccomp_profile = own.seccomp_profile.or(old.seccomp_profile.clone());
        let both = match old.seccomp_profile.is_some() && old.seccomp_profile != own.seccomp_profile
        {
            true => Err("seccomp_profile"),
            false => stricter([then.tier, choice.tier], old.with_implied_keys(), own),
        };
        let both = both.or_else(|key| {
            let why = format!(
                "keeps the rules that the sandbox was made with, and {key} has changed since"
            );
            choice.tier.refuse(
                why,
                "Take a snapshot of it, and make a new sandbox from that.",
            )
        })?;
        self.adjust(&choice, choice.tier, both);
        Ok(pinned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(text: &str) -> Policy {
        Policy::parse(text, "/policy.toml".as_ref()).unwrap()
    }

    fn restarted(then: &str, now: &str) -> (Choice, Rules) {
        let mut now = policy(now);
        let handler = now
            .keep_to(&policy(then), &Handler::default(), false)
            .unwrap();
        let choice = handler.choose(&now).unwrap();
        let rules = now.foresee(&choice).unwrap();
        (choice, rules)
    }

    #[test]
    fn a_restart_gets_the_stricter_of_both_policies_whichever_is_the_newer() {
        let strict = "default_tier = 'untrusted'\n[tiers.untrusted]\nbackend = 'microvm'\npids_max = 20\n\
            egress = ['a.test']\nsecrets = ['KEY@a.test']";
        for (choice, rules) in [
            restarted(strict, "default_tier = 'trusted'"),
            restarted("", strict),
        ] {
            assert_eq!(
                (choice.tier, choice.backend.to_string()),
                (Tier::Untrusted, "microvm".into())
            );
            assert_eq!(
                (rules.pids_max, rules.egress.len(), rules.secrets.len()),
                (20, 1, 1)
            );
        }
    }

    #[test]
    fn a_restart_keeps_its_seccomp_profile_or_is_refused() {
        let with = |name| format!("[tiers.standard]\nseccomp_profile = '/{name}.json'");
        assert_eq!(
            restarted(&with("strict"), "").1.seccomp_profile,
            Some("/strict.json".into())
        );
        let changed =
            policy(&with("lax")).keep_to(&policy(&with("strict")), &Handler::default(), false);
        assert!(changed.unwrap_err().is_refusal());
    }

    #[test]
    fn an_unchanged_policy_is_left_as_it_is() {
        let text = "default_profile = 'p'\n[profiles.p]\ntier = 'standard'\nroot_user = 'contain'";
        let mut now = policy(text);
        now.keep_to(&policy(text), &Handler::default(), true)
            .unwrap();
        assert_eq!(now, policy(text));
    }

    #[test]
    fn root_is_contained_unless_the_operator_has_ruled_it_out() {
        for (text, is_allowed) in [
            ("", true),
            ("[tiers.standard]\nroot_user = 'keep'", true),
            ("[tiers.standard]\nroot_user = 'remap'", false),
            (
                "default_tier = 'untrusted'\n[tiers.standard]\nroot_user = 'refuse'",
                false,
            ),
            (
                "default_profile = 'p'\n[profiles.p]\ntier = 'standard'\nroot_user = 'remap'",
                false,
            ),
        ] {
            let (mut policy, handler) = (policy(text), Handler::default());
            assert_eq!(policy.contain_root(&handler).is_ok(), is_allowed, "{text}");
            let rules = policy.foresee(&handler.choose(&policy).unwrap()).unwrap();
            assert_eq!(rules.contains_root(), is_allowed, "{text}");
        }
    }
}
