//! Many sessions over one stream, between the host and an init that may be hostile: a microVM's or a sandbox's.
//!
//! ```text
//! frame -> lane -> mux      many sessions, each with its own back-pressure
//! channel                   requests and replies on a session's control socket
//! relay, sessions           the host's end, and the init's
//! ```
//!
//! Only the host opens sessions, and only its jailed relay parses frames.

pub mod channel;
mod frame;
pub mod greeting;
mod lane;
mod mux;
pub mod relay;
pub mod sessions;
#[cfg(test)]
mod tests;

pub use channel::Channel;
pub use mux::{Ends, Mux, Side};
