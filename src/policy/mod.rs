//! Tiers and the policy file. Pure: a spec and facts go in, and a confined spec comes out.
//!
//! To audit a tier, read the table in `rules` and the function `confine`.

mod choice;
mod confine;
mod decision;
mod facts;
mod file;
mod host_access;
mod host_paths;
mod limits;
mod mounts;
mod process;
#[cfg(any(fuzzing, test))]
pub mod promises;
#[cfg(test)]
mod properties;
mod rules;
mod settings;
mod tier;

pub use choice::{Choice, Handler, TIER_ANNOTATION, choose};
pub use confine::confine;
pub use decision::{Change, Changes, Confined, Decision};
pub use facts::{DeviceId, Facts, HostFile, Joins, Owner, Peer};
pub use host_paths::{engine_socket_names, guarded_paths};
pub use mounts::{MASKED_PATHS, READ_ONLY_PATHS};
pub use process::{HOME, home_in};
pub use rules::{LandlockRule, RootUser, Rules, Token};
pub use settings::{Accelerator, AuditLog, DEFAULT_PATH, MicrovmSettings, Policy, RunscSettings};
pub use tier::{BackendKind, Tier};
