//! The only `unsafe` code: thin wrappers, each with its safety argument.

pub mod bpf;
pub mod entry;
pub mod executable;
pub mod extents;
pub mod fd;
pub mod heap;
pub mod loop_device;
pub mod mount;
pub mod pidfd;
pub mod process;
pub mod seccomp;
pub mod tap;
pub mod task;
pub mod thread;
