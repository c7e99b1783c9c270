//! The mechanisms of the kernel, and facts about the machine. Nothing here knows of a tier.

pub mod enforce;
pub mod hooks;
pub mod host;
pub mod network;
