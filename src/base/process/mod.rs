//! Stockade's own processes: starting, detaching, jailing, watching and reaping them.
//!
//! Every process that the runtime forks is a [`Helper`], declared in the table in [`helpers`]. The
//! maker must have one thread. It hears from its child until that is ready, so a step that fails in
//! the child is the maker's error. A [`Child`] that is dropped is killed and reaped.

mod channel;
mod child;
pub mod descriptors;
mod forget;
mod helper;
pub mod helpers;
mod identity;
mod jail;
mod signals;

pub use channel::{Channel, Starting};
pub use child::{Child, KILLED, exit_status, wait};
pub use forget::keep_from_jails;
pub use helper::{Given, Helper, Life, release_streams};
pub use identity::{ProcessId, Running};
pub use jail::own_mounts;
pub use signals::{ENDING_SIGNALS, Postponed, Signals, status_after};
