//! Sandboxes whose files and processes last from one command to the next, and pools of them.
//!
//! ```text
//!  host                                                    | sandbox
//!  exec, put, get --- relay === the init's streams =========== init --- session --- command
//!  a published port -'  '--- watcher: its mounts, its clock |
//! ```
//!
//! There is no daemon. Each has a watcher, with which it dies, and the next command removes what a killed
//! watcher leaves.

mod client;
mod command;
mod files;
mod home;
pub mod pool;
mod publish;
mod report;
mod room;
#[cfg(test)]
mod tests;
mod watcher;

pub use client::Sandbox;
pub use command::Invocation;
pub use home::{Description, Home, Port, list, sweep};
pub use report::{Ending, Report};
pub use watcher::create;
