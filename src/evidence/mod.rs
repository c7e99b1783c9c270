//! Evidence that a workload is confined: before it runs, while it runs, and for the node as a whole.

pub mod doctor;
pub mod explain;
pub mod verify;

/// Of the JSON that these commands print. Adding a field does not change it.
const VERSION: u32 = 1;
