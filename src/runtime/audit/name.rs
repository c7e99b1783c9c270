//! What an engine calls a container: its pod, as the annotations claim, or Docker's name for it.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use base::input::{self, MIB};
use bundle::Spec;

#[derive(Clone, Debug, PartialEq, Serialize, serde::Deserialize)]
pub struct Pod {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: Option<String>,
    pub container: Option<String>,
}

impl Pod {
    pub fn of(spec: &Spec) -> Option<Self> {
        let get = |containerd: &str, cri_o: &str| {
            // CRI-O passes on containerd's keys from the pod's author.
            let key = format!("io.kubernetes.cri.{containerd}");
            let found = spec
                .annotation(&key)
                .filter(|_| spec.pinned_pod().is_none());
            let of_cri_o = || spec.annotation(&format!("io.kubernetes.{cri_o}"));
            found.or_else(of_cri_o).map(String::from)
        };
        Some(Self {
            name: get("sandbox-name", "pod.name")?,
            namespace: get("sandbox-namespace", "pod.namespace"),
            uid: get("sandbox-uid", "pod.uid"),
            container: get("container-name", "container.name"),
        })
    }
}

/// `namespace/pod/container`, as far as those are known.
impl fmt::Display for Pod {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.namespace.iter().chain([&self.name]);
        out.write_str(&Vec::from_iter(parts.chain(&self.container).cloned()).join("/"))
    }
}

/// Docker puts no name in a bundle. It keeps it beside the files that it mounts in the container.
pub fn docker_name(id: &str, spec: &Spec) -> Option<String> {
    let mut folders = spec
        .mounts
        .iter()
        .filter_map(|it| Path::new(&it.source).parent());
    let folder = folders.find(|folder| folder.ends_with(Path::new("containers").join(id)))?;
    let text = input::read_regular(&folder.join("config.v2.json"), 16 * MIB).ok()?;
    let settings: serde_json::Value = text.parse().ok()?;
    Some(settings["Name"].as_str()?.trim_start_matches('/').into())
}
