//! What `[tiers.untrusted]` takes from `[tiers.standard]`, so that a pod's author can't shed the operator's
//! rules by choosing the stricter class.

use super::keys::{RootUser, Rules};
use super::order::either;
use super::tier::Tier;
use egress::secret;

/// Each table comes with the keys that it spells out.
pub(super) fn apply(
    (standard, in_standard): (&Rules, &[String]),
    (untrusted, in_untrusted): (&mut Rules, &[String]),
) {
    let has = |keys: &[String], key: &str| keys.iter().any(|it| it == key);
    let is_inherited = |key: &str| has(in_standard, key) && !has(in_untrusted, key);
    let (mut lower, mut own) = (standard.spelled_out(), untrusted.spelled_out());
    if !is_inherited("user") {
        lower.user = own.user;
    }
    // As for a raised container, it yields only to what the operator has set.
    if standard.root_user == RootUser::Contain {
        own.root_user = RootUser::Contain;
    }
    let both = stricter([Tier::Standard, Tier::Untrusted], lower, own)
        .expect("only the user and the seccomp profile can conflict, and each has one value here");

    // The exceptions that its own list makes are its own.
    untrusted.copy_keys(&both, |key| key != "local_access" && is_inherited(key));
    untrusted.local_access.is_set = both.local_access.is_set;
    if is_inherited("egress") && !standard.egress.is_empty() && is_inherited("private_ranges") {
        untrusted
            .private_ranges
            .clone_from(&standard.private_ranges);
    }
    untrusted.egress_deny =
        either(&standard.egress_deny, &untrusted.egress_deny).unwrap_or_default();
    untrusted.secrets = secret::in_both(&standard.secrets, &untrusted.secrets);
}

/// The rules that hold a container to both tables. The error is the name of a key whose two values have no order.
pub(super) fn stricter(
    tiers: [Tier; 2],
    mut lower: Rules,
    mut own: Rules,
) -> Result<Rules, &'static str> {
    // Both profiles go into the filter, so they are no conflict.
    lower.seccomp_profile.clone_from(&own.seccomp_profile);
    // Where the root is writable, that list restricts nothing.
    if !lower.read_only_root {
        lower.writable_paths.clone_from(&own.writable_paths);
    } else if !own.read_only_root {
        own.writable_paths.clone_from(&lower.writable_paths);
    }
    Rules::stricter(tiers, [&lower, &own])
}
