//! What several profiles together do with each call of one ABI.
//!
//! This is the one definition of the merge. The program and `explain` are both read off it.

use super::{
    action::Action,
    condition::{Condition, Guard, Test},
    profile::{MAX_CLAUSES, Origin, Profile, Rule},
    syscall::{Abi, SLOTS},
};
use base::error::{Context, Result, ensure};

/// An action, and the position of the profile that asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub action: Action,
    pub profile: usize,
}

impl Verdict {
    fn stricter(self, other: Self) -> Self {
        if other.action > self.action {
            other
        } else {
            self
        }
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
                clauses.extend(
                    our_guard
                        .and(their_guard)
                        .map(|both| (both, ours.stricter(theirs))),
                );
            }
            ensure!(
                clauses.len() <= 2 * MAX_CLAUSES,
                "the seccomp profiles have too many conditions on one call to be merged"
            );
        }
        Ok(Self {
            clauses,
            otherwise: self.otherwise.stricter(other.otherwise),
        })
    }

    fn cases<'a>(&'a self, always: &'a Guard) -> impl Iterator<Item = (&'a Guard, Verdict)> {
        let clauses = self
            .clauses
            .iter()
            .map(|(guard, verdict)| (guard, *verdict));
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
            let mut overlapping = clauses
                .iter()
                .rev()
                .filter(|(later, _)| !guard.excludes(later));
            let instead = overlapping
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
                Table::uniform(profile.foreign())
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
        let mut each = self
            .0
            .iter()
            .enumerate()
            .map(|(profile, table)| table.decision(slot, profile));
        let first = each.next().context("there is no seccomp profile")?;
        each.try_fold(first, |merged, next| merged.merge(&next))
    }

    /// The shortest form, in which a verdict's `profile` is not to be relied on.
    pub fn shortest(&self, slot: usize) -> Result<Decision> {
        Ok(self
            .attributed(slot)?
            .simplified(|one, other| one.action == other.action))
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    /// Applies when no clause matches.
    action: Action,
    /// A rule without conditions set `action`.
    explicit: bool,
    conditional: bool,
}

/// One profile in one ABI.
struct Table {
    entries: Vec<Candidate>,
    clauses: Vec<(usize, Guard, Action)>,
    origin: Origin,
}

impl Table {
    fn uniform(action: Action) -> Self {
        let entry = Candidate {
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
        let mut table = Self {
            origin: profile.origin,
            ..Self::uniform(profile.default)
        };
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
            for entry in table.entries[newest + 1..]
                .iter_mut()
                .filter(|entry| !entry.conditional)
            {
                entry.action = Action::NOT_IMPLEMENTED;
            }
        }
        table
    }

    /// A multiplexer's `selector` replaces the rule's test of the first argument, as in libseccomp.
    fn add(&mut self, slot: usize, rule: &Rule, abi: Abi, selector: Option<u64>) {
        let entry = &mut self.entries[slot];
        if rule.conditions.is_empty() && selector.is_none() {
            if !entry.explicit || (self.origin == Origin::File && rule.action > entry.action) {
                entry.action = rule.action;
            }
            entry.explicit = true;
            return;
        }
        let selection = selector.map(|value| Condition {
            index: 0,
            test: Test::equal(value),
        });
        let own = rule
            .conditions
            .iter()
            .filter(|condition| selector.is_none() || condition.index != 0)
            .map(|&Condition { index, test }| Condition {
                index,
                test: test.truncated(abi.argument_mask()),
            });
        if let Some(guard) = Guard::all(own.chain(selection)) {
            entry.conditional = true;
            self.clauses.push((slot, guard, rule.action));
        }
    }

    fn decision(&self, slot: usize, profile: usize) -> Decision {
        let entry = self.entries[slot];
        let counts =
            |action| !entry.explicit || (self.origin == Origin::File && action > entry.action);
        let mut clauses: Vec<(Guard, Verdict)> = Vec::new();
        for &(_, ref guard, action) in self
            .clauses
            .iter()
            .filter(|clause| clause.0 == slot && counts(clause.2))
        {
            // Where conditions overlap, the stricter rule decides.
            let position = clauses.partition_point(|(_, earlier)| earlier.action >= action);
            clauses.insert(position, (guard.clone(), Verdict { action, profile }));
        }
        Decision {
            clauses,
            otherwise: Verdict {
                action: entry.action,
                profile,
            },
        }
    }
}
