//! Secrets: variables that a workload can use at some hosts, and never read. Pure, and shared by both programs.
//!
//! A [`Grant`] is what somebody asked for. A [`Secret`] is what a container has, and is stored. A [`Value`] is
//! only ever in memory, on its way from `create` to the gateway.

pub mod deposit;
mod grant;
mod mask;
mod masker;
mod spelling;
mod swap;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::grant::{Grant, Place, in_both, list};
pub use self::mask::Mask;
pub use self::masker::{Masker, Masks};
pub use self::swap::{Swap, swap};
use base::error::{Result, bail};

/// The lengths of a value. A shorter one would be found in ordinary words.
const SHORTEST: usize = 4;
const LONGEST: usize = 8 << 10;

const PREFIX: &str = "stockade_";
/// The alphabet lacks the prefix's first letter, so no two placeholders can overlap. If they could, a request would carry part of a
/// value, and the echo of that would not be masked.
const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrtuvwxyz2345678";
/// That leaves 75 random bits.
const SHORTEST_PLACEHOLDER: usize = 24;

/// What all of a container's placeholders are derived from.
pub type Seed = [u8; 16];

/// A secret's value. It has neither `Debug` nor `Display`, so it can't be printed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Value(String);

impl Value {
    /// An error says what is wrong, and nothing of the text.
    pub fn new(text: &str) -> Result<Self> {
        if text.contains(['\r', '\n']) {
            bail!("it has a line break, which no header can hold");
        } else if !text.bytes().all(|it| it == b' ' || it.is_ascii_graphic()) {
            bail!("it has a character that is not printable ASCII, which a header can't hold");
        } else if text.trim() != text {
            bail!("it starts or ends with a space, which a header would lose");
        } else if !(SHORTEST..=LONGEST).contains(&text.len()) {
            bail!("it is not from {SHORTEST} to {LONGEST} characters long");
        }
        Ok(Self(text.into()))
    }

    pub fn reveal(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// The record stores it under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub grant: Grant,
    pub placeholder: String,
    /// `exec` recognises the value by its length, its sum and its digest. The sum only saves most of the hashing.
    length: usize,
    sum: u8,
    digest: [u8; 32],
}

fn digest(parts: &[&[u8]]) -> [u8; 32] {
    let hasher = parts.iter().fold(Sha256::new(), Digest::chain_update);
    hasher.finalize().into()
}

impl Secret {
    pub fn new(grant: Grant, value: &Value, seed: &Seed) -> Self {
        let value = value.reveal();
        // A placeholder as long as its value keeps a response's length. One that is longer by a multiple of 3 keeps
        // base64 in step.
        let shortfall = SHORTEST_PLACEHOLDER.saturating_sub(value.len());
        let length = value.len() + shortfall.next_multiple_of(3);
        let random =
            (0u32..).flat_map(|block| digest(&[seed, &block.to_be_bytes(), grant.name.as_bytes()]));
        let letters = random.map(|it| char::from(ALPHABET[usize::from(it) % ALPHABET.len()]));
        let placeholder = String::from_iter(PREFIX.chars().chain(letters).take(length));
        Self {
            length: value.len(),
            sum: value.iter().fold(0, |sum, &it| sum.wrapping_add(it)),
            digest: digest(&[placeholder.as_bytes(), value]),
            placeholder,
            grant,
        }
    }

    /// Where the value is in `text`.
    pub fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        let mut sum = 0u8;
        (0..text.len()).filter_map(move |last| {
            let dropped = last.checked_sub(self.length).map_or(0, |it| text[it]);
            sum = sum.wrapping_add(text[last]).wrapping_sub(dropped);
            let span = (last + 1).checked_sub(self.length)?..last + 1;
            let digest = || digest(&[self.placeholder.as_bytes(), &text[span.clone()]]);
            (sum == self.sum && digest() == self.digest).then_some(span)
        })
    }
}

/// `text` with a placeholder for each value.
pub fn hide(secrets: &[Secret], text: &[u8]) -> Vec<u8> {
    let found = secrets
        .iter()
        .flat_map(|it| it.find(text).map(|span| (span, it.placeholder.as_bytes())));
    swap::splice(text, found, 0, text.len()).0
}

/// The same for `NAME=VALUE`. A secret's own variable gets the placeholder, whatever it held.
pub fn hide_variable(secrets: &[Secret], entry: &[u8]) -> Vec<u8> {
    match secrets.iter().find(|it| it.grant.is_set_by(entry)) {
        Some(it) => format!("{}={}", it.grant.name, it.placeholder).into(),
        None => hide(secrets, entry),
    }
}

#[cfg(test)]
mod tests;
