//! Reads and validates `config.json`, and the files that `exec` and `update` take.
//!
//! These types are the OCI specification's own. What comes out is bounded in size, holds no NUL and has
//! absolute host paths, but it is still the workload's word: only the policy makes it fit to run.

/// Declares objects of the specification. As in runc, an absent field has its zero value and an
/// unknown field is ignored.
macro_rules! objects {
    ($($object:item)+) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $object
    )+};
}

mod json;
pub mod lease;
mod load;
mod path;
mod pod;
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
pub use unified::{Binding, OVERRIDING_KEYS, SWAP_KEY};

/// The version of the OCI runtime specification that Stockade implements.
pub const OCI_VERSION: &str = "1.3.0";

base::as_they_are! { ContainerPath }
