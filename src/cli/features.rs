//! `stockade features`: what this build implements, whether or not this host supports it.

use serde_json::{Value, json};

use bundle::{NamespaceKind, OCI_VERSION};
use linux::enforce::credentials::capability_names;
use runtime::plan::{self, MEMORY_POLICY_FLAGS, MEMORY_POLICY_MODES};

pub fn features() -> Value {
    let enabled = json!({"enabled": true});
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"],
        "mountOptions": plan::option_names(),
        "linux": {
            "namespaces": NamespaceKind::ALL,
            "capabilities": capability_names(u64::MAX),
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": true},
            "seccomp": {
                "enabled": true,
                "actions": seccomp::ACTIONS,
                "operators": seccomp::OPERATORS,
                "archs": seccomp::ARCHITECTURES,
                "knownFlags": seccomp::FLAGS,
                "supportedFlags": seccomp::FLAGS,
            },
            "apparmor": enabled,
            "selinux": enabled,
            "intelRdt": {"enabled": true, "schemata": true, "monitoring": true},
            "memoryPolicy": {
                "modes": MEMORY_POLICY_MODES.map(|(name, _)| name),
                "flags": MEMORY_POLICY_FLAGS.map(|(name, _)| name),
            },
            "mountExtensions": {"idmap": enabled},
            "netDevices": enabled,
        },
        "annotations": {
            "dev.stockade.version": env!("CARGO_PKG_VERSION"),
            "org.opencontainers.runc.checkpoint.enabled": "false",
        },
        "potentiallyUnsafeConfigAnnotations": ["org.systemd.property."],
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_document_has_the_specification_s_shape() {
        let parsed: oci_spec::runtime::Features =
            serde_json::from_value(super::features()).unwrap();
        let options = parsed.mount_options().as_ref().unwrap();
        assert!(options.contains(&"rro".to_owned()));
    }
}
