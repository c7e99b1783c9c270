//! Compiles OCI seccomp profiles into one BPF program.
//!
//! ```text
//! profile, file -> decision -> compile -> graph -> filter
//!                     '-> explain
//! ```

mod action;
mod compile;
mod condition;
mod decision;
mod explain;
mod file;
mod filter;
mod graph;
mod profile;
mod syscall;
#[cfg(test)]
mod tests;

pub use action::ACTIONS;
pub use condition::OPERATORS;
pub use explain::explain;
pub use filter::Filter;
pub use profile::{ARCHITECTURES, FLAGS, Listener, Profile};
