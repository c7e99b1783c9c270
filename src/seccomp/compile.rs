//! Turns decisions into a binary search over ranges of call numbers, with argument checks as leaves.
//!
//! The kernel translates, compiles and evaluates the program when it is installed, at a cost that
//! grows with its length, so the aim is the shortest program.

use super::action::Action;
use super::condition::{Condition, Guard, Test};
use super::decision::Decisions;
use super::graph::Relation::{Above, AtLeast, Equal, SharesBits};
use super::graph::{Comparison, Graph, Target, Word};
use super::profile::Profile;
use super::syscall::{Abi, SLOTS};
use base::error::{Context, Result};
use sys::seccomp::Instruction;

/// The longest run of equality tests at a leaf of the search.
const MAX_EXCEPTIONS: usize = 4;

/// The program for a kernel whose own ABI is `native`.
pub fn program(profiles: &[Profile], native: Abi) -> Result<Vec<Instruction>> {
    let foreign = profiles.iter().map(Profile::foreign_action).max();
    let foreign = Target::from(foreign.context("there is no seccomp profile")?);
    let compat = match native {
        Abi::X86_64 => Abi::I386,
        _ => Abi::Arm,
    };
    let (mut graph, mut root) = (Graph::default(), foreign);
    for abi in [compat, native] {
        let mut ranges = Ranges::default();
        ranges.add_abi(&mut graph, profiles, native, abi)?;
        if abi == Abi::X86_64 {
            // x32 has the same audit architecture. -1 is no x32 call, but one that a tracer skips.
            let unknown = ranges.0.last().map_or(root, |range| range.1);
            ranges.add_abi(&mut graph, profiles, native, Abi::X32)?;
            ranges.start(u32::MAX, unknown);
        }
        let calls = search(&mut graph, &ranges.leaves());
        root = graph.branch(Word::ARCH.is(Equal, abi.audit_arch()), calls, root);
    }
    graph.assemble(root)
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

    fn add_abi(&mut self, graph: &mut Graph, all: &[Profile], native: Abi, abi: Abi) -> Result<()> {
        // Nothing is stricter than this, so the other profiles' rules need not be looked at.
        let kills =
            |it: &Profile| it.foreign_action() == Action::KillProcess && !it.abis.contains(&abi);
        if abi != native && all.iter().any(kills) {
            self.start(abi.number(0), Action::KillProcess.into());
            return Ok(());
        }
        let decisions = Decisions::new(all, native, abi);
        for slot in 0..SLOTS {
            if let Some(action) = decisions.constant(slot) {
                self.start(abi.number(slot), action.into());
                continue;
            }
            let decision = decisions.shortest(slot)?;
            let mut next = decision.otherwise.action.into();
            for (guard, verdict) in decision.clauses.iter().rev() {
                next = clause(graph, guard, abi, verdict.action.into(), next);
                graph.check_size()?;
            }
            self.start(abi.number(slot), next);
        }
        Ok(())
    }

    /// Groups ranges that have one target and only single numbers between them. Such a number
    /// takes one equality test, where its two boundaries would take two comparisons.
    fn leaves(&self) -> Vec<&[(u32, Target)]> {
        let mut leaves = Vec::new();
        let mut rest = &self.0[..];
        while let Some(&(_, usual)) = rest.first() {
            let resumes = |pair: &&[(u32, Target)]| matches!(pair, [odd, next] if odd.0 + 1 == next.0 && next.1 == usual);
            let pairs = rest[1..].chunks(2).take(MAX_EXCEPTIONS);
            let exceptions = pairs.take_while(resumes).count();
            let (leaf, tail) = rest.split_at(1 + 2 * exceptions);
            leaves.push(leaf);
            rest = tail;
        }
        leaves
    }
}

fn search(graph: &mut Graph, leaves: &[&[(u32, Target)]]) -> Target {
    if let [leaf] = leaves {
        let exceptions = leaf.iter().skip(1).step_by(2);
        return exceptions.rev().fold(leaf[0].1, |next, &(number, target)| {
            graph.branch(Word::NUMBER.is(Equal, number), target, next)
        });
    }
    let (below, above) = leaves.split_at(leaves.len() / 2);
    let (yes, no) = (search(graph, above), search(graph, below));
    graph.branch(Word::NUMBER.is(AtLeast, above[0][0].0), yes, no)
}

/// The checks that lead to `matched` if the guard holds, and otherwise to `next`.
fn clause(graph: &mut Graph, guard: &Guard, abi: Abi, matched: Target, next: Target) -> Target {
    let wide = abi.argument_mask() == u64::MAX;
    let conditions = guard.conditions().iter();
    let mut required = Vec::from_iter(conditions.clone().flat_map(|it| equalities(it, wide)));
    // What the equalities have shown is not tested again by the clauses that follow.
    let failed = graph.skip_known(next, &required);
    let mut passed = matched;
    for condition in conditions.rev() {
        passed = inequality(graph, condition, wide, [passed, failed]);
    }
    while let Some((comparison, wanted)) = required.pop() {
        required.push((comparison, !wanted));
        let failed = graph.skip_known(next, &required);
        required.pop();
        passed = match wanted {
            true => graph.shared(comparison, passed, failed),
            false => graph.shared(comparison, failed, passed),
        };
    }
    passed
}

/// The checks for any condition but a masked equality. With `wide`, an argument has 64 bits.
fn inequality(graph: &mut Graph, condition: &Condition, wide: bool, exits: [Target; 2]) -> Target {
    let [passed, failed] = exits;
    let (relation, value, yes, no) = match condition.test {
        Test::Masked { .. } => return passed,
        Test::Not(value) => (Equal, value, failed, passed),
        Test::Below(value) => (AtLeast, value, failed, passed),
        Test::AtMost(value) => (Above, value, failed, passed),
        Test::Above(value) => (Above, value, passed, failed),
        Test::AtLeast(value) => (AtLeast, value, passed, failed),
    };
    let (low, high) = Word::argument(condition.index);
    let upper = (value >> 32) as u32;
    let mut first = graph.shared(low.is(relation, value as u32), yes, no);
    // A high half that is not above 0 is known to equal it.
    if wide && (relation == Equal || upper != 0) {
        first = graph.shared(high.is(Equal, upper), first, no);
    }
    if wide && relation != Equal {
        first = graph.shared(high.is(Above, upper), yes, first);
    }
    first
}

/// The comparisons that make up a masked equality, each with the result it must have.
fn equalities(condition: &Condition, wide: bool) -> impl Iterator<Item = (Comparison, bool)> {
    let (mask, value) = match condition.test {
        Test::Masked { mask, value } => (mask, value),
        _ => (0, 0),
    };
    let (low, high) = Word::argument(condition.index);
    let high_mask = if wide { (mask >> 32) as u32 } else { 0 };
    let high = (high, high_mask, (value >> 32) as u32);
    let halves = [high, (low, mask as u32, value as u32)];
    let compared = halves.into_iter().filter(|&(_, mask, _)| mask != 0);
    compared.map(|(word, mask, value)| match (mask, value) {
        (u32::MAX, _) => (word.is(Equal, value), true),
        (_, 0) => (word.is(SharesBits, mask), false),
        _ if mask.is_power_of_two() => (word.is(SharesBits, mask), true),
        _ => (Word { mask, ..word }.is(Equal, value), true),
    })
}
