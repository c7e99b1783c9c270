//! Facts about this machine and its processes, each found only when it is needed.

mod binary;

mod user;

pub use binary::{own_binary, protect_binary};

pub use user::{in_user_namespace, is_rootless, xdg_folder};
