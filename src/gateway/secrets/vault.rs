//! The secrets of a network at one moment, and the forms in which their values and placeholders can show.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem;

use crate::egress::tally::{Misplaced, SecretUse};
use crate::gateway::state::State;
use crate::secret::deposit::Deposit;
use crate::secret::{Grant, Swap};

pub const MOST: usize = 128;
/// Less would turn up in any long base64 text by chance.
const SHORTEST_ENCODED: usize = 10;

#[derive(Clone)]
pub struct Entry {
    container: String,
    pub grant: Grant,
    pub placeholder: String,
    /// From the value to the placeholder: first as they are, and then inside base64.
    pub masks: Vec<Swap>,
}

/// The characters that stand for `bytes` alone, where they come `offset` bytes into something encoded.
fn inside_base64(bytes: &[u8], offset: usize) -> Vec<u8> {
    let whole = STANDARD_NO_PAD.encode([&[0; 2][..offset], bytes].concat());
    whole.as_bytes()[(offset * 8).div_ceil(6)..(offset + bytes.len()) * 8 / 6].into()
}

impl Entry {
    pub fn new(
        container: &str,
        Deposit {
            grant,
            placeholder,
            value,
        }: Deposit,
    ) -> Self {
        let (from, to) = (value.reveal(), placeholder.as_bytes());
        // The gateway itself puts a value in base64, in Basic credentials, and a host may show those later.
        let encoded = (0..3).map(|offset| Swap {
            from: inside_base64(from, offset),
            to: inside_base64(to, offset),
        });
        let masks = [Swap {
            from: from.into(),
            to: to.into(),
        }]
        .into_iter()
        .chain(encoded.filter(|it| it.from.len() >= SHORTEST_ENCODED))
        .collect();
        Self {
            container: container.into(),
            grant,
            placeholder,
            masks,
        }
    }

    pub fn value(&self) -> &[u8] {
        &self.masks[0].from
    }

    pub fn has_placeholder_in(&self, bytes: &[u8]) -> bool {
        self.masks
            .iter()
            .any(|it| memmem::find(bytes, &it.to).is_some())
    }

    pub fn sent_to(&self, host: &str, misplaced: Option<Misplaced>) -> SecretUse {
        SecretUse {
            name: self.grant.name.clone(),
            container: self.container.clone(),
            host: host.into(),
            misplaced,
            count: 1,
        }
    }
}

#[derive(Default)]
pub struct Vault {
    pub entries: Vec<Entry>,
}

/// Counts the placeholders in bytes that go out as they are, however those are cut.
pub struct Watch {
    state: &'static State,
    vault: Rc<Vault>,
    host: String,
    place: Misplaced,
    /// Enough of what came last for the start of any placeholder.
    tail: Vec<u8>,
}

impl Watch {
    pub fn new(state: &'static State, vault: Rc<Vault>, host: String, place: Misplaced) -> Self {
        Self {
            state,
            vault,
            host,
            place,
            tail: Vec::new(),
        }
    }

    /// Returns false if it is TLS, in which there is nothing to see.
    pub fn see(&mut self, bytes: &[u8]) -> bool {
        if self.tail.is_empty()
            && self.place == Misplaced::Unencrypted
            && bytes.first() == Some(&0x16)
        {
            return false;
        }
        let known = self.tail.len();
        self.tail.extend(bytes);
        for entry in &self.vault.entries {
            let count = |form: &Swap| {
                memmem::find_iter(
                    &self.tail[known.saturating_sub(form.to.len() - 1)..],
                    &form.to,
                )
                .count() as u64
            };
            if let count @ 1.. = entry.masks.iter().map(count).sum() {
                self.state.record_use(SecretUse {
                    count,
                    ..entry.sent_to(&self.host, Some(self.place))
                });
            }
        }
        let longest = self
            .vault
            .entries
            .iter()
            .flat_map(|it| &it.masks)
            .map(|it| it.to.len())
            .max()
            .unwrap_or(0);
        self.tail.drain(..self.tail.len().saturating_sub(longest));
        true
    }
}

#[test]
fn a_value_is_found_in_base64_wherever_it_begins() {
    for (before, after) in ["", "a", "ab", "abc"].into_iter().zip(["", "yz", "z", ""]) {
        let whole = STANDARD_NO_PAD.encode(format!("{before}open-sesame{after}"));
        let part = inside_base64(b"open-sesame", before.len() % 3);
        assert!(
            part.len() >= 13 && memmem::find(whole.as_bytes(), &part).is_some(),
            "{whole}"
        );
    }
}
