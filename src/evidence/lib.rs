//! Evidence that a workload is confined: before it runs, while it runs, and for the node as a whole.
//!
//! `explain` runs the code that `create` runs, `verify` calls verified only what the kernel reports, and
//! `doctor` believes only what a canary was denied. The types that they print are evidence JSON 1.

pub mod doctor;
pub mod explain;
pub mod metrics;
pub mod verify;
pub mod why;

/// Of the JSON that these commands print. Adding a field does not change it.
const VERSION: u32 = 1;
