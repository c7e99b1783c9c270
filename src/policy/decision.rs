//! The record of what the policy decided. `explain`, the audit log and `verify` all read it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::abilities::OWN_LIMITS;
use super::keys::{GatewaySettings, MicrovmSettings, Rules, RunscSettings};
use super::{BackendKind, Choice, Facts, Policy, Tier};
use base::error::Result;
use bundle::{Binding, IdMapping, NamespaceKind, Spec};
use egress::secret::Secret;
use egress::{Egress, LocalRule};
use seccomp::Filter;

/// The relaxation that an ordinary user's gVisor has.
const ROOTLESS_GVISOR: &str = "the caller is not root: gVisor's kernel runs as the caller and opens the container's files itself, and the workload is its uid 0";

/// One edit to what the caller asked for. It never holds an environment value or an argument.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The field of `config.json`.
    pub field: String,
    pub change: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes(pub Vec<Change>);

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub choice: Choice,
    /// The tier's rules when the container was made. `trusted` has none.
    pub rules: Option<Rules>,
    /// Whether the image's passwd file is covered by a copy that has the tier's user.
    pub adds_passwd_entry: bool,
    /// `None` if it has no list and no denials.
    pub egress: Option<Filtered>,
    /// `None` in `trusted`, for a sandbox with only loopback, and in a record from before 0.2.0.
    pub local: Option<LocalRule>,
    /// `Some`, even of an empty list, means that the container's clients trust its gateway's certificate.
    pub secrets: Option<Vec<Secret>>,
    pub ids: Ids,
    pub runsc: RunscSettings,
    pub microvm: MicrovmSettings,
    pub policy_path: PathBuf,
    pub changes: Changes,
    pub relaxations: Vec<String>,
    /// The limits of the guest that it joins, if those bind it and its own do not.
    pub guest_limits: Option<Binding>,
    /// Whether that guest's init kills it for passing its own memory limit.
    pub watches_memory: bool,
    /// What it gets that its caller would not expect.
    pub warnings: Vec<String>,
}

impl Decision {
    /// The decision before any step has been taken.
    pub(super) fn new(
        choice: Choice,
        rules: Option<&Rules>,
        policy: &Policy,
        facts: &Facts,
    ) -> Self {
        let (tier, backend) = (choice.tier, choice.backend);
        let mut relaxations = policy.relaxations(rules, choice.profile.as_deref(), tier, backend);
        if facts.is_rootless && backend == BackendKind::Runsc {
            relaxations.push(ROOTLESS_GVISOR.into());
        }
        let guest_limits = facts.guest_limits.filter(|_| !backend.can(&OWN_LIMITS));
        Self {
            choice,
            rules: rules.cloned(),
            adds_passwd_entry: false,
            egress: None,
            local: None,
            secrets: None,
            ids: Ids::default(),
            runsc: policy.runsc.clone(),
            microvm: policy.microvm.clone(),
            policy_path: policy.path.clone(),
            changes: Changes::default(),
            relaxations,
            guest_limits,
            watches_memory: guest_limits.is_some(),
            warnings: Vec::new(),
        }
    }

    /// Records a change. `rule` completes the sentence "tier X ...".
    pub(super) fn changed(&mut self, field: &str, change: impl fmt::Display, rule: &str) {
        self.changes.0.push(Change {
            field: field.into(),
            change: change.to_string(),
            reason: format!("tier {} {rule}", self.choice.tier),
        });
    }

    /// The local rule, if the kernel is to enforce it. A sandbox's only way out is its gateway, which does.
    pub fn local_in_kernel(&self) -> Option<&LocalRule> {
        let is_sandbox = self.egress.as_ref().is_some_and(|it| it.from_node);
        self.local.as_ref().filter(|_| !is_sandbox)
    }

    /// A capability that it keeps, with which it could lift the local rule or send past it.
    pub fn way_around_filter(&self) -> Option<&String> {
        self.rules.as_ref()?.way_around_filter(&self.choice)
    }
}

/// The confinement that a spec has no field for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layers {
    /// Whether the workload runs under Landlock, on the host's kernel or on the microVM's.
    pub landlock: bool,
    /// The bundle's profile and the tier's, merged. The spec's own `seccomp` is not looked at.
    pub filter: Option<Filter>,
    /// Follow no link in a host path, and never loosen a flag of a bind's source.
    pub strict: bool,
}

/// A bundle that went through the policy. It can only be read, and nothing else can be planned.
#[derive(Clone, Debug, PartialEq)]
pub struct Confined {
    pub(super) spec: Spec,
    pub(super) decision: Decision,
    pub(super) layers: Layers,
    is_rootless_guest: bool,
}

impl Confined {
    pub(super) fn new(spec: Spec, decision: Decision, layers: Layers, is_rootless: bool) -> Self {
        let maps_only_root =
            |it: &[IdMapping]| matches!(it, [one] if one.container_id == 0 && one.size == 1);
        let is_rootless_guest = is_rootless
            && decision.choice.backend == BackendKind::Runsc
            && spec.creates(NamespaceKind::User)
            && maps_only_root(&spec.linux.uid_mappings)
            && maps_only_root(&spec.linux.gid_mappings);
        Self {
            spec,
            decision,
            layers,
            is_rootless_guest,
        }
    }

    /// What the policy made earlier, as it comes back from the state folder.
    pub fn from_record(spec: Spec, decision: Decision, layers: Layers) -> Self {
        // A record does not say who its caller was, and need not: every release has refused root a user
        // namespace under gVisor, so a container that has one there is an ordinary user's.
        Self::new(spec, decision, layers, true)
    }

    /// Whether it is an ordinary user's gVisor, in a user namespace whose only id is that user.
    pub fn is_rootless_guest(&self) -> bool {
        self.is_rootless_guest
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    pub fn layers(&self) -> &Layers {
        &self.layers
    }
}

/// A network that leads out only through a gateway.
#[derive(Clone, Debug, PartialEq)]
pub struct Filtered {
    pub rules: Egress,
    pub gateway: GatewaySettings,
    /// No engine gives it a network, so its gateway dials from the node's.
    pub from_node: bool,
}

/// Who a container is on the host. The default is: who it is inside.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ids {
    /// The first and the number of the ids that its lease is from.
    pub range: Option<(u32, u32)>,
    /// The host's id for its root, once it has the lease.
    pub first: Option<u32>,
    /// By the index of the mount. Any other bind is shown as it is.
    pub views: BTreeMap<usize, View>,
    pub forbids_set_id: bool,
}

impl Ids {
    pub fn is_leased(&self) -> bool {
        self.range.is_some()
    }
}

/// How the owners of a bind's files are shown. The record stores it under these names.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    /// Each id is stored as the container knows it, as in its image.
    Engine,
    /// The container's user `actor` owns the files of the host's `owner`. With `stores_others`, the container's
    /// other users can own files too, which are stored under the reserved ids.
    Owner {
        owner: (u32, u32),
        actor: (u32, u32),
        stores_others: bool,
    },
}

/// The rules of a confined tier, and the decision that the steps are filling in.
pub(super) struct Confiner<'a> {
    pub tier: Tier,
    pub rules: &'a Rules,
    pub decision: &'a mut Decision,
}

impl<'a> Confiner<'a> {
    pub fn new(rules: &'a Rules, decision: &'a mut Decision) -> Self {
        Self {
            tier: decision.choice.tier,
            rules,
            decision,
        }
    }

    /// Records a change. `rule` completes the sentence "tier X ...".
    pub fn changed(&mut self, field: &str, change: impl fmt::Display, rule: &str) {
        self.decision.changed(field, change, rule);
    }

    /// `why` completes the sentence "tier X ...", and `fix` is a sentence of its own.
    pub fn refuse<T>(&self, why: impl fmt::Display, fix: impl fmt::Display) -> Result<T> {
        self.tier.refuse(why, fix)
    }

    /// Tells the operator where to set a key of this tier.
    pub fn setting(&self, key: &str) -> String {
        let choice = &self.decision.choice;
        let tables = super::tables_named(choice.tiers(), choice.profile.as_deref());
        let path = self.decision.policy_path.display();
        format!("{key} under {tables} in {path}")
    }
}
