//! The settings of `config.json`, by section of the runtime specification.

mod binds;
mod devices;
mod hooks;
mod mounts;
mod namespaces;
mod process;
mod seccomp;
mod users;
