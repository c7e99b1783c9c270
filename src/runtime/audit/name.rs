//! Docker's name for a container.

use std::path::Path;

use base::input::{self, MIB};
use bundle::Spec;

/// Docker puts no name in a bundle. It keeps it beside the files that it mounts in the container.
pub fn docker_name(id: &str, spec: &Spec) -> Option<String> {
    let mut folders = spec
        .mounts
        .iter()
        .filter_map(|mount| Path::new(&mount.source).parent());
    let folder = folders.find(|folder| folder.ends_with(Path::new("containers").join(id)))?;
    let settings: serde_json::Value = input::read_regular(&folder.join("config.v2.json"), 16 * MIB)
        .ok()?
        .parse()
        .ok()?;
    Some(settings["Name"].as_str()?.trim_start_matches('/').into())
}
