//! Stockade under containerd 2, with a file of config version 3.

mod containerd;
pub mod rig;

const RELEASE: &str = "2";
