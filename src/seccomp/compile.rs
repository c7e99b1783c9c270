//! Turns decisions into a binary search over ranges of call numbers, with argument checks as leaves.
//!
//! The kernel translates, compiles and evaluates the program when it is installed, at a cost that
//! grows with its length, so the aim is the shortest program.

use super::{
    action::Action,
    condition::{Condition, Guard, Test},
    decision::Decisions,
    graph::{Comparison, Graph, Relation, Target, Word},
    profile::Profile,
    syscall::{Abi, SLOTS},
};
use base::error::{Context, Result};
use sys::seccomp::Instruction;

/// The longest run of equality tests at a leaf of the search.
const MAX_EXCEPTIONS: usize = 4;

/// The program for a kernel whose own ABI is `native`.
pub fn program(profiles: &[Profile], native: Abi) -> Result<Vec<Instruction>> {
    let foreign = profiles
        .iter()
        .map(Profile::foreign)
        .max()
        .context("there is no seccomp profile")?;
    let mut compiler = Compiler {
        profiles,
        native,
        foreign,
        graph: Graph::default(),
    };
    let compat = if native == Abi::X86_64 {
        Abi::I386
    } else {
        Abi::Arm
    };
    let mut root = Target::Return(foreign.code());
    for abi in [compat, native] {
        let mut ranges = Ranges::default();
        compiler.add_abi(abi, &mut ranges)?;
        if abi == Abi::X86_64 {
            // x32 has the same audit architecture. -1 is no x32 call, but one that a tracer skips.
            let unknown = ranges.0.last().map_or(root, |range| range.1);
            compiler.add_abi(Abi::X32, &mut ranges)?;
            ranges.start(u32::MAX, unknown);
        }
        let search = compiler.search(&ranges.leaves());
        root = compiler.graph.branch(
            Word::ARCH.is(Relation::Equal, abi.audit_arch()),
            search,
            root,
        );
    }
    compiler.graph.assemble(root)
}

/// Each range's first number and target. A range ends where the next starts.
#[derive(Default)]
struct Ranges(Vec<(u32, Target)>);

impl Ranges {
    fn start(&mut self, first: u32, target: Target) {
        if self.0.last().is_none_or(|last| last.1 != target) {
            self.0.push((first, target));
        }
    }

    /// Groups ranges that have one target and only single numbers between them. Such a number
    /// takes one equality test, where its two boundaries would take two comparisons.
    fn leaves(&self) -> Vec<&[(u32, Target)]> {
        let mut leaves = Vec::new();
        let mut rest = &self.0[..];
        while let Some(&(_, usual)) = rest.first() {
            let resumes = |pair: &&[(u32, Target)]| matches!(pair, [odd, next] if odd.0 + 1 == next.0 && next.1 == usual);
            let exceptions = rest[1..]
                .chunks(2)
                .take(MAX_EXCEPTIONS)
                .take_while(resumes)
                .count();
            let (leaf, tail) = rest.split_at(1 + 2 * exceptions);
            leaves.push(leaf);
            rest = tail;
        }
        leaves
    }
}

struct Compiler<'a> {
    profiles: &'a [Profile],
    native: Abi,
    foreign: Action,
    graph: Graph,
}

impl Compiler<'_> {
    fn add_abi(&mut self, abi: Abi, ranges: &mut Ranges) -> Result<()> {
        // Nothing is stricter than this, so the other profiles' rules need not be looked at.
        let kills = |profile: &Profile| {
            profile.foreign() == Action::KillProcess && !profile.abis.contains(&abi)
        };
        if abi != self.native && self.profiles.iter().any(kills) {
            ranges.start(abi.number(0), Target::Return(self.foreign.code()));
            return Ok(());
        }
        let decisions = Decisions::new(self.profiles, self.native, abi);
        for slot in 0..SLOTS {
            let target = match decisions.constant(slot) {
                Some(action) => Target::Return(action.code()),
                None => {
                    let decision = decisions.shortest(slot)?;
                    let mut next = Target::Return(decision.otherwise.action.code());
                    for (guard, verdict) in decision.clauses.iter().rev() {
                        next = self.guard(guard, abi, Target::Return(verdict.action.code()), next);
                        self.graph.check_size()?;
                    }
                    next
                }
            };
            ranges.start(abi.number(slot), target);
        }
        Ok(())
    }

    fn search(&mut self, leaves: &[&[(u32, Target)]]) -> Target {
        if let [leaf] = leaves {
            let exceptions = leaf.iter().skip(1).step_by(2);
            return exceptions.rev().fold(leaf[0].1, |next, &(number, target)| {
                self.graph
                    .branch(Word::NUMBER.is(Relation::Equal, number), target, next)
            });
        }
        let (below, above) = leaves.split_at(leaves.len() / 2);
        let (yes, no) = (self.search(above), self.search(below));
        self.graph
            .branch(Word::NUMBER.is(Relation::AtLeast, above[0][0].0), yes, no)
    }

    fn guard(&mut self, guard: &Guard, abi: Abi, matched: Target, next: Target) -> Target {
        let wide = abi.argument_mask() == u64::MAX;
        let mut required = Vec::new();
        for condition in guard.conditions() {
            required.extend(equalities(condition, wide));
        }
        // What the equalities have shown is not tested again by the clauses that follow.
        let failed = self.graph.skip_known(next, &required);
        let mut passed = matched;
        for condition in guard.conditions().iter().rev() {
            passed = self.inequality(condition, wide, passed, failed);
        }
        while let Some((comparison, wanted)) = required.pop() {
            required.push((comparison, !wanted));
            let failed = self.graph.skip_known(next, &required);
            required.pop();
            let (yes, no) = if wanted {
                (passed, failed)
            } else {
                (failed, passed)
            };
            passed = self.graph.shared(comparison, yes, no);
        }
        passed
    }

    fn inequality(
        &mut self,
        condition: &Condition,
        wide: bool,
        passed: Target,
        failed: Target,
    ) -> Target {
        let (relation, value, yes, no) = match condition.test {
            Test::Masked { .. } => return passed,
            Test::Not(value) => (Relation::Equal, value, failed, passed),
            Test::Below(value) => (Relation::AtLeast, value, failed, passed),
            Test::AtMost(value) => (Relation::Above, value, failed, passed),
            Test::Above(value) => (Relation::Above, value, passed, failed),
            Test::AtLeast(value) => (Relation::AtLeast, value, passed, failed),
        };
        let (low, high) = Word::argument(condition.index);
        let by_low = self.graph.shared(low.is(relation, value as u32), yes, no);
        if !wide {
            return by_low;
        }
        let upper = (value >> 32) as u32;
        if relation == Relation::Equal {
            return self
                .graph
                .shared(high.is(Relation::Equal, upper), by_low, no);
        }
        let not_above = match upper {
            0 => by_low,
            _ => self
                .graph
                .shared(high.is(Relation::Equal, upper), by_low, no),
        };
        self.graph
            .shared(high.is(Relation::Above, upper), yes, not_above)
    }
}

/// The comparisons that make up a masked equality, each with the result it must have.
fn equalities(condition: &Condition, wide: bool) -> impl Iterator<Item = (Comparison, bool)> {
    let (mask, value) = match condition.test {
        Test::Masked { mask, value } => (mask, value),
        _ => (0, 0),
    };
    let (low, high) = Word::argument(condition.index);
    let high_mask = if wide { (mask >> 32) as u32 } else { 0 };
    [
        (high, high_mask, (value >> 32) as u32),
        (low, mask as u32, value as u32),
    ]
    .into_iter()
    .filter(|&(_, mask, _)| mask != 0)
    .map(|(word, mask, value)| match (mask, value) {
        (u32::MAX, _) => (word.is(Relation::Equal, value), true),
        (_, 0) => (word.is(Relation::SharesBits, mask), false),
        _ if mask.is_power_of_two() => (word.is(Relation::SharesBits, mask), true),
        _ => (Word { mask, ..word }.is(Relation::Equal, value), true),
    })
}
