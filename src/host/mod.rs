//! Facts about this machine and its processes, each found only when it is needed.

mod binary;
mod process;
mod user;

pub use binary::{own_binary, protect_binary};
pub use process::{ProcessId, Running, exit_status, wait};
pub use user::{in_user_namespace, is_rootless, xdg_folder};
