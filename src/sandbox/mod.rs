//! A sandbox: a container whose bundle is made up on the spot from a [`Request`].
//!
//! `do` and `doctor` both make theirs here. It goes through the same policy and backends as any
//! other container, dies with the command that made it, and leaves nothing behind.

pub mod environment;
pub mod init;
mod skeleton;
mod spec;
mod volume;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::unistd::Pid;

use skeleton::Skeleton;
pub use volume::Volume;

use crate::bundle::{Bundle, ContainerPath, Spec};
use crate::container::{self, Attach, Create, Job, Outcome, Runtime};
use crate::egress::Rule;
use crate::error::{Context, Result};
use crate::policy::{Policy, Reach};
use crate::store::RunOptions;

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

/// The process that made an id with [`new_id`].
fn caller_of(id: &str) -> Option<Pid> {
    let [_, pid, time] = id.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let pid = pid.parse().ok().filter(|&pid| pid > 0 && time.len() == 8)?;
    Some(Pid::from_raw(pid))
}

/// What a sandbox has as its root.
#[derive(Default)]
pub enum Base {
    /// Nothing but its init.
    #[default]
    Empty,
    HostPrograms,
    Folder(PathBuf),
}

#[derive(Default)]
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
    pub job: Job,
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
        container::sweep(&runtime.store, caller_of);
        // An error here comes up again in the decision itself, which records it.
        let choice = runtime.handler.choose(policy);
        let rules = choice
            .ok()
            .and_then(|choice| choice.table(policy, choice.tier));
        let reach = match &self.allow {
            Some(rules) if !rules.is_empty() => Reach::Only(rules.clone()),
            None if matches!(runtime.handler.profile(policy), Ok(Some(_))) => Reach::Profile,
            _ => Reach::Loopback,
        };
        let path = runtime.store.real_path(id)?;
        let (root, skeleton) = match &self.base {
            Base::Empty => (path.join(ROOT), Some(Skeleton::default())),
            Base::HostPrograms => (path.join(ROOT), Some(Skeleton::survey(&self.volumes)?)),
            Base::Folder(root) => {
                let real = root.canonicalize();
                (
                    real.with_context(|| format!("--rootfs {}", root.display()))?,
                    None,
                )
            }
        };
        let system = skeleton.iter().flat_map(|it| it.mounts.clone()).collect();
        let mut spec = self.spec(root, system, rules)?;
        adjust(&mut spec);
        let build = |folder: &Path| {
            skeleton
                .iter()
                .try_for_each(|it| it.build(&folder.join(ROOT)))
        };
        let request = Create {
            runtime,
            policy,
            id,
            bundle: Bundle { spec, path },
            options: RunOptions {
                dies_with_caller: true,
                reports_exec_failure: true,
                builds_root: skeleton.is_some(),
                names_user: true,
                workspace: self.workspace.as_ref().map(|it| it.destination.clone()),
                reach,
                ..RunOptions::default()
            },
            attach: Attach::default(),
            furnish: &build,
        };
        container::run(request, false, self.job)
    }
}
