//! Stockade, an OCI container runtime for code that nobody reviewed.
//!
//! The command line is the interface. This library exports only its entry point.

#![allow(dead_code, unused_imports, unused_macros)]

mod backend;
mod bundle;
mod enforce;
mod error;
mod gate;
mod hooks;
mod host;
mod input;
mod log;
mod plan;
mod policy;
mod setup;
mod socket;
mod store;
mod sys;
mod units;

/// Runs the command on this process's command line, and returns its exit status.
pub fn main() -> std::process::ExitCode {
    log::error("no command is built yet");
    std::process::ExitCode::FAILURE
}
