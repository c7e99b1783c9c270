//! Stockade under Docker 20.10.

pub mod docker;
pub mod rig;

const RELEASE: &str = "20";
