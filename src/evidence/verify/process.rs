//! What `/proc` says about a process.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::unistd::Pid;

use bundle::{IdMapping, NamespaceKind};
use linux::enforce::namespaces::{inode_of, read_map};

pub struct HostProcess {
    pub pid: Pid,
    status: String,
    /// Its `/proc/PID/cgroup`.
    pub cgroups: String,
}

impl HostProcess {
    /// `None` if it has exited.
    pub fn read(pid: Pid) -> Option<Self> {
        let (cgroups, status) = (read(pid, "cgroup")?, read(pid, "status")?);
        let process = Self {
            pid,
            status,
            cgroups,
        };
        // A process can end its first thread and run on in the others.
        let is_dead =
            process.field("State").starts_with(['Z', 'X']) && process.field("Threads") == "1";
        (!is_dead).then_some(process)
    }

    /// The kernel escapes line breaks in the one field that is the workload's own text.
    pub fn field(&self, name: &str) -> &str {
        let mut lines = self.status.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// The distinct ids in a field such as `Uid`, as the host knows them.
    pub fn ids(&self, name: &str) -> BTreeSet<u32> {
        let words = self.field(name).split_whitespace();
        words.flat_map(str::parse).collect()
    }

    /// The capabilities in any of these sets. A set that can't be read counts as full.
    pub fn capabilities(&self, sets: &[&str]) -> u64 {
        let mask = |set: &&str| u64::from_str_radix(self.field(set), 16).unwrap_or(u64::MAX);
        sets.iter().map(mask).fold(0, |all, mask| all | mask)
    }

    pub fn namespace(&self, kind: NamespaceKind) -> Option<u64> {
        inode_of(self.pid, kind)
    }

    pub fn is_in_hosts(&self, kind: NamespaceKind) -> bool {
        self.namespace(kind) == inode_of("self", kind)
    }

    pub fn parent(&self) -> Option<Pid> {
        self.field("PPid").parse().ok().map(Pid::from_raw)
    }

    /// An id of the process's user namespace, as the host knows it. `map` is `uid` or `gid`.
    pub fn host_id(&self, map: &str, id: u32) -> Option<u32> {
        if self.is_in_hosts(NamespaceKind::User) {
            return Some(id);
        }
        IdMapping::to_host(&read_map(self.pid, map).ok()?, id)
    }
}

pub fn read(pid: Pid, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The file name of the process's first argument.
pub fn program(pid: Pid) -> Option<String> {
    let arguments = read(pid, "cmdline")?;
    Some(arguments.split('\0').next()?.rsplit('/').next()?.into())
}

pub fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

/// Indexes of every process on the host. Each is built when first needed, and serves all the containers of a survey.
#[derive(Default)]
pub struct Census {
    by_parent: OnceCell<BTreeMap<Pid, Vec<Pid>>>,
    by_mounts: OnceCell<BTreeMap<u64, Vec<Pid>>>,
}

fn group<K: Ord>(key: impl Fn(Pid) -> Option<K>) -> BTreeMap<K, Vec<Pid>> {
    let mut groups = BTreeMap::<K, Vec<Pid>>::new();
    for (key, pid) in all().filter_map(|pid| Some((key(pid)?, pid))) {
        groups.entry(key).or_default().push(pid);
    }
    groups
}

impl Census {
    /// `top` and all its descendants.
    pub fn family(&self, top: Pid) -> BTreeSet<Pid> {
        let parent = |pid| HostProcess::read(pid)?.parent();
        let children = self.by_parent.get_or_init(|| group(parent));
        let (mut family, mut next) = (BTreeSet::new(), vec![top]);
        while let Some(pid) = next.pop() {
            if family.insert(pid) {
                next.extend(children.get(&pid).into_iter().flatten());
            }
        }
        family
    }

    pub fn in_mount_namespace(&self, inode: u64) -> BTreeSet<Pid> {
        let namespace = |pid| inode_of(pid, NamespaceKind::Mount);
        let groups = self.by_mounts.get_or_init(|| group(namespace));
        groups.get(&inode).into_iter().flatten().copied().collect()
    }
}
