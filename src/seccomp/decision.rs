//! What several profiles together do with each call of one ABI.
//!
//! This is the one definition of the merge. The program and `explain` are both read off it.

use super::action::Action;
use super::condition::{Condition, Guard, Test};
use super::profile::{MAX_CLAUSES, Origin, Profile, Rule};
use super::syscall::{Abi, SLOTS};
use base::error::{Context, Result, ensure};

/// An action, and the position of the profile that asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub action: Action,
    pub profile: usize,
}

impl Verdict {
    /// Of two equal actions, this one's is kept.
    fn stricter(self, other: Self) -> Self {
        std::cmp::max_by_key(other, self, |verdict| verdict.action)
    }
}

/// What happens to one call. The first clause that matches decides.
#[derive(Clone, Debug)]
pub struct Decision {
    pub clauses: Vec<(Guard, Verdict)>,
    pub otherwise: Verdict,
}

impl Decision {
    /// Pairs every clause of one side with every clause of the other. In this order, the first
    /// pair that matches is made of the first match on each side.
    fn merge(&self, other: &Self) -> Result<Self> {
        let always = Guard::default();
        let mut clauses = Vec::new();
        for (our_guard, ours) in self.cases(&always) {
            for (their_guard, theirs) in other.cases(&always) {
                let both = our_guard.and(their_guard);
                clauses.extend(both.map(|both| (both, ours.stricter(theirs))));
            }
            ensure!(
                clauses.len() <= 2 * MAX_CLAUSES,
                "the seccomp profiles have too many conditions on one call to be merged"
            );
        }
        let otherwise = self.otherwise.stricter(other.otherwise);
        Ok(Self { clauses, otherwise })
    }

    /// Each clause, and last of all the default, under the guard `always`.
    pub fn cases<'a>(&'a self, always: &'a Guard) -> impl Iterator<Item = (&'a Guard, Verdict)> {
        let clauses = self.clauses.iter().map(|(guard, then)| (guard, *then));
        clauses.chain([(always, self.otherwise)])
    }

    /// Drops clauses that are never reached, and those without which the `same` would happen.
    pub fn simplified(self, same: fn(Verdict, Verdict) -> bool) -> Self {
        let mut otherwise = self.otherwise;
        let mut reached: Vec<(Guard, Verdict)> = Vec::new();
        for (guard, verdict) in self.clauses {
            if guard.conditions().is_empty() {
                otherwise = verdict;
                break;
            }
            if !reached.iter().any(|(earlier, _)| guard.implies(earlier)) {
                reached.push((guard, verdict));
            }
        }
        let mut clauses: Vec<(Guard, Verdict)> = Vec::new();
        for (guard, verdict) in reached.into_iter().rev() {
            let overlapping = clauses.iter().filter(|(later, _)| !guard.excludes(later));
            let instead = overlapping
                .rev()
                .find(|(later, theirs)| !same(verdict, *theirs) || guard.implies(later))
                .map_or(otherwise, |(_, theirs)| *theirs);
            if !same(verdict, instead) {
                clauses.push((guard, verdict));
            }
        }
        clauses.reverse();
        Self { clauses, otherwise }
    }
}

/// The profiles, indexed by the slots of one ABI.
pub struct Decisions(Vec<Table>);

impl Decisions {
    pub fn new(profiles: &[Profile], native: Abi, abi: Abi) -> Self {
        let table = |profile: &Profile| {
            if abi == native || profile.abis.contains(&abi) {
                Table::new(profile, abi)
            } else {
                Table::uniform(profile.foreign_action())
            }
        };
        Self(profiles.iter().map(table).collect())
    }

    /// The action, if no profile looks at the call's arguments. This is most calls, and is cheap.
    pub fn constant(&self, slot: usize) -> Option<Action> {
        self.0.iter().try_fold(Action::Allow, |strictest, table| {
            let entry = table.entries[slot];
            (!entry.conditional).then(|| strictest.max(entry.action))
        })
    }

    pub fn attributed(&self, slot: usize) -> Result<Decision> {
        let tables = self.0.iter().enumerate();
        let mut each = tables.map(|(profile, table)| table.decision(slot, profile));
        let first = each.next().context("there is no seccomp profile")?;
        each.try_fold(first, |merged, next| merged.merge(&next))
    }

    /// The shortest form, in which a verdict's `profile` is not to be relied on.
    pub fn shortest(&self, slot: usize) -> Result<Decision> {
        let decision = self.attributed(slot)?;
        Ok(decision.simplified(|one, other| one.action == other.action))
    }
}

/// What one profile says of one call.
#[derive(Clone, Copy)]
struct Entry {
    /// Applies when no clause matches.
    action: Action,
    /// A rule without conditions set `action`.
    explicit: bool,
    /// The table has clauses for this call.
    conditional: bool,
}

impl Entry {
    /// Whether a further rule with this action counts, beside the rules without conditions.
    fn yields_to(self, action: Action, origin: Origin) -> bool {
        !self.explicit || (origin == Origin::File && action > self.action)
    }
}

/// One profile in one ABI.
struct Table {
    entries: Vec<Entry>,
    clauses: Vec<(usize, Guard, Action)>,
    origin: Origin,
}

impl Table {
    fn uniform(action: Action) -> Self {
        let entry = Entry {
            action,
            explicit: false,
            conditional: false,
        };
        Self {
            entries: vec![entry; SLOTS],
            clauses: Vec::new(),
            origin: Origin::File,
        }
    }

    fn new(profile: &Profile, abi: Abi) -> Self {
        let mut table = Self::uniform(profile.default);
        table.origin = profile.origin;
        let mut newest = 0;
        for rule in &profile.rules {
            let dropped = profile.origin == Origin::Bundle && rule.action == profile.default;
            for call in &rule.calls {
                let slot = call.slot(abi);
                newest = newest.max(slot.unwrap_or(0));
                if dropped {
                    continue;
                }
                if let Some(slot) = slot {
                    table.add(slot, rule, abi, None);
                }
                if abi == Abi::I386
                    && let Some((slot, selector)) = call.multiplexed()
                {
                    table.add(slot, rule, abi, Some(selector));
                }
            }
        }
        // The author can't have meant to deny calls that didn't exist yet, and libc tries an older
        // call only after ENOSYS.
        if profile.default.denies() && newest > 0 {
            let newer = table.entries[newest + 1..].iter_mut();
            for entry in newer.filter(|entry| !entry.conditional) {
                entry.action = Action::NOT_IMPLEMENTED;
            }
        }
        table
    }

    /// A multiplexer's `selector` replaces the rule's test of the first argument, as in libseccomp.
    fn add(&mut self, slot: usize, rule: &Rule, abi: Abi, selector: Option<u64>) {
        let entry = &mut self.entries[slot];
        if rule.conditions.is_empty() && selector.is_none() {
            if entry.yields_to(rule.action, self.origin) {
                entry.action = rule.action;
            }
            entry.explicit = true;
            return;
        }
        let mut conditions = rule.conditions.clone();
        if let Some(test) = selector.map(Test::equal) {
            conditions.retain(|condition| condition.index != 0);
            conditions.push(Condition { index: 0, test });
        }
        for condition in &mut conditions {
            condition.test = condition.test.truncated(abi.argument_mask());
        }
        if let Some(guard) = Guard::all(conditions) {
            entry.conditional = true;
            self.clauses.push((slot, guard, rule.action));
        }
    }

    fn decision(&self, slot: usize, profile: usize) -> Decision {
        let entry = self.entries[slot];
        let mut clauses = Vec::new();
        for &(of_slot, ref guard, action) in &self.clauses {
            if of_slot == slot && entry.yields_to(action, self.origin) {
                clauses.push((guard.clone(), Verdict { action, profile }));
            }
        }
        // Where conditions overlap, the stricter rule decides.
        clauses.sort_by_key(|(_, verdict)| std::cmp::Reverse(verdict.action));
        let action = entry.action;
        let otherwise = Verdict { action, profile };
        Decision { clauses, otherwise }
    }
}
