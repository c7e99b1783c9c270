//! Looks after the stopped sandboxes. No daemon does, so `create`, `list` and `prune` do.

use crate::StorageJob;
use crate::format::Stored;
use crate::kept::{Kept, UNSETTLED};
use base::log;
use policy::Policy;
use runtime::store::Store;

/// Whether the policy's `stopped_max_age` is over for a stopped sandbox.
pub(crate) fn is_too_old(policy: &Policy, kept: &Kept, stored: &Stored) -> bool {
    let rules = stored.shown.as_ref().and_then(|shown| {
        let profile = shown
            .profile
            .as_ref()
            .and_then(|it| policy.profiles.get(it));
        profile.map(|it| &it.rules).or(policy.rules(shown.tier))
    });
    rules
        .and_then(|it| it.stopped_max_age)
        .is_some_and(|it| it <= kept.idle_time())
}

/// Removes the stopped sandboxes whose time is over, and those for which `is_unwanted` says so. Returns the latter.
/// One that was killed gives back its reserved room.
pub fn stopped(store: &Store, is_unwanted: impl Fn(&Kept, &Stored) -> bool) -> Vec<String> {
    crate::home::sweep(store);
    let all = Kept::all(store).map_err(log::warn).into_iter().flatten();
    let is_removed = |kept: &Kept| {
        let removed = kept
            .remove_if(|it| is_unwanted(kept, it))
            .map_err(log::warn);
        if kept.is(UNSETTLED) && !kept.folder.is_busy() {
            StorageJob::settle(store, &kept.name, None)
                .map(drop)
                .unwrap_or_else(log::warn);
        }
        removed == Ok(true)
    };
    Vec::from_iter(all.filter(is_removed).map(|it| it.name))
}
