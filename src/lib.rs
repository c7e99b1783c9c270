//! Stockade, an OCI container runtime for code that nobody reviewed.
//!
//! The command line is the interface. This library exports only the entry points.

mod archive;
mod audit;
mod backend;
mod bundle;
mod cli;
mod container;
mod egress;
mod enforce;
mod error;
mod evidence;
mod fd;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod gate;
mod gateway;
mod hooks;
mod host;
mod image;
mod input;
mod link;
mod log;
mod mirror;
mod network;
mod plan;
mod policy;
mod poll;
mod process;
mod pump;
mod sandbox;
mod secret;
mod setup;
mod socket;
mod store;
mod sys;
mod system_folders;
mod text;
mod units;

#[doc(hidden)]
pub use sys::heap::CountedHeap;

/// Runs the command on this process's command line, and returns its exit status.
pub fn main() -> u8 {
    cli::main()
}

/// The entry point of `stockade-gateway`, which only Stockade starts.
#[doc(hidden)]
pub fn gateway_main() -> u8 {
    gateway::main()
}
