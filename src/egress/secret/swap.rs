//! Puts one text in the place of another.

use std::iter::successors;
use std::ops::Range;

use memchr::memmem;

/// `from` is never empty.
pub struct Swap<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
}

/// Replaces what was `found` to begin before `limit`, and returns the result from `at` on, with where that ends in `text`.
/// Of two at one place the longer wins, and then the first. One that overlaps the last gets the rest of its replacement:
/// were it passed over, a workload could uncover a value by putting another in front.
pub(super) fn splice(
    text: &[u8],
    found: impl Iterator<Item = (Range<usize>, impl AsRef<[u8]>)>,
    mut at: usize,
    limit: usize,
) -> (Vec<u8>, usize) {
    let mut found = Vec::from_iter(found.filter(|(span, _)| span.start < limit));
    let mut out = Vec::with_capacity(text.len());
    found.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
    for (span, to) in found {
        if span.end > at {
            out.extend(&text[at..span.start.max(at)]);
            let overlap = at.saturating_sub(span.start);
            out.extend(to.as_ref().get(overlap..).unwrap_or_default());
            at = span.end;
        }
    }
    out.extend(&text[at..limit.max(at)]);
    (out, limit.max(at))
}

pub fn swap(swaps: &[Swap], text: &[u8]) -> Vec<u8> {
    let possible = swaps.iter().filter(|it| it.from.len() <= text.len());
    let found = possible.flat_map(|&Swap { from, to }| {
        // A value can overlap itself, so each search begins just after the last one's start.
        let finder = memmem::Finder::new(from);
        let after = move |last: &usize| Some(last + 1 + finder.find(&text[last + 1..])?);
        successors(memmem::find(text, from), after).map(move |at| (at..at + from.len(), to))
    });
    splice(text, found, 0, text.len()).0
}
