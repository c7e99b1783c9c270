//! One form of a value, and how to know it in a text however a server has spelled it.

use std::collections::HashSet;
use std::ops::Range;

use data_encoding::{BASE32_NOPAD, BASE64_NOPAD, Encoding, HEXLOWER};

use super::spelling::Readings;

/// Fewer characters would turn up by chance: in any long base64 or hex, and in prose if case and spaces don't count.
const SHORTEST_BASE64: usize = 10;
const SHORTEST_BASE32: usize = 11;
const SHORTEST_HEX: usize = 12;
const SHORTEST_LOOSE: usize = 8;
/// The nested forms of a value take fifty times its room.
const LONGEST_NESTED: usize = 2 << 10;
/// The most bytes between two characters of a value: a line's end and its indentation.
const WIDEST_GAP: usize = 128;
/// Takes up the room that a value's escapes leave. It is a character of base64 and of hex too.
const FILLER: u8 = b'0';

/// What stands for a placeholder where a text has a value.
pub struct Mask {
    /// The value in this form, which has three bytes or more.
    pub from: Vec<u8>,
    pub to: Vec<u8>,
    /// What may come between two characters. With none, case counts too.
    pub(super) gaps: &'static [u8],
}

pub enum Match {
    None,
    /// The text ends after this many characters of `from`.
    Open(usize),
    /// Where each character is.
    Whole(Vec<Range<usize>>),
}

/// A way of reading the text that has got this far.
#[derive(Clone, Default)]
struct Trail {
    at: usize,
    matched: usize,
    /// Where the last character is.
    last: Range<usize>,
    /// Whether a line has ended since that character. A blank line ends a match, so that no event of a stream is held back.
    has_line_end: bool,
}

/// The characters that stand for `bytes` alone, where they come `offset` bytes into something encoded.
fn inside(encoding: &Encoding, bytes: &[u8], offset: usize) -> Vec<u8> {
    let whole = encoding.encode(&[&[0; 4][..offset], bytes].concat());
    let bits = encoding.bit_width();
    whole.as_bytes()[(offset * 8).div_ceil(bits)..(offset + bytes.len()) * 8 / bits].into()
}

impl Mask {
    pub fn new(from: Vec<u8>, to: Vec<u8>) -> Self {
        let gaps: &[u8] = match from.len() >= SHORTEST_LOOSE {
            true => b"\r\n\t ",
            false => b"",
        };
        Self { from, to, gaps }
    }

    fn encoded(encoding: &Encoding, value: &[u8], placeholder: &[u8], offset: usize) -> Self {
        let [from, to] = [value, placeholder].map(|it| inside(encoding, it, offset));
        Self::new(from, to)
    }

    /// The value at each offset that it can have inside base64.
    fn in_base64(value: &[u8], placeholder: &[u8]) -> impl Iterator<Item = Self> {
        let at = |at| Self::encoded(&BASE64_NOPAD, value, placeholder, at);
        (0..3).map(at).filter(|it| it.from.len() >= SHORTEST_BASE64)
    }

    /// First the value as it is, and then inside base64 and hex.
    pub fn all_for(value: &[u8], placeholder: &[u8]) -> Vec<Self> {
        let mut all = vec![Self::new(value.into(), placeholder.into())];
        // The gateway itself puts a value in base64, in Basic credentials, and a host may show those later.
        all.extend(Self::in_base64(value, placeholder));
        let mut in_hex = Self::encoded(&HEXLOWER, value, placeholder, 0);
        in_hex.gaps = b"\r\n\t :-";
        all.extend(Some(in_hex).filter(|it| it.from.len() >= SHORTEST_HEX));
        all
    }

    /// The value in base64, as Basic credentials have it, inside base64 or hex once more. And the value in base32.
    pub fn all_rare(value: &[u8], placeholder: &[u8]) -> Vec<Self> {
        if value.len() > LONGEST_NESTED {
            return Vec::new();
        }
        let nest = |inner: Self| Self::all_for(&inner.from, &inner.to).into_iter().skip(1);
        let nested = Self::in_base64(value, placeholder).flat_map(nest);
        let at = |at| Self::encoded(&BASE32_NOPAD, value, placeholder, at);
        let in_base32 = (0..5).map(at).filter(|it| it.from.len() >= SHORTEST_BASE32);
        nested.chain(in_base32).collect()
    }

    /// No match has more bytes. That is room for an escape and a line's end at each character.
    pub fn reach(&self) -> usize {
        1024 + 16 * self.from.len()
    }

    /// What may stand for the character at `index`: another case, URL-safe base64, and a form's space.
    pub fn variants(&self, index: usize) -> [u8; 3] {
        match self.from[index] {
            own if self.gaps.is_empty() => [own; 3],
            b'+' => *b"+- ",
            b'/' => *b"/__",
            b' ' => *b" ++",
            own => [own, own.to_ascii_lowercase(), own.to_ascii_uppercase()],
        }
    }

    /// Whether it begins at `start`. The answer, once it is not `Open`, is the same whatever follows.
    pub fn find_at(&self, text: &[u8], start: usize, is_last: bool) -> Match {
        let limit = start + self.reach();
        let is_last = is_last || limit <= text.len();
        let text = &text[..limit.min(text.len())];
        let mut path = Vec::new();
        let mut others = Vec::<Trail>::new();
        let mut open = None;
        let mut forks = None::<HashSet<_>>;
        let mut next = Some(Trail {
            at: start,
            ..Trail::default()
        });
        while let Some(trail) = next.take().or_else(|| others.pop()) {
            if trail.matched > 0 {
                path.truncate(trail.matched - 1);
                path.push(trail.last.clone());
            }
            if trail.matched == self.from.len() {
                return open.map_or(Match::Whole(path), |_| Match::Open(trail.matched));
            }
            let (readings, known) = (Readings::at(text, trail.at), others.len());
            if readings.is_cut && !is_last {
                open = open.max(Some(trail.matched));
            }
            // The longest reading is tried first, or the end of an escape could be left behind.
            self.step(&trail, &readings, |it| others.extend(next.replace(it)));
            // Trails meet again, and following each would take exponential time.
            let place = (trail.at, trail.matched, trail.has_line_end);
            if others.len() > known && !forks.get_or_insert_default().insert(place) {
                others.truncate(known);
                next = None;
            }
        }
        open.map_or(Match::None, Match::Open)
    }

    /// Gives `follow` each way on from `trail`.
    fn step(&self, trail: &Trail, readings: &Readings, mut follow: impl FnMut(Trail)) {
        let [first, second, third] = self.variants(trail.matched);
        for &(character, end) in readings.all() {
            let is_line_end = character == b'\n';
            if trail.matched > 0
                && end - trail.last.end <= WIDEST_GAP
                && !(is_line_end && trail.has_line_end)
                && self.gaps.contains(&character)
            {
                follow(Trail {
                    at: end,
                    has_line_end: trail.has_line_end || is_line_end,
                    ..trail.clone()
                });
            }
            if character == first || character == second || character == third {
                follow(Trail {
                    at: end,
                    matched: trail.matched + 1,
                    last: trail.at..end,
                    has_line_end: false,
                });
            }
        }
    }

    /// What takes the place of a whole match. The gaps stay, so that wrapped lines keep their width.
    pub fn cover(&self, text: &[u8], path: &[Range<usize>], keeps_length: bool) -> Vec<u8> {
        let (mut at, end) = (path[0].start, path[path.len() - 1].end);
        // In UTF-16 only the characters that are there have their zeros.
        let keeps_length = keeps_length || text[at..end].contains(&0);
        let (mut out, mut rest) = (Vec::new(), self.to.iter().copied());
        for character in path {
            out.extend(&text[at..character.start]);
            match keeps_length {
                true => out.extend(text[character.clone()].iter().map(|&byte| match byte {
                    0 => 0,
                    _ => rest.next().unwrap_or(FILLER),
                })),
                false => out.extend(rest.next()),
            }
            at = character.end;
        }
        out.extend(rest.filter(|_| !keeps_length));
        out
    }
}
