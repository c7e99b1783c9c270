//! The only `unsafe` code: thin wrappers, each with its safety argument.

#![allow(unsafe_code)]
pub mod bpf;
pub mod pidfd;
pub mod seccomp;
pub mod tap;
