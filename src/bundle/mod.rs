//! Reads and validates `config.json`, and the files that `exec` and `update` take.

mod path;
mod process;
mod resources;
mod seccomp;
mod spec;

pub use path::ContainerPath;
pub use process::*;
pub use resources::*;
pub use seccomp::*;
pub use spec::*;
