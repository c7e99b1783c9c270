//! Only a sysctl that belongs to one of the container's namespaces may be set.

use super::{Joins, Owner};
use base::error::{Result, bail, ensure};
use bundle::NamespaceKind::{self, Ipc, Network, User, Uts};
use bundle::Spec;

/// In every tier. A namespace that is joined by path may be the host's own.
pub(super) fn refuse_hosts_namespaces(spec: &Spec, joins: &Joins) -> Result<()> {
    let is_hosts = |kind| joins.namespaces.get(&kind) == Some(&Owner::Host);
    // `files` refuses a key that belongs to no namespace.
    let is_namespaced = |key: &&String| namespace_of(key).is_ok();
    let mut keys = spec.linux.sysctl.keys().filter(is_namespaced);
    keys.try_for_each(|key| admit(key, is_hosts))
}

/// The file beneath `/proc` for each of the spec's sysctls, and its value.
pub fn files(spec: &Spec) -> Result<Vec<(String, String)>> {
    let file = |(key, value): (&String, &String)| {
        admit(key, |kind| spec.namespace(kind).is_none())?;
        Ok((format!("sys/{}", path_of(key)), value.clone()))
    };
    spec.linux.sysctl.iter().map(file).collect()
}

fn admit(key: &str, is_hosts: impl Fn(NamespaceKind) -> bool) -> Result<()> {
    ensure!(
        key != "kernel.hostname",
        "sysctl {key:?} is not allowed as it conflicts with the OCI \"hostname\" field"
    );
    let kind = namespace_of(key)?;
    ensure!(
        !is_hosts(kind),
        "sysctl {key:?} is not allowed in the host's {kind} namespace"
    );
    Ok(())
}

fn namespace_of(key: &str) -> Result<NamespaceKind> {
    let path = path_of(key);
    let is_plain = path.split('/').all(|name| !matches!(name, "" | "." | ".."));
    let kind = match path.split_once('/').filter(|_| is_plain) {
        Some(("net", _)) => Network,
        Some(("user", _)) => User,
        Some(("fs", rest)) if rest.starts_with("mqueue/") => Ipc,
        Some(("kernel", "msgmax" | "msgmnb" | "msgmni" | "sem")) => Ipc,
        Some(("kernel", "shmall" | "shmmax" | "shmmni" | "shm_rmid_forced")) => Ipc,
        Some(("kernel", "domainname")) => Uts,
        _ => bail!("sysctl {key:?} is not in a separate kernel namespace"),
    };
    Ok(kind)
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

#[test]
fn a_key_cannot_leave_its_namespace_s_folder() {
    let path = path_of("net.ipv4.conf.eth0/100.forwarding");
    assert_eq!(path, "net/ipv4/conf/eth0.100/forwarding");
    let kind = namespace_of("net/core/somaxconn");
    assert_eq!(kind, Ok(Network));
    for key in [
        "net/../kernel/core_pattern",
        "net.//.kernel.core_pattern",
        "kernel.semx",
        "vm.swappiness",
    ] {
        assert!(namespace_of(key).is_err(), "{key}");
    }
}
