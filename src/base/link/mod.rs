//! Many sessions over one stream, between the host and an init that may be hostile: a microVM's or a sandbox's.
//!
//! ```text
//! frame -> lane -> mux      many sessions, each with its own back-pressure
//! streams, connection       what a mux carries: a process's streams, or a TCP connection
//! channel                   requests and replies on a session's control socket
//! relay, sessions           the host's end, and the init's
//! tunnel, dial              both ends of a published port
//! ```
//!
//! Only the host opens sessions, and only its jailed helpers parse frames.

pub mod channel;
mod connection;
mod dial;
mod frame;
pub mod greeting;
mod lane;
mod mux;
pub mod relay;
pub mod sessions;
mod streams;
#[cfg(test)]
mod tests;
pub mod tunnel;

pub use channel::Channel;
pub use mux::Side;
pub use streams::{Ends, Mux};
