//! The record of what the policy decided. `explain`, the audit log and `verify` all read it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::{Choice, GatewaySettings, MicrovmSettings, Rules, RunscSettings};
use bundle::{Binding, Spec};
use egress::secret::Secret;
use egress::{Egress, LocalRule};
use seccomp::Filter;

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

impl Changes {
    pub fn add(&mut self, field: &str, change: impl fmt::Display, reason: impl fmt::Display) {
        let (change, reason) = (change.to_string(), reason.to_string());
        self.0.push(Change {
            field: field.into(),
            change,
            reason,
        });
    }
}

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
    /// With `Some`, even of none, its clients trust its gateway.
    pub secrets: Option<Vec<Secret>>,
    pub ids: Ids,
    pub runsc: RunscSettings,
    pub microvm: MicrovmSettings,
    pub policy_path: PathBuf,
    pub changes: Changes,
    pub relaxations: Vec<String>,
    /// The limits of the guest that it joins, if those bind it and its own do not.
    pub guest_limits: Option<Binding>,
    /// What it gets that its caller would not expect.
    pub warnings: Vec<String>,
}

impl Decision {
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
}

impl Confined {
    /// What the policy made earlier, as it comes back from the state folder.
    pub fn from_record(spec: Spec, decision: Decision, layers: Layers) -> Self {
        Self {
            spec,
            decision,
            layers,
        }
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
    /// The container's `actor` has the files of the host's `owner`. Its other ids have none, or are stored in the
    /// reserved range.
    Owner {
        owner: (u32, u32),
        actor: (u32, u32),
        stores_others: bool,
    },
}
