//! Stockade under Docker 28.

pub mod docker;
#[path = "docker/real_work.rs"]
mod real_work;
pub mod rig;

const RELEASE: &str = "28";
