//! What `create` decided. Later commands work from this alone, and never read `config.json` again.

use std::borrow::Cow;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::format::{self, VERSION};
use base::error::{Context, Result, bail};
use base::mirror::Mirror;
use bundle::Spec;
use egress::secret::{Grant, Seed};
use linux::enforce::cgroup::Cgroup;
use linux::enforce::resctrl;
use policy::{BackendKind, Changes, Choice, Confined, Decision, Reach};

#[derive(Clone, Debug)]
pub struct Record {
    pub id: String,
    pub bundle: PathBuf,
    pub created: SystemTime,
    pub confined: Confined,
    pub cgroup: Cgroup,
    /// Where its gateway goes, should it be the first in its network.
    pub gateway_cgroup: Option<Cgroup>,
    pub resctrl: Option<resctrl::Group>,
    pub options: RunOptions,
    /// `None` if the policy turned it off.
    pub audit_log: Option<PathBuf>,
}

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
}

impl Kind {
    pub fn is_sandbox(self) -> bool {
        self != Self::Bundle
    }
}

/// How a container is to be made, beyond its bundle.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub no_pivot: bool,
    pub no_new_keyring: bool,
    pub kind: Kind,
    // The rest matter only to `create`, and are not stored.
    /// Its caller waits to hear from it through `NOTIFY_SOCKET`.
    pub notifies: bool,
    /// Nothing will be made.
    pub is_explained: bool,
    /// The root does not exist yet, and is built in the state folder.
    pub builds_root: bool,
    /// In a confined tier, its user gets a passwd entry even if it was never root.
    pub names_user: bool,
    pub actor: Option<(u32, u32)>,
    pub disk: Option<String>,
    /// The folder of the host's that shows through its root.
    pub beneath: Option<PathBuf>,
    /// Where the folder is mounted that it is to see as its own.
    pub workspace: Option<bundle::ContainerPath>,
    /// The paths of the host's that its caller named. They had no link in them, and must have none now.
    pub real_paths: Vec<PathBuf>,
    /// Where the volumes are mounted on which, by its caller's word, no file lock matters.
    pub nolock: Vec<bundle::ContainerPath>,
    pub reach: Reach,
    pub secrets: Vec<Grant>,
    /// With the same one, a container that is made again has the same placeholders.
    pub seed: Option<Seed>,
}

impl Record {
    pub fn spec(&self) -> &Spec {
        self.confined.spec()
    }

    pub fn decision(&self) -> &Decision {
        self.confined.decision()
    }

    pub fn choice(&self) -> &Choice {
        &self.decision().choice
    }

    pub fn max_lifetime(&self) -> Option<Duration> {
        self.decision().rules.as_ref()?.max_lifetime
    }

    /// Whether it is a sandbox whose files would end with its guest.
    pub fn has_root_in_guest(&self) -> bool {
        self.decision().runsc.holds_root
            && self.choice().backend == BackendKind::Runsc
            && self.options.kind.is_sandbox()
            && !self.spec().root.readonly
    }

    /// Puts a process in the container's class of service, if it has one.
    pub fn join_resctrl(&self, pid: nix::unistd::Pid) -> Result<()> {
        self.resctrl.iter().try_for_each(|group| group.join(pid))
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let (decision, options) = (self.decision(), &self.options);
        let state = format::State {
            format: VERSION,
            id: self.id.clone(),
            bundle: self.bundle.clone(),
            created: self.created,
            spec: Cow::Borrowed(self.spec()),
            decision: format::Decision {
                choice: Mirror::of(&decision.choice),
                rules: decision.rules.clone(),
                landlock: self.confined.layers().landlock,
                adds_passwd_entry: decision.adds_passwd_entry,
                runsc: decision.runsc.clone(),
                microvm: decision.microvm.clone(),
                policy_path: decision.policy_path.clone(),
                changes: Mirror::of(&decision.changes.0),
                relaxations: decision.relaxations.clone(),
                guest_limits: Mirror::of(&decision.guest_limits),
                warnings: decision.warnings.clone(),
                egress: Mirror::of(&decision.egress),
                local: decision.local.clone(),
                secrets: decision.secrets.clone(),
                ids: (decision.ids != Default::default()).then(|| Mirror::of(&decision.ids)),
            },
            layers: Mirror::of(self.confined.layers()),
            cgroup: Mirror::of(&self.cgroup),
            gateway_cgroup: Mirror::of(&self.gateway_cgroup),
            resctrl: Mirror::of(&self.resctrl),
            options: format::Options {
                no_pivot: options.no_pivot,
                no_new_keyring: options.no_new_keyring,
                throw_away: options.kind.is_sandbox(),
                kind: Some(options.kind),
            },
            audit_log: self.audit_log.clone(),
        };
        serde_json::to_vec(&state).context("encode the state")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parsed = serde_json::from_slice::<format::State>(bytes);
        let version = parsed.as_ref().map(|state| state.format).ok();
        if let Some(newer) = version
            .or_else(|| Self::format_of(bytes))
            .filter(|&it| it > VERSION)
        {
            bail!(
                "its format, {newer}, is newer than this Stockade knows ({VERSION}). Use the release that made it"
            );
        }
        let state = parsed.context("it is damaged")?;
        let (stored, options) = (state.decision, state.options);
        let decision = Decision {
            choice: stored.choice.back(),
            rules: stored.rules,
            adds_passwd_entry: stored.adds_passwd_entry,
            runsc: stored.runsc,
            microvm: stored.microvm,
            policy_path: stored.policy_path,
            changes: Changes(stored.changes.back()),
            relaxations: stored.relaxations,
            guest_limits: stored.guest_limits.back(),
            warnings: stored.warnings,
            egress: stored.egress.back(),
            local: stored.local,
            secrets: stored.secrets,
            ids: stored.ids.map(Mirror::back).unwrap_or_default(),
        };
        Ok(Self {
            id: state.id,
            bundle: state.bundle,
            created: state.created,
            confined: Confined::from_record(state.spec.into_owned(), decision, state.layers.back()),
            cgroup: state.cgroup.back(),
            gateway_cgroup: state.gateway_cgroup.back(),
            resctrl: state.resctrl.back(),
            options: RunOptions {
                no_pivot: options.no_pivot,
                no_new_keyring: options.no_new_keyring,
                // Earlier sandboxes of both kinds had a guard, as one for a command has.
                kind: options
                    .kind
                    .or(options.throw_away.then_some(Kind::OneCommand))
                    .unwrap_or_default(),
                ..RunOptions::default()
            },
            audit_log: state.audit_log,
        })
    }

    /// The format that a record says it has, even if nothing else in it can be understood.
    pub fn format_of(bytes: &[u8]) -> Option<u32> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        Some(serde_json::from_slice::<Head>(bytes).ok()?.format)
    }
}

#[test]
fn nothing_in_a_stored_record_is_lost_in_reading_it() {
    super::stored::assert_nothing_is_lost("**/state.json", |it| {
        Record::parse(it).unwrap().encode().unwrap()
    });
}
