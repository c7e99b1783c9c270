//! A container's confinement in brief, as the audit log and `explain` both give it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::bundle::{NamespaceKind, Process, Resources};
use crate::store::Record;

/// A limit that is `None` is not set. In a guest, they are all the workload's own.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Layers {
    pub uid: u32,
    pub gid: u32,
    /// Those in any of the five sets.
    pub capabilities: BTreeSet<String>,
    pub no_new_privs: bool,
    pub seccomp: bool,
    pub landlock: bool,
    pub namespaces: BTreeMap<NamespaceKind, Isolation>,
    pub read_only_root: bool,
    pub pids: Option<u64>,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    /// In seconds.
    pub max_lifetime: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    New,
    Joined,
    /// The runtime's own.
    Inherited,
}

impl Layers {
    /// Those of the first process. A record that has none can't run.
    pub fn of(record: &Record) -> Option<Self> {
        Some(Self::of_process(record, record.spec.process.as_ref()?))
    }

    pub fn of_process(record: &Record, process: &Process) -> Self {
        let spec = &record.spec;
        let isolation = |kind| match spec.namespace(kind).map(|namespace| namespace.joined()) {
            Some(Some(_)) => (kind, Isolation::Joined),
            Some(None) => (kind, Isolation::New),
            None => (kind, Isolation::Inherited),
        };
        let sets = process.capabilities.iter().flat_map(|sets| {
            [
                &sets.bounding,
                &sets.effective,
                &sets.permitted,
                &sets.inheritable,
                &sets.ambient,
            ]
        });
        let mut layers = Self {
            uid: process.user.uid,
            gid: process.user.gid,
            capabilities: sets.flatten().cloned().collect(),
            no_new_privs: process.no_new_privileges,
            seccomp: record.layers.filter.is_some(),
            landlock: record.layers.landlock,
            namespaces: NamespaceKind::ALL.map(isolation).into(),
            read_only_root: spec.root.readonly,
            max_lifetime: record.max_lifetime().map(|time| time.as_secs_f64()),
            ..Self::default()
        };
        layers.set_limits(&spec.linux.resources);
        layers
    }

    pub fn set_limits(&mut self, resources: &Resources) {
        let binding = resources.binding();
        (self.pids, self.memory, self.cpus) = (binding.pids, binding.memory, binding.cpus);
    }
}
