//! `sandbox.json`, `kept.json` and `pool.json`. A later release reads them, so a new field needs a default.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use base::error::Result;
use base::mirror::{Mirror, as_they_are, mirror};
use base::process::{ProcessId, Running};
use bundle::ContainerPath;
use egress::Rule;
use egress::secret::{Grant, Seed};
use files::image::{Beneath, Pull};
use policy::{BackendKind, Tier};
use runtime::store::format::ProcessId as StoredProcess;

/// Of `sandbox.json`. In version 1 the sandbox's parent has no socket, and its init speaks another protocol.
pub const SANDBOX_VERSION: u32 = 2;
pub const POOL_VERSION: u32 = 1;
pub const KEPT_VERSION: u32 = 1;

/// `sandbox.json`: a sandbox that runs.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub version: u32,
    pub id: String,
    /// Its id, unless a claim has given it another.
    pub name: String,
    pub image: Option<String>,
    /// What its root is on, in words.
    pub disk: Option<String>,
    /// After this it is deleted. With none, it is stopped after the usual time.
    pub idle_timeout: Option<Duration>,
    pub ports: Vec<Port>,
    /// Until it is claimed: its pool, and a digest of the policy that it was made under.
    pub pool: Option<(String, u64)>,
    #[serde(rename = "watcher")]
    pub supervisor: Option<StoredProcess>,
    /// It ends with this process.
    pub owner: Option<StoredProcess>,
    /// What commands get, beside what its init has.
    pub user: (u32, u32),
    pub groups: Vec<u32>,
    pub env: Vec<OsString>,
    pub cwd: Option<OsString>,
    /// It runs only so that its files can be read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_read_only: bool,
}

impl Description {
    pub fn new(id: &str) -> Self {
        Self {
            version: SANDBOX_VERSION,
            id: id.into(),
            name: id.into(),
            ..Self::default()
        }
    }

    pub fn tie_to(&mut self, owner: nix::unistd::Pid) -> Result<()> {
        self.owner = Some(Mirror::of(&ProcessId::of(owner)?));
        Ok(())
    }
}

/// `kept.json`: all that it takes to start a sandbox again, beside its layers and its own files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub version: u32,
    pub handler: Handler,
    pub policy_file: Option<OsString>,
    pub systemd_cgroup: bool,
    pub rootless: Option<bool>,
    /// The policy that it was made under, or `None` for the default one.
    pub policy: Option<String>,
    /// With a placeholder for each secret's value.
    pub options: Options,
    /// The name and the placeholder of each secret whose value its caller gave.
    pub placeholders: Vec<(String, String)>,
    /// With the same one it gets the same placeholders, so what it has written down still works.
    pub seed: Seed,
    pub origin: Origin,
    pub ports: Vec<Port>,
    /// Those of the host's that were asked for by number. Another may move if it is taken.
    pub fixed_ports: Vec<u16>,
    pub idle_timeout: Option<Duration>,
    pub owner: Option<StoredProcess>,
    /// When it, or the first of its ancestors, was made.
    pub born: SystemTime,
    /// The end of its `max_lifetime`.
    pub deadline: Option<SystemTime>,
    /// What it had when it last started.
    pub shown: Option<Shown>,
}

/// What a sandbox has of its image, which may be gone by now.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub config: Option<String>,
    pub beneath: Option<Beneath>,
    /// How many of the sandbox's layers are the image's, and their size.
    pub layers: usize,
    pub size: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Shown {
    pub tier: Tier,
    pub backend: BackendKind,
    pub profile: Option<String>,
    pub root: Option<String>,
    pub workdir: String,
}

/// The process, while it lives.
pub(crate) fn find(process: &Option<StoredProcess>) -> Result<Option<Running>> {
    let identity = |it: &StoredProcess| ProcessId {
        pid: it.pid,
        start_time: it.start_time,
        boot: it.boot.clone(),
    };
    process.as_ref().map_or(Ok(None), |it| identity(it).find())
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Port {
    pub host: u16,
    pub sandbox: u16,
}

/// `pool.json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pool {
    pub version: u32,
    pub name: String,
    pub size: u32,
    pub handler: Handler,
    #[serde(rename = "request")]
    pub options: Options,
    pub idle_timeout: Option<Duration>,
}

/// What a sandbox has as its root.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Base {
    /// Nothing but its init.
    #[default]
    Empty,
    HostPrograms,
    Folder(PathBuf),
    Image(String),
}

as_they_are! { Base }

fn is_usual(pull: &Pull) -> bool {
    *pull == Pull::default()
}

mirror! {
    Options for crate::Options {
        base: Base,
        volumes: Vec<Volume>,
        workspace: Option<Volume>,
        env: Vec<OsString>,
        workdir: Option<ContainerPath>,
        memory: Option<u64>,
        pids: Option<u32>,
        cpus: Option<f64>,
        allow: Option<Vec<Rule>>,
        disk: Option<u64>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] fast_root: bool,
        #[serde(default)] is_throwaway: bool,
        #[serde(default, skip_serializing_if = "is_usual")] pull: Pull,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] wants_root: bool,
        #[serde(default)] secrets: Vec<Grant>,
    }
    Volume for crate::Volume {
        source: String, destination: ContainerPath, read_only: bool, #[serde(default)] nolock: bool,
    }
    Handler for policy::Handler { name: String, tiers: Vec<String>, backends: Vec<String>, profiles: Vec<String> }
}
