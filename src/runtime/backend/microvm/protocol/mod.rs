//! What the host and the guest say to each other, over a `link` on one virtio-serial port.
//!
//! The host treats the guest as hostile. Only the host makes requests, and no reply holds a path, a pid or a
//! descriptor.

mod message;

pub use message::{Reply, Request, Workload};

/// The name of the serial port.
pub const PORT_NAME: &str = "stockade";
/// The name of the host's export, and where the guest mounts it.
pub const EXPORT_TAG: &str = "shared";
pub const SHARED: &str = "/shared";
