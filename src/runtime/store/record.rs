//! What `create` decided. Later commands work from this alone, and never read `config.json` again.

use std::borrow::Cow;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::format::{self, Kind, Layer, Packed, VERSION};
use base::error::{Context, Result, bail};
use base::mirror::Mirror;
use bundle::{Resources, Spec};
use egress::secret::{Grant, Seed};
use linux::enforce::cgroup::Cgroup;
use linux::enforce::resctrl;
use policy::{Choice, Confined, Decision, Reach};

#[derive(Clone, Debug)]
pub struct Record {
    pub id: String,
    pub bundle: PathBuf,
    pub created: SystemTime,
    pub confined: Confined,
    pub cgroup: Cgroup,
    /// The cgroup for its gateway, which it starts if it is the first container in its network.
    pub gateway_cgroup: Option<Cgroup>,
    pub resctrl: Option<resctrl::Group>,
    pub options: RunOptions,
    /// `None` if the policy turned it off.
    pub audit_log: Option<PathBuf>,
}

/// How a container is to be made, beyond its bundle.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub no_pivot: bool,
    pub no_new_keyring: bool,
    pub kind: Kind,
    /// Present if the sandbox's files end with its guest.
    pub layer: Option<Layer>,
    pub packed: Option<Packed>,
    // The rest matter only to `create`, and are not stored.
    /// Its caller waits to hear from it through `NOTIFY_SOCKET`.
    pub notifies: bool,
    /// `explain` is asking, so nothing will be made.
    pub is_explained: bool,
    /// The root does not exist yet, and is built in the state folder.
    pub builds_root: bool,
    /// In a confined tier, its user gets a passwd entry even if it was never root.
    pub names_user: bool,
    pub actor: Option<(u32, u32)>,
    pub disk: Option<String>,
    /// The folder of the host's that shows through its root.
    pub beneath: Option<PathBuf>,
    /// Where its workspace is mounted. The container sees those files as its own.
    pub workspace: Option<bundle::ContainerPath>,
    /// The paths of the host's that its caller named. They had no link in them, and must have none now.
    pub real_paths: Vec<PathBuf>,
    /// The mount points of the volumes on which the caller has said that no file lock matters.
    pub nolock: Vec<bundle::ContainerPath>,
    pub reach: Reach,
    pub secrets: Vec<Grant>,
    /// A container that is made again with the same seed gets the same placeholders.
    pub seed: Option<Seed>,
    /// The folder of the pool that it is claimed from, whose spare guests it may take.
    pub pool: Option<PathBuf>,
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

    pub fn resources(&self) -> &Resources {
        &self.spec().linux.resources
    }

    /// Whether the container runs in a guest that another container booted.
    pub fn is_member(&self) -> bool {
        self.choice().guest_owner.is_some()
    }

    pub fn max_lifetime(&self) -> Option<Duration> {
        self.decision().rules.as_ref()?.max_lifetime
    }

    /// Puts a process in the container's class of service, if it has one.
    pub fn join_resctrl(&self, pid: nix::unistd::Pid) -> Result<()> {
        self.resctrl.iter().try_for_each(|group| group.join(pid))
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let options = &self.options;
        let state = format::State {
            format: VERSION,
            id: self.id.clone(),
            bundle: self.bundle.clone(),
            created: self.created,
            spec: Cow::Borrowed(self.spec()),
            decision: format::Decision {
                landlock: self.confined.layers().landlock,
                ..Mirror::of(self.decision())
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
                packed: options.packed.clone(),
                layer: options.layer,
            },
            audit_log: self.audit_log.clone(),
        };
        serde_json::to_vec(&state).context("encode the state")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parsed = serde_json::from_slice::<format::State>(bytes);
        let version = match &parsed {
            Ok(state) => Some(state.format),
            Err(_) => Self::format_of(bytes),
        };
        if let Some(newer) = version.filter(|&it| it > VERSION) {
            bail!(
                "its format, {newer}, is newer than this Stockade knows ({VERSION}). Use the release that made it"
            );
        }
        let state = parsed.context("it is damaged")?;
        let decision = state.decision.back();
        let options = state.options;
        // A sandbox from before `kind` was stored always had a guard, as one for a single command has.
        let earlier_kind = options.throw_away.then_some(Kind::OneCommand);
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
                kind: options.kind.or(earlier_kind).unwrap_or_default(),
                layer: options.layer,
                packed: options.packed,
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
