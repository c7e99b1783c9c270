//! Looks after the stopped sandboxes. No daemon does, so `create`, `list` and `prune` do.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::StorageJob;
use crate::format::Stored;
use crate::kept::{Kept, UNSETTLED};
use base::log;
use policy::Policy;
use runtime::store::Store;

fn max_age(policy: &Policy, stored: &Stored) -> Option<Duration> {
    let shown = stored.shown.as_ref()?;
    let profile = shown
        .profile
        .as_ref()
        .and_then(|it| policy.profiles.get(it));
    profile
        .map(|it| &it.rules)
        .or(policy.rules(shown.tier))?
        .stopped_max_age
}

/// Removes those whose time is over, and those that have not been used for `age` or for the `stopped_max_age` of their
/// own policy. Returns the latter. One that was killed gives back its reserved room.
pub fn stopped(store: &Store, age: Option<Duration>) -> Vec<String> {
    crate::home::sweep(store);
    let policies = RefCell::new(BTreeMap::new());
    let is_too_old = |kept: &Kept, stored: &Stored| {
        let mut policies = policies.borrow_mut();
        let policy = policies
            .entry(stored.policy_file.clone())
            .or_insert_with(|| stored.runtime(store, None).policy().ok());
        let own = policy.as_ref().and_then(|it| max_age(it, stored));
        own.into_iter()
            .chain(age)
            .min()
            .is_some_and(|it| it <= kept.idle_time())
    };
    let is_removed = |kept: &Kept| {
        let removed = kept.remove_if(|it| is_too_old(kept, it)).map_err(log::warn);
        if kept.is(UNSETTLED) && !kept.folder.is_busy() {
            StorageJob::settle(store, &kept.name, None)
                .map(drop)
                .unwrap_or_else(log::warn);
        }
        removed == Ok(true)
    };
    let all = Kept::all(store).map_err(log::warn).into_iter().flatten();
    Vec::from_iter(all.filter(is_removed).map(|it| it.name))
}
