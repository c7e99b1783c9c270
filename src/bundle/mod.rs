//! Reads and validates `config.json`, and the files that `exec` and `update` take.

mod json;
mod load;
mod path;
mod process;
mod resources;
mod seccomp;
mod shape;
mod spec;
mod unified;

pub use load::Bundle;
pub use path::ContainerPath;
pub use process::*;
pub use resources::*;
pub use seccomp::*;
pub use spec::*;
pub use unified::{OVERRIDING_KEYS, SWAP_KEY};

/// The version of the OCI runtime specification that Stockade implements.
pub const OCI_VERSION: &str = "1.3.0";
