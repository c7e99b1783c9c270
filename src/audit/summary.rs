//! A container's confinement in brief, as the audit log and `explain` both give it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::bundle::NamespaceKind;
use crate::policy::Confined;

/// A limit that is `None` is not set. In a guest, they are all the workload's own.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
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

impl Summary {
    /// A record that has no process can't run.
    pub fn of(confined: &Confined) -> Option<Self> {
        let (spec, decision) = (confined.spec(), confined.decision());
        let (process, limits) = (spec.process.as_ref()?, spec.linux.resources.binding());
        let isolation = |kind| match spec.namespace(kind).map(|namespace| namespace.joined()) {
            Some(Some(_)) => (kind, Isolation::Joined),
            Some(None) => (kind, Isolation::New),
            None => (kind, Isolation::Inherited),
        };
        let mut sets = process.capabilities.clone().unwrap_or_default();
        Some(Self {
            uid: process.user.uid,
            gid: process.user.gid,
            capabilities: sets
                .sets_mut()
                .into_iter()
                .flat_map(std::mem::take)
                .collect(),
            no_new_privs: process.no_new_privileges,
            seccomp: confined.layers().filter.is_some(),
            landlock: confined.layers().landlock,
            namespaces: NamespaceKind::ALL.map(isolation).into(),
            read_only_root: spec.root.readonly,
            pids: limits.pids,
            memory: limits.memory,
            cpus: limits.cpus,
            max_lifetime: decision
                .rules
                .as_ref()
                .and_then(|it| Some(it.max_lifetime?.as_secs_f64())),
        })
    }
}
