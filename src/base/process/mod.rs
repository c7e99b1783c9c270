//! Stockade's own processes: starting, jailing, talking to, waiting for and reaping them.
//!
//! Every process that Stockade makes is a [`Helper`], declared in the table in [`helpers`], and talks over a
//! [`Channel`]. The maker hears from a new process until that is ready, so a step that fails in the child is the
//! maker's error. A [`Child`] that is dropped is killed and reaped.

mod channel;
mod child;
pub mod descriptors;
mod ending;
mod helper;
pub mod helpers;
mod identity;
mod jail;
pub mod job;
mod signals;
mod starting;

pub use channel::{Channel, fill};
pub use child::{Child, KILLED, exit_status, wait};
pub use ending::{Ending, How};
pub use helper::{Given, Helper, Life, null, release_streams};
pub use identity::{ProcessId, Running};
pub use jail::{TARGET, declare_free_of_secrets, enter_own_users, own_mounts};
pub use job::Job;
pub use signals::{ENDING_SIGNALS, Postponed, Signals, status_after};
pub use starting::Starting;
