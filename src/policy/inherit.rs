//! What `[tiers.untrusted]` takes from `[tiers.standard]`, so that a pod's author can't shed the operator's
//! rules by choosing the stricter class.

use super::keys::{RootUser, Rules};
use super::order::either;
use super::table::Keys;
use super::tier::Tier;
use egress::secret;

/// Each table comes with the keys that it spells out.
pub(super) fn apply(
    (standard, in_standard): (&Rules, &Keys),
    (untrusted, in_untrusted): (&mut Rules, &Keys),
) {
    let is_inherited = |key: &str| in_standard.contains(key) && !in_untrusted.contains(key);
    let (mut lower, mut own) = (standard.with_implied_keys(), untrusted.with_implied_keys());
    if !is_inherited("user") {
        lower.user = own.user;
    }
    // As for a raised container, `contain` gives way only to a value that the operator has set.
    if standard.contains_root() {
        own.root_user = RootUser::Contain;
    }
    let both = stricter([Tier::Standard, Tier::Untrusted], lower, own)
        .expect("only the user and the seccomp profile can conflict, and each has one value here");

    // An exception to the local rule counts only in the table that spells it out.
    untrusted.copy_keys(&both, |key| key != "local_access" && is_inherited(key));
    untrusted.local_access.is_set = both.local_access.is_set;
    if is_inherited("egress") && !standard.egress.is_empty() && is_inherited("private_ranges") {
        untrusted.private_ranges = standard.private_ranges.clone();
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
