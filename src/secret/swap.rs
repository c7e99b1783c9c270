//! Puts one text in the place of another, in bytes that are whole or that come in pieces.

use std::iter::successors;
use std::ops::Range;
use std::rc::Rc;

use memchr::{memchr_iter, memmem};

/// Of a text that may be a value's start, this much can be let go when a stream pauses.
const HARMLESS: usize = 3;

/// `from` is never empty.
#[derive(Clone)]
pub struct Swap {
    pub from: Vec<u8>,
    pub to: Vec<u8>,
}

/// Replaces what was `found` to begin before `limit`, and returns the result from `at` on, with where that ends in `text`.
/// Of two at one place the longer wins, and then the first. One that overlaps the last gets the rest of its replacement:
/// were it passed over, a workload could uncover a value by putting another in front.
pub(super) fn splice<'a>(
    text: &[u8],
    found: impl Iterator<Item = (Range<usize>, &'a [u8])>,
    mut at: usize,
    limit: usize,
) -> (Vec<u8>, usize) {
    let (mut found, mut out) = (
        Vec::from_iter(found.filter(|(span, _)| span.start < limit)),
        Vec::new(),
    );
    found.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
    for (span, to) in found {
        if span.end > at {
            out.extend(&text[at..span.start.max(at)]);
            out.extend(to.get(at.saturating_sub(span.start)..).unwrap_or_default());
            at = span.end;
        }
    }
    out.extend(&text[at..limit.max(at)]);
    (out, limit.max(at))
}

fn find<'a>(swaps: &'a [Swap], text: &'a [u8]) -> impl Iterator<Item = (Range<usize>, &'a [u8])> {
    let possible = swaps.iter().filter(|it| it.from.len() <= text.len());
    possible.flat_map(move |it| {
        // A value can overlap itself, so each search begins just after the last one's start.
        let finder = memmem::Finder::new(&it.from);
        let after = move |last: &usize| Some(last + 1 + finder.find(&text[last + 1..])?);
        successors(memmem::find(text, &it.from), after)
            .map(|start| (start..start + it.from.len(), &it.to[..]))
    })
}

pub fn swap(swaps: &[Swap], text: &[u8]) -> Vec<u8> {
    splice(text, find(swaps, text), 0, text.len()).0
}

/// Swaps in a stream. It holds back only an end that may be the start of something to swap.
pub struct Masker {
    swaps: Rc<[Swap]>,
    held: Vec<u8>,
    /// How much of that has gone already, as it was or as part of something else that was swapped.
    released: usize,
}

impl Masker {
    pub fn new(swaps: Rc<[Swap]>) -> Self {
        Self {
            swaps,
            held: Vec::new(),
            released: 0,
        }
    }

    /// Returns what may go now. After the last piece, that is all.
    pub fn push(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        self.held.extend(piece);
        let text = &self.held[..];
        let start = |Swap { from, .. }: &Swap| {
            let first = text.len().saturating_sub(from.len() - 1);
            memchr_iter(from[0], &text[first..])
                .map(|it| first + it)
                .find(|&it| from.starts_with(&text[it..]))
        };
        let open = self
            .swaps
            .iter()
            .filter(|_| !is_last)
            .filter_map(start)
            .min()
            .unwrap_or(text.len());
        let (out, end) = splice(text, find(&self.swaps, text), self.released, open);
        self.released = end - open;
        self.held.drain(..open);
        out
    }

    /// Whether [`Self::release`] has anything.
    pub fn can_release(&self) -> bool {
        (self.released + 1..=HARMLESS).contains(&self.held.len())
    }

    /// A message may well end in a value's first letter, and its reader must not wait for ever. Should the rest of
    /// the value follow, it is still replaced.
    pub fn release(&mut self) -> Vec<u8> {
        match self.can_release() {
            true => self.held[std::mem::replace(&mut self.released, self.held.len())..].to_vec(),
            false => Vec::new(),
        }
    }
}
