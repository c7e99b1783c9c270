//! A fork inherits its maker's memory. One that goes on to read what a workload sends must hold no secret.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Mutex, PoisonError};

use crate::error::{Context, Result};
use sys::memory::{self, PIECE};

/// Pieces are looked for, since a freed copy has lost its start, and one in JSON may have escapes.
static PIECES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// The set stays in the helper, so it must not give the pieces back.
fn hash(piece: u128) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(piece)
}

/// From now on, no helper takes this text into its jail.
pub fn keep_from_jails(text: &[u8]) {
    let pieces = text
        .windows(PIECE)
        .map(|piece| hash(piece.iter().fold(0, |all, &it| all << 8 | u128::from(it))));
    PIECES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .extend(pieces);
}

pub(super) fn all() -> Result<()> {
    let pieces = PIECES.lock().unwrap_or_else(PoisonError::into_inner);
    if pieces.is_empty() {
        return Ok(());
    }
    memory::blot_out(|it| pieces.contains(&hash(it))).context("forget the secrets")
}
