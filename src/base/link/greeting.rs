//! The first bytes on the link. Their layout is the same in every release, so that a mismatch of
//! versions is always reported as one.

use crate::error::{Result, ensure};

/// Raised with every change to the frames, the messages or the types that they carry.
pub const VERSION: u32 = 1;

const MAGIC: [u8; 8] = *b"stockade";

pub type Greeting = [u8; 12];

pub fn ours() -> Greeting {
    let mut greeting = Greeting::default();
    greeting[..8].copy_from_slice(&MAGIC);
    greeting[8..].copy_from_slice(&VERSION.to_le_bytes());
    greeting
}

pub fn check(theirs: Greeting, peer: &str) -> Result<()> {
    let [magic @ .., v0, v1, v2, v3] = theirs;
    ensure!(magic == MAGIC, "{peer} is not Stockade");
    let version = u32::from_le_bytes([v0, v1, v2, v3]);
    ensure!(
        version == VERSION,
        "{peer} speaks protocol {version}, and this program speaks {VERSION}"
    );
    Ok(())
}
