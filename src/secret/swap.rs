//! Puts one text in the place of another, in bytes that are whole or that come in pieces.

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

/// Replaces what was `found`: the leftmost first, then the longest, then the first that was given. It stops where
/// `limit` says, which is asked with how far it has got. Returns the result, and how much of `text` is in that.
pub(super) fn splice<'a>(
    text: &[u8],
    found: impl Iterator<Item = (Range<usize>, &'a [u8])>,
    limit: impl Fn(usize) -> usize,
) -> (Vec<u8>, usize) {
    let (mut found, mut out, mut at) = (Vec::from_iter(found), Vec::new(), 0);
    found.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
    for (span, to) in found {
        if (at..limit(at)).contains(&span.start) {
            out.extend(&text[at..span.start]);
            out.extend(to);
            at = span.end;
        }
    }
    let end = limit(at);
    out.extend(&text[at..end]);
    (out, end)
}

fn find<'a>(swaps: &'a [Swap], text: &'a [u8]) -> impl Iterator<Item = (Range<usize>, &'a [u8])> {
    let possible = swaps.iter().filter(|it| it.from.len() <= text.len());
    possible.flat_map(|it| {
        memmem::find_iter(text, &it.from).map(|start| (start..start + it.from.len(), &it.to[..]))
    })
}

pub fn swap(swaps: &[Swap], text: &[u8]) -> Vec<u8> {
    splice(text, find(swaps, text), |_| text.len()).0
}

/// Swaps in a stream. It holds back only an end that may be the start of something to swap.
pub struct Masker {
    swaps: Rc<[Swap]>,
    held: Vec<u8>,
    /// How much of that has been let go as it was.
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
        let (text, mut open) = (&self.held[..], Vec::new());
        for Swap { from, .. } in self.swaps.iter().filter(|_| !is_last) {
            let first = text.len().saturating_sub(from.len() - 1);
            open.extend(
                memchr_iter(from[0], &text[first..])
                    .map(|it| first + it)
                    .filter(|&it| from.starts_with(&text[it..])),
            );
        }
        open.sort_unstable();
        let limit = |at| {
            open.get(open.partition_point(|&it| it < at))
                .copied()
                .unwrap_or(text.len())
        };
        let (mut out, used) = splice(text, find(&self.swaps, text), limit);
        let repeated = self.released.min(out.len());
        self.released -= repeated;
        self.held.drain(..used);
        out.drain(..repeated);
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
