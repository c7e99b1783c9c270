//! A graph of comparisons, and its layout as classic BPF.
//!
//! Only instructions that the kernel can evaluate ahead of time are used, so it caches every call
//! that is allowed whatever its arguments, and never runs the program for those.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_RET, BPF_W,
};

use super::action::Action;
use base::error::{Result, ensure};
use sys::seccomp::Instruction;

const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;
/// A comparison skips at most 255 instructions, one of which may be its other branch's stub.
const REACH: usize = 254;

/// 32 bits of `struct seccomp_data`, masked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Word {
    pub offset: u8,
    pub mask: u32,
}

impl Word {
    pub const NUMBER: Self = Self::at(0);
    pub const ARCH: Self = Self::at(4);

    /// The low and the high half of an argument. All supported ABIs are little-endian.
    pub fn argument(index: u8) -> (Self, Self) {
        (Self::at(16 + 8 * index), Self::at(20 + 8 * index))
    }

    const fn at(offset: u8) -> Self {
        let mask = u32::MAX;
        Self { offset, mask }
    }

    pub fn is(self, relation: Relation, operand: u32) -> Comparison {
        Comparison {
            word: self,
            relation,
            operand,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Relation {
    Equal = BPF_JEQ as u8,
    Above = BPF_JGT as u8,
    AtLeast = BPF_JGE as u8,
    SharesBits = BPF_JSET as u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    word: Word,
    relation: Relation,
    operand: u32,
}

impl Comparison {
    /// The result, if it follows from that of an `earlier` comparison.
    fn given(self, (earlier, held): (Self, bool)) -> Option<bool> {
        let equalities = [self.relation, earlier.relation] == [Relation::Equal; 2];
        if self == earlier {
            Some(held)
        } else {
            (held && equalities && self.word == earlier.word).then_some(false)
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Return(u32),
    Node(u32),
}

impl From<Action> for Target {
    fn from(action: Action) -> Self {
        Self::Return(action.code())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Node {
    comparison: Comparison,
    /// Where to go if the comparison holds, and if it does not.
    exits: [Target; 2],
}

/// A node comes after those it leads to, which is the order of a program read backwards.
#[derive(Default)]
pub struct Graph(Vec<Node>);

impl Graph {
    pub fn branch(&mut self, comparison: Comparison, yes: Target, no: Target) -> Target {
        if yes == no {
            return yes;
        }
        let exits = [yes, no];
        self.0.push(Node { comparison, exits });
        Target::Node(self.0.len() as u32 - 1)
    }

    /// Like [`Self::branch`], but reuses an equal node, so that calls and ABIs share argument checks.
    pub fn shared(&mut self, comparison: Comparison, yes: Target, no: Target) -> Target {
        let exits = [yes, no];
        let wanted = Node { comparison, exits };
        match self.0.iter().position(|node| *node == wanted) {
            Some(found) => Target::Node(found as u32),
            None => self.branch(comparison, yes, no),
        }
    }

    /// Follows `target` past the comparisons whose results are among the `facts`.
    pub fn skip_known(&self, mut target: Target, facts: &[(Comparison, bool)]) -> Target {
        while let Target::Node(index) = target {
            let node = self.0[index as usize];
            match facts.iter().find_map(|&fact| node.comparison.given(fact)) {
                Some(true) => target = node.exits[0],
                Some(false) => target = node.exits[1],
                None => break,
            }
        }
        target
    }

    /// Stops the work on a graph far larger than any that fits, though some nodes go unused.
    pub fn check_size(&self) -> Result<()> {
        fits(self.0.len() / 4)
    }

    pub fn assemble(&self, root: Target) -> Result<Vec<Instruction>> {
        let mut layout = Layout {
            graph: self,
            reversed: Vec::with_capacity(2 * self.0.len()),
            entries: vec![[None; 2]; self.0.len()],
            returns: Vec::new(),
        };
        for (index, uses) in self.uses(root).into_iter().enumerate() {
            if uses != [false; 2] {
                layout.place(index, uses[LOADING]);
            }
        }
        if let Target::Return(_) = root {
            layout.within_reach(root, Word::ARCH);
        }
        fits(layout.reversed.len())?;
        layout.reversed.reverse();
        Ok(layout.reversed)
    }

    /// For each node, which of its two entries are jumped to.
    fn uses(&self, root: Target) -> Vec<[bool; 2]> {
        let mut uses = vec![[false; 2]; self.0.len()];
        if let Target::Node(index) = root {
            uses[index as usize][LOADING] = true;
        }
        for (index, node) in self.0.iter().enumerate().rev() {
            for target in node.exits {
                if uses[index] != [false; 2]
                    && let Target::Node(next) = target
                {
                    uses[next as usize][self.entry(next, node.comparison.word)] = true;
                }
            }
        }
        uses
    }

    fn entry(&self, index: u32, loaded: Word) -> usize {
        let is_loaded = self.0[index as usize].comparison.word == loaded;
        if is_loaded { LOADED } else { LOADING }
    }
}

/// A node is entered at its comparison if its word is in the accumulator, else at a load before it.
const LOADED: usize = 0;
const LOADING: usize = 1;

fn fits(instructions: usize) -> Result<()> {
    ensure!(
        instructions <= MAX_INSTRUCTIONS,
        "the seccomp filter needs more than the kernel's {MAX_INSTRUCTIONS} instructions; use fewer argument conditions"
    );
    Ok(())
}

/// Writes the program from its end, so that every jump's distance is known when it is written.
/// A position is the length of `reversed` just after the instruction was added.
struct Layout<'a> {
    graph: &'a Graph,
    reversed: Vec<Instruction>,
    /// The nearest position that leads to each entry of each node.
    entries: Vec<[Option<u32>; 2]>,
    /// The nearest position that returns each value.
    returns: Vec<(u32, u32)>,
}

impl Layout<'_> {
    fn place(&mut self, index: usize, load: bool) {
        let Node { comparison, exits } = self.graph.0[index];
        let word = comparison.word;
        let positions = exits.map(|target| self.within_reach(target, word));
        let skips = positions.map(|position| self.distance(position) as u8);
        let code = BPF_JMP | comparison.relation as u32;
        self.entries[index][LOADED] = Some(self.push(code, skips, comparison.operand));
        if load {
            if word.mask != u32::MAX {
                self.push(BPF_ALU | BPF_AND, [0; 2], word.mask);
            }
            let position = self.push(BPF_LD | BPF_W | BPF_ABS, [0; 2], word.offset.into());
            self.entries[index][LOADING] = Some(position);
        }
    }

    /// A position that leads to `target`: a new return or a long jump if there is none in reach.
    fn within_reach(&mut self, target: Target, loaded: Word) -> u32 {
        match target {
            Target::Return(value) => {
                let nearest = self.returns.iter().rev().find(|known| known.0 == value);
                if let Some(&(_, position)) = nearest
                    && self.distance(position) <= REACH
                {
                    return position;
                }
                let position = self.push(BPF_RET, [0; 2], value);
                self.returns.push((value, position));
                position
            }
            Target::Node(index) => {
                let entry = self.graph.entry(index, loaded);
                let mut position = self.entries[index as usize][entry]
                    .expect("a node is placed before those that lead to it");
                if self.distance(position) > REACH {
                    position = self.push(BPF_JMP | BPF_JA, [0; 2], self.distance(position) as u32);
                    self.entries[index as usize][entry] = Some(position);
                }
                position
            }
        }
    }

    /// How many instructions the next one to be added must skip to get to `position`.
    fn distance(&self, position: u32) -> usize {
        self.reversed.len() - position as usize
    }

    fn push(&mut self, code: u32, [jt, jf]: [u8; 2], k: u32) -> u32 {
        let code = code as u16;
        self.reversed.push(Instruction { code, jt, jf, k });
        self.reversed.len() as u32
    }
}
