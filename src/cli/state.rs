//! `stockade state`.

use super::{Global, output};
use crate::container::State;
use crate::error::Result;

pub fn run(id: &str, global: &Global) -> Result<u8> {
    output::pretty_json(&State::of(&global.store()?.get(id)?)?).map(|()| 0)
}
