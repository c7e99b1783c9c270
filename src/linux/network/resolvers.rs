//! Which resolvers are the operator's. Whoever picks the resolver decides where an allowed name leads.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::dns;
use crate::enforce::namespaces::inode_of;
use base::error::{Context, Result, unless};
use base::input::{self, MIB};
use bundle::NamespaceKind;
use egress::Name;

/// The second file names the servers that systemd-resolved asks. Engines give containers those in the place of its stub.
pub const NODE_FILES: [&str; 2] = [dns::RESOLV_CONF, "/run/systemd/resolve/resolv.conf"];

const PODMAN_NETWORKS: &str = "/run/containers/networks/aardvark-dns";

/// What a `resolv.conf` says.
#[derive(Debug, Default, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<IpAddr>,
    pub search: Vec<Name>,
    /// The servers that `--dns` has given to Docker's resolver, as Docker notes them in a comment.
    pub overrides: Vec<IpAddr>,
}

impl ResolvConf {
    pub fn parse(text: &str) -> Self {
        let mut found = Self::default();
        let overrides =
            |line: &str| line.starts_with("# Overrides:") && line.contains("nameservers");
        let is_overridden = text.lines().any(overrides);
        for line in text.lines() {
            let mut words = line.split_whitespace();
            match words.next() {
                Some("nameserver") => found.servers.extend(words.take(1).flat_map(addresses)),
                Some("search" | "domain") => found.search = words.flat_map(Name::parse).collect(),
                Some("#") if is_overridden && words.next() == Some("ExtServers:") => {
                    found.overrides.extend(words.flat_map(addresses))
                }
                _ => {}
            }
        }
        found
    }
}

/// All that reads as an address in a text.
fn addresses(text: &str) -> impl Iterator<Item = IpAddr> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !".:".contains(c))
        .flat_map(str::parse)
}

pub fn of_node() -> Result<Vec<IpAddr>> {
    let mut servers = Vec::new();
    for file in NODE_FILES {
        let text = unless(&[libc::ENOENT], input::read_regular(Path::new(file), MIB))?;
        servers.extend(ResolvConf::parse(&text.unwrap_or_default()).servers);
    }
    Ok(servers)
}

/// Whether something in the caller's network namespace listens at the address of Docker's resolver. Ask
/// before a workload has run there, because the workload could listen there too.
pub fn has_dockers() -> Result<bool> {
    let sockets = std::fs::read_to_string("/proc/thread-self/net/udp")
        .context("list the network's sockets")?;
    let address = format!("{:08X}:", u32::from_ne_bytes(dns::RESOLVER.ip().octets()));
    let mut bound = sockets.lines().flat_map(|it| it.split_whitespace().nth(1));
    Ok(bound.any(|it| it.starts_with(&address)))
}

/// The resolvers that podman has started, and for a pod the cluster's. They are slow to find.
pub fn of_engines(is_pod: bool) -> Vec<IpAddr> {
    let search = |folder, servers_of: fn(&Path) -> Option<Vec<IpAddr>>| {
        let paths = input::list(folder).into_iter().flatten();
        paths.filter_map(move |it| servers_of(&it)).flatten()
    };
    let clusters = is_pod.then(|| search("/proc", of_kubelet));
    let podmans = search(PODMAN_NETWORKS, of_podman);
    podmans.chain(clusters.into_iter().flatten()).collect()
}

/// Each of podman's networks has a file, which starts with the addresses at which its resolver listens.
fn of_podman(file: &Path) -> Option<Vec<IpAddr>> {
    let text = input::read_regular(file, MIB).ok()?;
    Some(addresses(text.split_whitespace().next()?).collect())
}

/// The cluster DNS of the process whose folder in `/proc` this is, if it is a kubelet that runs as root beside
/// Stockade. No workload can pose as one.
fn of_kubelet(folder: &Path) -> Option<Vec<IpAddr>> {
    let pid: u32 = folder.file_name()?.to_str()?.parse().ok()?;
    let is_kubelet = std::fs::read(folder.join("comm")).ok()? == b"kubelet\n"
        && folder.metadata().ok()?.uid() == 0
        && inode_of(pid, NamespaceKind::Pid) == inode_of("self", NamespaceKind::Pid);
    is_kubelet.then_some(())?;
    let line = std::fs::read_to_string(folder.join("cmdline")).ok()?;
    let words = Vec::from_iter(line.split(['\0', '=']));
    let flag = |name| Some(words.windows(2).rfind(|pair| pair[0] == name)?[1]);
    if let Some(list) = flag("--cluster-dns") {
        return Some(addresses(list).collect());
    }
    let file = flag("--config")?;
    let base = folder.join(if file.starts_with('/') { "root" } else { "cwd" });
    let config = input::read_regular(&base.join(file.trim_start_matches('/')), MIB);
    Some(cluster_dns(&config.ok()?))
}

/// The value of `clusterDNS` in the kubelet's YAML or JSON: the addresses up to the next other word.
fn cluster_dns(config: &str) -> Vec<IpAddr> {
    let text = Vec::from_iter(config.lines().filter_map(|line| line.split('#').next())).join("\n");
    let (_, after) = text.split_once("clusterDNS").unwrap_or_default();
    let after = after.trim_start_matches(['"', ':']);
    let words = after.split(|c: char| c.is_whitespace() || "\"',[]-".contains(c));
    words
        .filter(|it| !it.is_empty() && *it != ":")
        .map_while(|it| it.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_dns_is_found_in_each_layout_and_nothing_after_it() {
        for config in [
            "# clusterDNS: [10.9.9.9]\nclusterDNS:\n- 10.96.0.10 # first\n- 'fd00::a'\naddress: 10.0.0.1",
            "clusterDNS: [10.96.0.10, \"fd00::a\"]\naddress: 10.0.0.1",
            r#"{"clusterDNS": ["10.96.0.10","fd00::a"], "address": "10.0.0.1"}"#,
        ] {
            let expected = Vec::from_iter(addresses("10.96.0.10 fd00::a"));
            assert_eq!(cluster_dns(config), expected, "{config}");
        }
        assert!(cluster_dns("address: 10.0.0.1").is_empty());
    }

    #[test]
    fn dockers_outer_servers_count_only_where_the_caller_chose_them() {
        let text = "nameserver 127.0.0.11\nsearch A.test.\n# ExtServers: [10.0.0.2 10.0.0.3]\n# Overrides: [";
        assert!(ResolvConf::parse(text).overrides.is_empty());
        let chosen = ResolvConf::parse(&format!("{text}nameservers]"));
        assert_eq!(chosen.servers.len(), 1);
        assert_eq!(chosen.search[0].as_str(), "a.test");
        assert_eq!(chosen.overrides.len(), 2);
    }
}
