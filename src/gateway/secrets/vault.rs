//! The secrets of a network at one moment, and the forms in which their values and placeholders can show.

use std::rc::Rc;

use memchr::memmem;

use crate::state::State;
use egress::secret::deposit::Deposit;
use egress::secret::{Grant, Mask};
use egress::tally::{Misplaced, SecretUse};

pub const MOST: usize = 128;

#[derive(Clone)]
pub struct Entry {
    container: String,
    pub grant: Grant,
    pub placeholder: String,
    /// From the value to the placeholder: first as they are, and then encoded.
    masks: Vec<Rc<Mask>>,
    /// Only responses are searched for these.
    nested: Vec<Rc<Mask>>,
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
        let masks = Mask::all_for(value.reveal(), placeholder.as_bytes());
        let mut nested = Mask::all_nested(value.reveal(), placeholder.as_bytes());
        nested.extend(Mask::all_in_base32(value.reveal(), placeholder.as_bytes()));
        Self {
            container: container.into(),
            grant,
            placeholder,
            masks: masks.into_iter().map(Rc::new).collect(),
            nested: nested.into_iter().map(Rc::new).collect(),
        }
    }

    pub fn masks(&self) -> impl Iterator<Item = Rc<Mask>> {
        self.masks.iter().chain(&self.nested).cloned()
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
            let count = |form: &Rc<Mask>| {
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
        self.tail = self.tail[self.tail.len().saturating_sub(longest)..].into();
        true
    }
}
