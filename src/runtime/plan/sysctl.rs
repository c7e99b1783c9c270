//! Only a sysctl that belongs to one of the container's namespaces may be set.

use base::error::{Context, Result, ensure};
use bundle::{NamespaceKind, Spec};

/// Folders and files beneath `/proc/sys`, and the namespace that each belongs to.
const NAMESPACED: [(&str, NamespaceKind); 12] = [
    ("net/", NamespaceKind::Network),
    ("fs/mqueue/", NamespaceKind::Ipc),
    ("kernel/msgmax", NamespaceKind::Ipc),
    ("kernel/msgmnb", NamespaceKind::Ipc),
    ("kernel/msgmni", NamespaceKind::Ipc),
    ("kernel/sem", NamespaceKind::Ipc),
    ("kernel/shmall", NamespaceKind::Ipc),
    ("kernel/shmmax", NamespaceKind::Ipc),
    ("kernel/shmmni", NamespaceKind::Ipc),
    ("kernel/shm_rmid_forced", NamespaceKind::Ipc),
    ("kernel/domainname", NamespaceKind::Uts),
    ("user/", NamespaceKind::User),
];

pub(super) fn plan(spec: &Spec) -> Result<Vec<(String, String)>> {
    let plan_one = |(key, value): (&String, &String)| {
        ensure!(
            key != "kernel.hostname",
            "sysctl {key:?} is not allowed as it conflicts with the OCI \"hostname\" field"
        );
        let kind = namespace_of(key)?;
        ensure!(
            spec.namespace(kind).is_some(),
            "sysctl {key:?} is not allowed in the host's {kind} namespace"
        );
        Ok((format!("sys/{}", path_of(key)), value.clone()))
    };
    spec.linux.sysctl.iter().map(plan_one).collect()
}

pub fn namespace_of(key: &str) -> Result<NamespaceKind> {
    let path = path_of(key);
    let is_plain = path.split('/').all(|name| !matches!(name, "" | "." | ".."));
    let matches = |known: &str| path == known || (known.ends_with('/') && path.starts_with(known));
    let found = NAMESPACED
        .iter()
        .find(|(known, _)| is_plain && matches(known));
    found
        .map(|&(_, kind)| kind)
        .with_context(|| format!("sysctl {key:?} is not in a separate kernel namespace"))
}

/// As in sysctl.d(5): if the first separator is a dot, dots and slashes change places, so that
/// `net.ipv4.conf.eth0/100.forwarding` names the device `eth0.100`.
fn path_of(key: &str) -> String {
    if key.chars().find(|&c| c == '.' || c == '/') == Some('/') {
        return key.into();
    }
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    key.chars().map(swap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_cannot_leave_its_namespace_s_folder() {
        assert_eq!(
            path_of("net.ipv4.conf.eth0/100.forwarding"),
            "net/ipv4/conf/eth0.100/forwarding"
        );
        assert_eq!(
            namespace_of("net/core/somaxconn").unwrap(),
            NamespaceKind::Network
        );
        for key in [
            "net/../kernel/core_pattern",
            "net.//.kernel.core_pattern",
            "kernel.semx",
            "vm.swappiness",
        ] {
            assert!(namespace_of(key).is_err(), "{key}");
        }
    }
}
