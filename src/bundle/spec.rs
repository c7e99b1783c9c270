//! The types of `config.json`, as in version 1.3 of the OCI runtime specification.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{ContainerPath, Process, Resources, Seccomp};

objects! {
    pub struct Spec {
        pub oci_version: String,
        pub process: Option<Process>,
        pub root: Root,
        pub hostname: String,
        pub domainname: String,
        pub mounts: Vec<Mount>,
        pub hooks: Hooks,
        pub annotations: BTreeMap<String, String>,
        pub linux: Linux,
    }

    pub struct Root {
        /// Absolute once the bundle is loaded.
        pub path: PathBuf,
        pub readonly: bool,
    }

    pub struct Hooks {
        pub prestart: Vec<Hook>,
        pub create_runtime: Vec<Hook>,
        pub create_container: Vec<Hook>,
        pub start_container: Vec<Hook>,
        pub poststart: Vec<Hook>,
        pub poststop: Vec<Hook>,
    }

    pub struct Hook {
        pub path: PathBuf,
        pub args: Vec<String>,
        pub env: Vec<String>,
        /// Seconds.
        pub timeout: Option<i64>,
    }

    pub struct Linux {
        pub uid_mappings: Vec<IdMapping>,
        pub gid_mappings: Vec<IdMapping>,
        pub sysctl: BTreeMap<String, String>,
        pub resources: Resources,
        pub cgroups_path: String,
        pub namespaces: Vec<Namespace>,
        pub devices: Vec<Device>,
        pub net_devices: BTreeMap<String, NetDevice>,
        pub seccomp: Option<Seccomp>,
        pub rootfs_propagation: String,
        pub masked_paths: Vec<ContainerPath>,
        pub readonly_paths: Vec<ContainerPath>,
        pub mount_label: String,
        pub intel_rdt: Option<IntelRdt>,
        pub memory_policy: Option<MemoryPolicy>,
        pub personality: Option<Personality>,
        pub time_offsets: BTreeMap<String, TimeOffset>,
    }

    #[derive(Copy, Eq)]
    pub struct IdMapping {
        #[serde(rename = "containerID")]
        pub container_id: u32,
        #[serde(rename = "hostID")]
        pub host_id: u32,
        pub size: u32,
    }

    pub struct NetDevice {
        pub name: String,
    }

    pub struct IntelRdt {
        #[serde(rename = "closID")]
        pub clos_id: String,
        pub schemata: Vec<String>,
        pub l3_cache_schema: String,
        pub mem_bw_schema: String,
        pub enable_monitoring: bool,
    }

    pub struct MemoryPolicy {
        pub mode: String,
        pub nodes: String,
        pub flags: Vec<String>,
    }

    pub struct Personality {
        pub domain: String,
        pub flags: Vec<String>,
    }

    #[derive(Copy)]
    pub struct TimeOffset {
        pub secs: i64,
        pub nanosecs: u32,
    }
}

impl Spec {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn namespace(&self, kind: NamespaceKind) -> Option<&Namespace> {
        self.linux.namespaces.iter().find(|it| it.kind == kind)
    }

    /// The path of the existing namespace of this kind that the container joins.
    pub fn joined(&self, kind: NamespaceKind) -> Option<&Path> {
        self.namespace(kind)?.joined()
    }

    /// Whether the container gets a new namespace of this kind, rather than an existing one.
    pub fn creates(&self, kind: NamespaceKind) -> bool {
        self.namespace(kind).is_some_and(|it| it.joined().is_none())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub destination: ContainerPath,
    #[serde(default, rename = "type")]
    pub kind: String,
    /// For a bind, an absolute host path once the bundle is loaded.
    #[serde(default)]
    pub source: String,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(default)]
    pub uid_mappings: Vec<IdMapping>,
    #[serde(default)]
    pub gid_mappings: Vec<IdMapping>,
}

impl Mount {
    /// `options` are separated by commas.
    pub fn new(destination: &str, kind: &str, source: &str, options: &str) -> Self {
        Self {
            destination: ContainerPath::new(destination),
            kind: kind.into(),
            source: source.into(),
            options: options.split_terminator(',').map(String::from).collect(),
            ..Self::default()
        }
    }

    /// A new filesystem, such as a tmpfs.
    pub fn of(kind: &str, destination: &str, options: &str) -> Self {
        Self::new(destination, kind, kind, options)
    }

    pub fn has_option(&self, name: &str) -> bool {
        self.options.iter().any(|option| option == name)
    }

    pub fn is_bind(&self) -> bool {
        self.kind == "bind" || self.has_option("bind") || self.has_option("rbind")
    }

    pub fn is_idmapped(&self) -> bool {
        let has_mappings = !self.uid_mappings.is_empty() || !self.gid_mappings.is_empty();
        has_mappings || self.has_option("idmap") || self.has_option("ridmap")
    }

    pub fn is_read_only(&self) -> bool {
        self.is_set("ro", "rw")
    }

    /// Whether the option `on` holds against its opposite. The last of a pair wins, and the
    /// recursive pair is applied after the plain one.
    pub fn is_set(&self, on: &str, off: &str) -> bool {
        let last = |prefix| {
            let names = self.options.iter().filter_map(|it| it.strip_prefix(prefix));
            names.rev().find(|&name| name == on || name == off)
        };
        last("r").or_else(|| last("")) == Some(on)
    }
}

impl Hooks {
    pub fn is_empty(&self) -> bool {
        self.stages().iter().all(|stage| stage.is_empty())
    }

    pub fn stages_mut(&mut self) -> [&mut [Hook]; 6] {
        [
            &mut self.prestart,
            &mut self.create_runtime,
            &mut self.create_container,
            &mut self.start_container,
            &mut self.poststart,
            &mut self.poststop,
        ]
    }

    pub fn stages(&self) -> [&[Hook]; 6] {
        [
            &self.prestart,
            &self.create_runtime,
            &self.create_container,
            &self.start_container,
            &self.poststart,
            &self.poststop,
        ]
    }
}

impl IdMapping {
    pub fn new([container_id, host_id, size]: [u32; 3]) -> Self {
        Self {
            container_id,
            host_id,
            size,
        }
    }

    /// The host's id for a container's id, if one of the ranges holds it.
    pub fn to_host(mappings: &[Self], id: u32) -> Option<u32> {
        mappings.iter().find_map(|range| {
            let offset = id.checked_sub(range.container_id)?;
            (offset < range.size).then(|| range.host_id.checked_add(offset))?
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Namespace {
    #[serde(rename = "type")]
    pub kind: NamespaceKind,
    #[serde(default)]
    pub path: PathBuf,
}

impl Namespace {
    pub fn new(kind: NamespaceKind) -> Self {
        let path = PathBuf::new();
        Self { kind, path }
    }

    /// The path of the existing namespace to join.
    pub fn joined(&self) -> Option<&Path> {
        (!self.path.as_os_str().is_empty()).then_some(&self.path)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NamespaceKind {
    User,
    Mount,
    Pid,
    Network,
    Ipc,
    Uts,
    Cgroup,
    Time,
}

impl NamespaceKind {
    pub const ALL: [Self; 8] = [
        Self::User,
        Self::Mount,
        Self::Pid,
        Self::Network,
        Self::Ipc,
        Self::Uts,
        Self::Cgroup,
        Self::Time,
    ];

    /// Its name in `/proc/PID/ns`.
    pub fn proc_name(self) -> &'static str {
        match self {
            Self::Mount => "mnt",
            Self::Network => "net",
            other => other.name(),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Mount => "mount",
            Self::Pid => "pid",
            Self::Network => "network",
            Self::Ipc => "ipc",
            Self::Uts => "uts",
            Self::Cgroup => "cgroup",
            Self::Time => "time",
        }
    }
}

impl fmt::Display for NamespaceKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub path: ContainerPath,
    /// `c` or `u`, `b`, or `p`.
    #[serde(default, rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub major: u32,
    #[serde(default)]
    pub minor: u32,
    pub file_mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

/// The character devices that every container gets: path, major and minor.
pub const DEFAULT_DEVICES: [(&str, u32, u32); 6] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
];
