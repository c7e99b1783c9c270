//! Stockade under containerd 1.6, with a file of config version 2.

mod containerd;
pub mod rig;

const RELEASE: &str = "1";
