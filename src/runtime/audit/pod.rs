//! Who a container is to Kubernetes, as its annotations claim.

use std::fmt;

use serde::Serialize;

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
            let found = spec
                .annotation(containerd)
                .filter(|_| spec.pinned_pod().is_none());
            found.or_else(|| spec.annotation(cri_o)).map(String::from)
        };
        Some(Self {
            name: get("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name")?,
            namespace: get(
                "io.kubernetes.cri.sandbox-namespace",
                "io.kubernetes.pod.namespace",
            ),
            uid: get("io.kubernetes.cri.sandbox-uid", "io.kubernetes.pod.uid"),
            container: get(
                "io.kubernetes.cri.container-name",
                "io.kubernetes.container.name",
            ),
        })
    }
}

/// `namespace/pod/container`, as far as those are known.
impl fmt::Display for Pod {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.namespace.as_deref(),
            Some(&self.name),
            self.container.as_deref(),
        ];
        out.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("/"))
    }
}
