//! Tiers and the policy file. Pure: a spec and facts go in, and a [`Confined`] comes out.
//!
//! Only this module makes or changes one, and it records each change with its reason. Nothing that a
//! workload controls loosens the result. To audit a tier, read `keys` and the function `confine`.

pub mod abilities;
mod adjust;
mod choice;
mod confine;
mod decision;
mod egress;
mod facts;
mod file;
mod host_access;
mod host_paths;
mod ids;
mod inherit;
pub mod invariants;
mod keys;
mod layers;
mod limits;
mod local;
mod mounts;
mod order;
mod process;
mod profile;
#[cfg(test)]
mod properties;
mod protected;
mod raise;
mod sandbox;
mod secrets;
mod storage;
pub mod sysctl;
mod table;
#[cfg(test)]
mod tests;
mod tier;
mod values;
pub mod volumes;
mod warnings;

pub use choice::{Choice, Handler, TIER_ANNOTATION, choose};
pub use confine::confine;
use decision::Confiner;
pub use decision::{Change, Changes, Confined, Decision, Filtered, Ids, Layers, View};
pub use egress::EGRESS_ANNOTATION;
pub use facts::{DeviceId, Facts, HostFile, Joins, Origin, Owner, Peer, Protected, Reach, Rival};
pub use file::{DEFAULT_PATH, Policy, tables_named};
pub use host_paths::{
    engine_socket_names, guarded_paths, is_in_engines_folder, whole_node_folders,
};
pub use ids::CONTAINED;
pub use keys::*;
pub use layers::Profiles;
pub use mounts::{MASKED_PATHS, NOTIFY_SOCKET, READ_ONLY_PATHS};
pub use process::{HOME, LOW_PORTS, home_in};
pub use profile::Profile;
pub use protected::IN_A_HOME;
pub use sandbox::{Forecast, Storage};
pub use secrets::{TRUST, TRUST_FILES, TRUST_INSIDE, WGET_FILE, out_of_reach};
pub use tier::{BackendKind, Tier};

// A record has these under the names that operators type.
base::as_they_are! { Tier, BackendKind, Rules, GatewaySettings, MicrovmSettings, RunscSettings }
