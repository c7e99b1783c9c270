//! State format 1. The audit log, the evidence and the guests' protocols borrow the parts that they share.
//!
//! Every later release must open it. A new field needs `#[serde(default)]`, and any other change needs
//! a new number and a migration. A spec is stored as the OCI specification spells it, and the policy's
//! tables under their keys.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use base::mirror::{Mirror, mirror};
use base::process;
use bundle::{Binding, Spec};
use egress::secret::Secret;
use egress::{Egress, LocalRule};
use linux::enforce::{cgroup, resctrl};
use policy::{BackendKind, GatewaySettings, MicrovmSettings, Rules, RunscSettings, Tier};
use sys::seccomp::Instruction;

pub const VERSION: u32 = 1;

/// What made a container. A sandbox of either kind dies with its maker, and nothing else touches its root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An engine, or whoever else called `create` or `run` with a bundle.
    #[default]
    Bundle,
    /// `do` or `doctor`, for one command.
    OneCommand,
    /// A supervisor, which also keeps its time.
    Supervised,
    /// It runs nothing, and holds a guest for a container to come.
    Spare,
}

impl Kind {
    pub fn is_sandbox(self) -> bool {
        matches!(self, Self::OneCommand | Self::Supervised)
    }
}

/// What backs the changes to a sandbox's root, where gVisor keeps them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    /// The storage that the root itself is on.
    BesideRoot,
    /// The host's disk, for at most this many bytes.
    Bounded(u64),
}

/// A sandbox's root in two parts, which gVisor lays over each other beneath its [`Layer`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packed {
    /// The image, in EROFS.
    pub file: PathBuf,
    /// A folder with what Stockade has added to it.
    pub additions: PathBuf,
}

/// `state.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct State<'a> {
    pub format: u32,
    pub id: String,
    pub bundle: PathBuf,
    pub created: SystemTime,
    pub spec: Cow<'a, Spec>,
    pub decision: Decision,
    pub layers: Layers,
    pub cgroup: Cgroup,
    pub resctrl: Option<Resctrl>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway_cgroup: Option<Cgroup>,
    pub options: Options,
    pub audit_log: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Options {
    pub no_pivot: bool,
    pub no_new_keyring: bool,
    /// It dies with the command that made it.
    pub throw_away: bool,
    pub kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<Layer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packed: Option<Packed>,
}

mirror! {
    Decision for policy::Decision {
        choice: Choice, rules: Option<Rules> [then landlock: bool], adds_passwd_entry: bool,
        runsc: RunscSettings, microvm: MicrovmSettings, policy_path: PathBuf,
        changes: Changes, relaxations: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")] egress: Option<Filtered>,
        #[serde(default, skip_serializing_if = "Option::is_none")] local: Option<LocalRule>,
        #[serde(default, skip_serializing_if = "Option::is_none")] guest_limits: Option<Limits>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] watches_memory: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")] warnings: Vec<String>,
        #[serde(default, skip_serializing_if = "Ids::is_default")] ids: Ids,
        #[serde(default, skip_serializing_if = "Option::is_none")] secrets: Option<Vec<Secret>>,
    }
    Choice for policy::Choice {
        tier: Tier, tier_source: String, backend: BackendKind, backend_source: String,
        #[serde(rename = "sandbox")] guest_owner: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")] raised_from: Option<Tier>,
        #[serde(default, skip_serializing_if = "Option::is_none")] profile: Option<String>,
    }
    Filtered for policy::Filtered { rules: Egress, gateway: GatewaySettings, from_node: bool }
    #[derive(Default, PartialEq)]
    Ids for policy::Ids {
        range: Option<(u32, u32)>,
        first: Option<u32>,
        views: BTreeMap<usize, policy::View>,
        forbids_set_id: bool,
    }
    Limits for Binding { pids: Option<u64>, memory: Option<u64>, swap: Option<u64>, cpus: Option<f64> }
    Change for policy::Change { field: String, change: String, reason: String }
    Layers for policy::Layers { landlock: bool, filter: Option<Filter>, strict: bool }
    Filter for seccomp::Filter {
        program: Program, flags: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")] listener: Option<Listener>,
    }
    Listener for seccomp::Listener { path: String, metadata: String }
    Cgroup for cgroup::Cgroup {
        hierarchies: Vec<Hierarchy>, mark: String, rootless: bool, scope: Option<Scope>,
    }
    Hierarchy for cgroup::Hierarchy { name: String, v2: bool, path: PathBuf }
    Scope for cgroup::Scope { unit: String, slice: String, user: bool, annotated: BTreeMap<String, String> }
    Resctrl for resctrl::Group { class: PathBuf, shared: bool, monitor: Option<PathBuf> }
    ProcessId for process::ProcessId { pid: i32, start_time: u64, boot: String }
}

impl Ids {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes(Vec<Change>);

impl Mirror<policy::Changes> for Changes {
    fn of(inner: &policy::Changes) -> Self {
        Self(Mirror::of(&inner.0))
    }
    fn back(self) -> policy::Changes {
        policy::Changes(self.0.back())
    }
}

/// A seccomp program as one string, with 16 hexadecimal digits for each instruction.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Program(Vec<Instruction>);

impl Mirror<Vec<Instruction>> for Program {
    fn of(inner: &Vec<Instruction>) -> Self {
        Self(inner.clone())
    }
    fn back(self) -> Vec<Instruction> {
        self.0
    }
}

impl Serialize for Program {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut text = String::with_capacity(16 * self.0.len());
        for &Instruction { code, jt, jf, k } in &self.0 {
            let bits =
                u64::from(code) << 48 | u64::from(jt) << 40 | u64::from(jf) << 32 | u64::from(k);
            let digit = |place: u32| b"0123456789abcdef"[(bits >> (4 * place)) as usize & 15];
            text.extend((0..16).rev().map(digit).map(char::from));
        }
        out.serialize_str(&text)
    }
}

impl TryFrom<String> for Program {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let instruction = |start: usize| {
            let bits = u64::from_str_radix(text.get(start..start + 16)?, 16).ok()?;
            let code = (bits >> 48) as u16;
            let jt = (bits >> 40) as u8;
            let jf = (bits >> 32) as u8;
            let k = bits as u32;
            Some(Instruction { code, jt, jf, k })
        };
        let program: Option<_> = (0..text.len()).step_by(16).map(instruction).collect();
        program
            .map(Self)
            .ok_or("the stored seccomp program is damaged")
    }
}

#[test]
fn a_stored_filter_reads_back_and_a_damaged_one_does_not() {
    let mut filter = seccomp::Filter::compile(&[seccomp::Profile::standard().unwrap()]).unwrap();
    filter.listener.get_or_insert_default().path = "/agent".into();
    let stored = serde_json::to_string(&Filter::of(&filter)).unwrap();
    assert_eq!(
        serde_json::from_str::<Filter>(&stored).unwrap().back(),
        filter
    );
    assert!(stored.contains(r#""listener":{"path":"/agent""#));
    let read = |program: &str| serde_json::from_value::<Program>(program.into());
    let (code, jt, jf, k) = (0x15, 1, 2, 3);
    assert_eq!(
        read("0015010200000003").unwrap().0,
        [Instruction { code, jt, jf, k }]
    );
    assert!(read("001501020000000").is_err());
    assert!(read("001501020000000é").is_err());
}
