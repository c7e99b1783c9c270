//! `stockade pause` and `stockade resume`.

use super::Global;
use crate::container;
use crate::error::Result;

pub fn pause(id: &str, global: &Global) -> Result<u8> {
    container::pause(&global.store()?, id).map(|()| 0)
}

pub fn resume(id: &str, global: &Global) -> Result<u8> {
    container::resume(&global.store()?, id).map(|()| 0)
}
