//! Many sessions over one stream, between the host and an init that may be hostile: a microVM's or a sandbox's.
//!
//! ```text
//! frame -> lane -> mux      many sessions, each with its own back-pressure
//! streams, connection       what a mux carries: a process's streams, or a TCP connection
//! relay                     the host's end. The `init` crate has the other
//! tunnel, dial              both ends of a published port
//! ```
//!
//! Only the host opens sessions, and only its jailed helpers parse frames.

mod connection;
mod dial;
mod frame;
pub mod greeting;
mod lane;
mod mux;
pub mod relay;
mod streams;
#[cfg(test)]
mod tests;
pub mod tunnel;

pub use mux::Side;
pub use streams::{Ends, Mux};
