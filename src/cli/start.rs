//! `stockade start`.

use super::Global;
use crate::container;
use crate::error::Result;

pub fn run(id: &str, global: &Global) -> Result<u8> {
    container::start(&global.store()?, id).map(|()| 0)
}
