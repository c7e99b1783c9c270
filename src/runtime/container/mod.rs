//! The lifecycle of a container, whatever its backend.
//!
//! A resource is recorded before it is made, so `delete` can clean up after a crash at any point. Status
//! is derived from the kernel each time. In a confined tier, nothing runs before its audit line is written.

mod attach;
mod control;
mod covers;
mod create;
mod decide;
mod delete;
mod exec;
mod facts;
mod foreground;
mod gateway;
mod guard;
mod ids;
mod job_control;
mod joins;
mod network;
mod notify;
mod origins;
mod protected;
mod refusal;
pub mod spares;
mod status;
mod trusted_file;
mod volumes;
mod writable;

use std::ffi::OsString;

pub use attach::Attach;
pub use control::{kill, pause, resume, start, update};
pub use create::{Create, Launched, create, launch, run};
pub use decide::{Decided, decide};
pub use delete::{delete, sweep};
pub use exec::{admit, conceal, exec};
pub use foreground::NOT_FORWARDED;
pub use gateway::{Denials, KeeperJob, keeper};
pub use guard::{earlier_courier, is_reclaimed, note as note_reclaim, reclaim, reclaimer};
pub use job_control::JobControl;
pub use network::{examine as examine_network, examine_local as examine_local_rule};
pub use notify::is_awaited;
pub use refusal::is_unreadable;
pub use status::{PROFILE_ANNOTATION, State, Status, status};
pub use trusted_file::fingerprint;

use crate::store::Store;
use policy::Handler;

/// How the runtime was called: the global options.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Runtime {
    pub store: Store,
    pub handler: Handler,
    /// `--policy`. Unlike the default file, it has to exist.
    pub policy_file: Option<OsString>,
    pub systemd_cgroup: bool,
    /// `--rootless`, if it is not left to be detected.
    pub rootless: Option<bool>,
}
