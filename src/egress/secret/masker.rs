//! Masks values in bytes that are whole, or that come in pieces.

use std::rc::Rc;

use super::mask::{Mask, Match};
use super::spelling::{ESCAPES, Readings, may_continue_escape};
use super::swap::splice;

/// Of a text that may be a value's start, this many characters can be let go when a stream pauses.
const HARMLESS: usize = 3;
/// In the tables, the bit of an escape. Masks share the others.
const ESCAPE: u64 = 1 << 63;

/// All that one response is searched for. Of two that match alike, the first wins.
pub struct Masks {
    all: Vec<Rc<Mask>>,
    /// For each byte, the masks that can have it first, second and third. Most of a text needs no other look.
    by_place: [[u64; 256]; 3],
}

fn bit(index: usize) -> u64 {
    1 << (index % 63)
}

impl Masks {
    pub fn new(all: Vec<Rc<Mask>>) -> Self {
        let [mut first, mut second, mut third] = [[0; 256]; 3];
        for (index, mask) in all.iter().enumerate() {
            for byte in mask.variants(0) {
                first[usize::from(byte)] |= bit(index);
            }
            let after_first = [&mask.variants(1), mask.gaps, ESCAPES, &[0]];
            for &byte in after_first.into_iter().flatten() {
                second[usize::from(byte)] |= bit(index);
                third[usize::from(byte)] |= bit(index);
            }
            for byte in mask.variants(2) {
                third[usize::from(byte)] |= bit(index);
            }
        }
        for &byte in ESCAPES {
            first[usize::from(byte)] |= ESCAPE;
        }
        for byte in (0..=u8::MAX).filter(|&byte| may_continue_escape(byte)) {
            second[usize::from(byte)] |= ESCAPE;
        }
        let by_place = [first, second, third];
        Self { all, by_place }
    }

    pub fn all(&self) -> &[Rc<Mask>] {
        &self.all
    }

    /// No match has more bytes.
    pub fn reach(&self) -> usize {
        self.all.iter().map(|it| it.reach()).max().unwrap_or(0)
    }

    pub fn hide(self: &Rc<Self>, text: &[u8]) -> Vec<u8> {
        Masker::new(self.clone()).push(text, true)
    }

    /// The next place from `at` on where a match may begin, and the bits of the masks to try there.
    fn next_start(&self, text: &[u8], mut at: usize) -> Option<(usize, u64)> {
        let [first, second, third] = &self.by_place;
        let (last, mut bits) = (text.len().checked_sub(1)?, 0);
        while at < last {
            bits = first[text[at] as usize] & second[text[at + 1] as usize];
            if bits != 0 {
                // Inside an escape, the third byte can be any.
                if at + 1 < last && first[text[at + 1] as usize] & ESCAPE == 0 {
                    bits &= third[text[at + 2] as usize] | ESCAPE;
                }
                if bits != 0 {
                    break;
                }
            }
            at += 1;
        }
        if at >= last {
            bits = first[usize::from(*text.get(at)?)];
        }
        if bits & ESCAPE != 0 {
            let readings = Readings::at(text, at);
            for &(character, _) in readings.all() {
                bits |= first[usize::from(character)];
            }
            bits = if readings.is_cut { !0 } else { bits };
        }
        Some((at, bits & !ESCAPE))
    }
}

/// Masks a stream. It holds back only an end that may be the start of a value.
pub struct Masker {
    pub masks: Rc<Masks>,
    /// Whether each byte keeps its place, at the cost of a placeholder that may be cut short or padded.
    pub keeps_length: bool,
    held: Vec<u8>,
    /// How much of `held` has gone already, as it was or as part of something else that was masked.
    released: usize,
    is_harmless: bool,
}

impl Masker {
    pub fn new(masks: Rc<Masks>) -> Self {
        Self {
            masks,
            keeps_length: false,
            held: Vec::new(),
            released: 0,
            is_harmless: false,
        }
    }

    /// Returns what may go now. After the last piece, that is all.
    pub fn push(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let mut joined = std::mem::take(&mut self.held);
        let text = match joined.is_empty() {
            true => piece,
            false => {
                joined.extend(piece);
                &joined
            }
        };
        let (mut found, mut open, mut at) = (Vec::new(), text.len(), 0);
        self.is_harmless = true;
        while let Some((start, bits)) = self.masks.next_start(text, at) {
            at = start + 1;
            if bits == 0 {
                continue;
            }
            for (index, mask) in self.masks.all.iter().enumerate() {
                if bits & bit(index) == 0 {
                    continue;
                }
                match mask.find_at(text, start, is_last) {
                    Match::None => {}
                    Match::Open(matched) => {
                        open = open.min(start);
                        self.is_harmless &= matched <= HARMLESS;
                    }
                    Match::Whole(path) => found.push((
                        start..path[path.len() - 1].end,
                        mask.cover(text, &path, self.keeps_length),
                    )),
                }
            }
        }
        self.is_harmless &= found.iter().all(|(span, _)| span.start < open);
        let (out, end) = splice(text, found.into_iter(), self.released, open);
        (self.held, self.released) = (text[open..].into(), end - open);
        out
    }

    /// Whether [`Self::release`] has anything.
    pub fn can_release(&self) -> bool {
        self.is_harmless && self.released < self.held.len()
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
