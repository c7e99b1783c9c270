//! A container's confinement in brief, as the audit log and `explain` both give it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use bundle::{NamespaceKind, lease};
use egress::secret::Grant;
use egress::{Egress, LocalRule};
use policy::Confined;

/// A limit that is `None` is not set. They leave out a guest's overhead.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub uid: u32,
    pub gid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_ids: Option<HostIds>,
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
    /// Whether those three are another container's, and bind all in its guest together.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_limits: bool,
    /// Its own memory limit there. The guest's init kills it once it sees more, and no kernel enforces that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watched_memory: Option<u64>,
    /// In seconds.
    pub max_lifetime: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// `None` too where a capability that it keeps could lift the rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_access: Option<LocalRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Grant>,
}

/// The host's ids that stand for the container's, from its root on.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct HostIds {
    /// `None` before `create` has leased them.
    pub first: Option<u32>,
    pub count: u32,
}

impl std::fmt::Display for HostIds {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.first {
            Some(first) => write!(out, "{first} to {}", first + self.count - 1),
            None => write!(out, "{} of its own, leased at create", self.count),
        }
    }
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
    /// `None` for a record that has no process, and so can't run.
    pub fn of(confined: &Confined) -> Option<Self> {
        let (spec, decision) = (confined.spec(), confined.decision());
        let process = spec.process.as_ref()?;
        let own_limits = spec.linux.resources.binding();
        let limits = decision.guest_limits.unwrap_or(own_limits);
        let isolation = |kind| match spec.namespace(kind).map(|namespace| namespace.joined()) {
            Some(Some(_)) => (kind, Isolation::Joined),
            Some(None) => (kind, Isolation::New),
            None => (kind, Isolation::Inherited),
        };
        let mut sets = process.capabilities.clone().unwrap_or_default();
        let capabilities =
            BTreeSet::from_iter(sets.sets_mut().into_iter().flat_map(std::mem::take));
        let caps_processes = decision.choice.backend.caps_processes_with(&capabilities);
        let is_local_rule_firm = decision.way_around_filter().is_none();
        let lifetime = decision.rules.as_ref().and_then(|it| it.max_lifetime);
        Some(Self {
            uid: process.user.uid,
            gid: process.user.gid,
            host_ids: decision.ids.is_leased().then_some(HostIds {
                first: decision.ids.first,
                count: lease::COUNT,
            }),
            capabilities,
            no_new_privs: process.no_new_privileges,
            seccomp: confined.layers().filter.is_some(),
            landlock: confined.layers().landlock,
            namespaces: NamespaceKind::ALL.map(isolation).into(),
            read_only_root: spec.root.readonly,
            pids: limits.pids.filter(|_| caps_processes),
            shares_limits: decision.guest_limits.is_some(),
            memory: limits.memory,
            watched_memory: own_limits.memory.filter(|_| decision.watches_memory),
            egress: decision.egress.as_ref().map(|it| it.rules.clone()),
            local_access: decision.local.clone().filter(|_| is_local_rule_firm),
            secrets: Vec::from_iter(confined.secrets().iter().map(|it| it.grant.clone())),
            cpus: limits.cpus,
            max_lifetime: lifetime.map(|it| it.as_secs_f64()),
        })
    }
}
