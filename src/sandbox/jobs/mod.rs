//! The commands of a lasting sandbox, and the jobs that outlive their callers.
//!
//! ```text
//!  exec --starts--> keeper (jailed) === a session === the job
//!                      '--writes--> the job's folder <--reads-- jobs, logs, wait, kill
//! ```
//!
//! Only the keeper talks to the sandbox. Everything else works from the files, and so also while the sandbox is stopped.

mod exec;
mod folder;
mod format;
mod handle;
mod keeper;
mod ring;

pub use folder::Jobs;
pub use format::Kind;
pub use handle::{Handle, Row};
pub use keeper::KeepJob;
