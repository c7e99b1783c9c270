//! A secret as the gateway holds it, with the forms in which its value and its placeholder can show.

use std::rc::Rc;

use memchr::memmem;

use crate::inspect::HANDSHAKE;
use crate::state::State;
use egress::secret::deposit::Deposit;
use egress::secret::{Grant, Mask};
use egress::tally::{Misplaced, SecretUse};

#[derive(Clone)]
pub struct Entry {
    container: String,
    pub grant: Grant,
    pub placeholder: String,
    /// From the value to the placeholder: first as they are, and then encoded.
    masks: Vec<Rc<Mask>>,
    /// The forms that only responses are searched for.
    rare: Vec<Rc<Mask>>,
}

impl Entry {
    pub fn new(container: &str, deposit: Deposit) -> Self {
        let (value, placeholder) = (deposit.value.reveal(), deposit.placeholder.as_bytes());
        let shared = |masks: Vec<Mask>| masks.into_iter().map(Rc::new).collect();
        Self {
            container: container.into(),
            masks: shared(Mask::all_for(value, placeholder)),
            rare: shared(Mask::all_rare(value, placeholder)),
            grant: deposit.grant,
            placeholder: deposit.placeholder,
        }
    }

    pub fn masks(&self) -> impl Iterator<Item = Rc<Mask>> {
        self.masks.iter().chain(&self.rare).cloned()
    }

    pub fn value(&self) -> &[u8] {
        &self.masks[0].from
    }

    /// How often the placeholder is in `bytes`, in any form, leaving out those that end within the first `known` bytes.
    pub fn count_placeholders(&self, bytes: &[u8], known: usize) -> u64 {
        let count = |form: &Rc<Mask>| {
            let start = known.saturating_sub(form.to.len() - 1);
            memmem::find_iter(&bytes[start..], &form.to).count() as u64
        };
        self.masks.iter().map(count).sum()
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

/// Counts the placeholders in bytes that go out as they are, however those are cut.
pub struct Watch {
    pub(super) state: &'static State,
    pub(super) vault: Rc<[Entry]>,
    pub(super) host: String,
    pub(super) place: Misplaced,
    /// Enough of the last bytes to hold the start of any placeholder.
    pub(super) tail: Vec<u8>,
}

impl Watch {
    /// Returns false if the connection is TLS, in which there is nothing to see.
    pub fn see(&mut self, bytes: &[u8]) -> bool {
        let known = self.tail.len();
        if known == 0 && self.place == Misplaced::Unencrypted && bytes.first() == Some(&HANDSHAKE) {
            return false;
        }
        self.tail.extend(bytes);
        for entry in self.vault.iter() {
            if let count @ 1.. = entry.count_placeholders(&self.tail, known) {
                let seen = entry.sent_to(&self.host, Some(self.place));
                self.state.record_use(SecretUse { count, ..seen });
            }
        }
        let forms = self.vault.iter().flat_map(|it| &it.masks);
        let longest = forms.map(|it| it.to.len()).max().unwrap_or(0);
        self.tail = self.tail[self.tail.len().saturating_sub(longest)..].into();
        true
    }
}
