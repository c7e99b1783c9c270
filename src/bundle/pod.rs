//! What containerd and CRI-O say of a container's pod. A pod's author may be able to forge it.

use super::{NamespaceKind, Spec};

const CRIO_POD: &str = "io.kubernetes.cri-o.SandboxID";
const CRIO_SIZE: [&str; 2] = [
    "pod-linux-resources.crio.io",
    "io.kubernetes.cri-o.PodLinuxResources",
];

/// The sum of the limits of a pod's containers, under the names that the CRI gives them.
#[derive(serde::Deserialize)]
pub struct PodSize {
    pub memory_limit_in_bytes: Option<i64>,
    pub cpu_quota: Option<i64>,
    pub cpu_period: Option<i64>,
    pub cpu_shares: Option<i64>,
}

impl Spec {
    /// The id of its pod's placeholder. Under CRI-O there may be no such container.
    pub fn pod_id(&self) -> Option<&str> {
        self.pinned_pod()
            .or(self.annotation("io.kubernetes.cri.sandbox-id"))
            .or(self.annotation(CRIO_POD))
    }

    /// The pod's id, if the engine has made the pod's namespaces itself and holds them by mounts, as CRI-O does.
    /// podman uses the same annotation, and names a process.
    pub fn pinned_pod(&self) -> Option<&str> {
        let is_pinned = !self.joined(NamespaceKind::Ipc)?.starts_with("/proc");
        self.annotation(CRIO_POD).filter(|_| is_pinned)
    }

    /// Whether it is a pod's first container, which only holds the pod's namespaces.
    pub fn is_pod_placeholder(&self) -> bool {
        let key = match self.pinned_pod() {
            Some(_) => "io.kubernetes.cri-o.ContainerType",
            None => "io.kubernetes.cri.container-type",
        };
        self.annotation(key) == Some("sandbox")
    }

    pub fn pod_size(&self) -> Option<PodSize> {
        if self.pinned_pod().is_some() {
            let text = CRIO_SIZE.iter().find_map(|key| self.annotation(key))?;
            return serde_json::from_str(text).ok();
        }
        let text = |name| self.annotation(&format!("io.kubernetes.cri.sandbox-{name}"));
        let number = |name| text(name)?.parse().ok();
        self.is_pod_placeholder().then(|| PodSize {
            memory_limit_in_bytes: number("memory"),
            cpu_quota: number("cpu-quota"),
            cpu_period: number("cpu-period"),
            cpu_shares: number("cpu-shares"),
        })
    }
}
