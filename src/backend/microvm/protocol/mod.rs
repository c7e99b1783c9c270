//! What the host and the guest say to each other, over one virtio-serial port.
//!
//! ```text
//! greeting                  once, in both directions
//! frame -> lane -> mux      many sessions, each with its own back-pressure
//! channel -> message        requests and replies on a session's control socket
//! ```
//!
//! The host treats the guest as hostile. Only the host opens sessions and makes requests, and no
//! reply holds a path, a pid or a descriptor.

pub mod channel;
mod frame;
pub mod greeting;
mod lane;
mod message;
mod mux;
#[cfg(test)]
mod tests;

pub use channel::Channel;
pub use message::{Reply, Request, Workload};
pub use mux::{Ends, Mux, Side};

/// The name of the serial port.
pub const PORT_NAME: &str = "stockade";
/// The name of the host's export, and where the guest mounts it.
pub const EXPORT_TAG: &str = "shared";
pub const SHARED: &str = "/shared";
