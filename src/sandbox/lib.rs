//! A sandbox: a container whose bundle is made up on the spot from a [`Request`].
//!
//! It goes through the same policy and backends as any other container, and leaves nothing behind. One for
//! a single command dies with its caller. One that `lasting` makes has a watcher for its parent, and an init,
//! `inside`, that starts each command.

mod disk;
pub mod environment;
mod footing;
pub mod init;
pub mod inside;
pub mod lasting;
mod leftovers;
mod protocol;
mod relay;
mod skeleton;
mod spec;
mod supplied;
mod tree;
mod volume;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use skeleton::Skeleton;
pub use volume::Volume;

use self::footing::{Footing, Terms};
use base::error::Result;
use bundle::{Bundle, ContainerPath, Spec};
use egress::Rule;
use egress::secret::{Grant, Seed};
use linux::host;
use policy::{Policy, Reach};
use runtime::container::{self, Attach, Create, Job, Outcome, Runtime};
use runtime::store::RunOptions;

/// In the state folder.
const ROOT: &str = "rootfs";
const HOSTNAME: &str = "sandbox";

/// On the tmpfs at `/dev`, so that no root filesystem needs a place for it.
pub const INIT: &str = "/dev/init";

/// An id that no other container has.
pub fn new_id(prefix: &str) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("{prefix}-{}-{:08x}", std::process::id(), now.subsec_nanos())
}

pub const USUAL_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// For a sandbox that outlives the command that made it.
pub fn new_name(prefix: &str) -> Result<String> {
    Ok(format!(
        "{prefix}{:08x}",
        u32::from_ne_bytes(host::random()?)
    ))
}

/// The process that made an id with [`new_id`].
fn caller_of(id: &str) -> Option<Pid> {
    let [_, pid, time] = id.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let pid = pid.parse().ok().filter(|&pid| pid > 0 && time.len() == 8)?;
    Some(Pid::from_raw(pid))
}

/// Every Linux has this file, and gVisor has not.
fn is_gvisor() -> bool {
    std::fs::exists("/proc/self/personality").is_ok_and(|it| !it)
}

/// What a sandbox has as its root.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Base {
    /// Nothing but its init.
    #[default]
    Empty,
    HostPrograms,
    Folder(PathBuf),
    Image(String),
}

/// A pool stores it under these names, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub base: Base,
    pub command: Vec<OsString>,
    pub terminal: bool,
    pub volumes: Vec<Volume>,
    pub workspace: Option<Volume>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<OsString>,
    pub workdir: Option<ContainerPath>,
    pub memory: Option<u64>,
    pub pids: Option<u32>,
    pub cpus: Option<f64>,
    /// With none it has only loopback, unless a profile was named.
    pub allow: Option<Vec<Rule>>,
    /// With `Some`, its root is on a disk of its own, of that size or of the usual one.
    pub disk: Option<Option<u64>>,
    #[serde(skip)]
    pub job: Job,
    /// Their values are in `env`. A pool has none.
    #[serde(skip)]
    pub secrets: Vec<Grant>,
    #[serde(skip)]
    pub seed: Option<Seed>,
}

impl Request {
    /// `adjust` may change the bundle before the policy sees it.
    pub fn run(
        &self,
        runtime: &Runtime,
        policy: &Policy,
        id: &str,
        adjust: impl FnOnce(&mut Spec),
    ) -> Result<Outcome> {
        lasting::sweep(&runtime.store);
        let footing = Footing::plain(
            self,
            Terms::of(runtime, policy),
            runtime.store.real_path(id)?.join(ROOT),
        )?;
        let mut spec = self.spec(&footing, false)?;
        adjust(&mut spec);
        self.launch(runtime, policy, id, &footing, spec, Attach::default())
    }

    /// Returns once it has ended, or if it is detached once it has started.
    fn launch(
        &self,
        runtime: &Runtime,
        policy: &Policy,
        id: &str,
        footing: &Footing,
        spec: Spec,
        attach: Attach,
    ) -> Result<Outcome> {
        let unbuilt = footing.skeleton.as_ref().filter(|_| footing.disk.is_none());
        let build = |folder: &Path| {
            unbuilt
                .iter()
                .try_for_each(|it| it.build(&folder.join(ROOT)))
        };
        let request = Create {
            runtime,
            policy,
            id,
            bundle: Bundle {
                spec,
                path: runtime.store.real_path(id)?,
            },
            options: RunOptions {
                dies_with_caller: true,
                reports_exec_failure: true,
                builds_root: unbuilt.is_some(),
                names_user: true,
                workspace: self.workspace.as_ref().map(|it| it.destination.clone()),
                real_paths: self.real_paths(),
                nolock: Vec::from_iter(
                    self.volumes
                        .iter()
                        .filter(|it| it.nolock)
                        .map(|it| it.destination.clone()),
                ),
                reach: self.reach(runtime, policy),
                actor: Some(footing.commands).filter(|&it| it != footing.first),
                disk: footing.disk.clone(),
                secrets: self.secrets.clone(),
                seed: self.seed,
                beneath: match &self.base {
                    Base::Folder(root) if footing.disk.is_some() => Some(root.clone()),
                    _ => None,
                },
                ..RunOptions::default()
            },
            attach,
            furnish: &build,
        };
        container::run(request, false, self.job)
    }

    fn real_paths(&self) -> Vec<PathBuf> {
        let sources = self
            .volumes
            .iter()
            .chain(&self.workspace)
            .map(|it| PathBuf::from(&it.source));
        let root = match &self.base {
            Base::Folder(root) => Some(root.clone()),
            _ => None,
        };
        sources.chain(root).collect()
    }

    fn reach(&self, runtime: &Runtime, policy: &Policy) -> Reach {
        let name = runtime.handler.profile(policy).ok().flatten();
        let profile = name.and_then(|name| policy.profiles.get(&name));
        match &self.allow {
            Some(rules) if !rules.is_empty() => Reach::Only(rules.clone()),
            None if profile.is_some_and(|it| it.offers_list) => Reach::Profile,
            _ => Reach::Loopback,
        }
    }
}
