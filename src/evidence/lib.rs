//! Evidence that a workload is confined: before it runs, while it runs, and for the node as a whole.
//!
//! `explain` runs the code that `create` runs, `verify` calls verified only what the kernel reports, and
//! `doctor` believes only what a canary was denied. The types that they print are evidence JSON 1.

pub mod doctor;
pub mod explain;
pub mod metrics;
pub mod verify;
pub mod why;

use serde::Serialize;

use policy::{Choice, Handler, Policy};

/// A report as it is printed in JSON, with the version of that format. Adding a field does not change the version.
pub fn versioned(report: impl Serialize) -> impl Serialize {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        report: T,
    }
    Versioned { version: 1, report }
}

/// The name of each handler that an engine should have under `policy`, and its choice unless it is refused.
fn handlers(policy: &Policy) -> Vec<(String, Option<Choice>)> {
    let profiles = Vec::from_iter(policy.profiles.keys().cloned());
    let with_choice = |name: String| {
        let handler = Handler {
            name: name.clone(),
            ..Handler::default()
        };
        (name, handler.choose(policy).ok())
    };
    setup::handler_names(&profiles).map(with_choice).collect()
}
