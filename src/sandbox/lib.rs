//! A sandbox: a container whose bundle is made up on the spot from [`Options`], and whose init runs its commands.
//!
//! ```text
//!  host                                                          | sandbox
//!  exec, put, get ------ relay === the init's streams ============= init --- session --- command
//!        |     a published port -'                               |
//!        '--- supervisor: its mounts, its disk, its clock        |
//! ```
//!
//! Every sandbox is booted by `boot`, and every command is run by `command`. What differs is the parent. A sandbox
//! that lasts has a `supervisor`, which its users reach through a socket. One for a single command has its caller.
//! There is no daemon: a sandbox's processes die with its parent, and the next command removes what a killed parent
//! leaves of those. A lasting sandbox is then stopped, and has only what is `kept`.

mod boot;
mod client;
mod command;
mod copy;
mod disk;
pub mod earlier;
mod environment;
pub mod flags;
pub mod format;
mod home;
pub mod jobs;
mod kept;
mod layout;
mod lifecycle;
mod list;
mod once;
mod pack;
pub mod pool;
mod publish;
mod report;
mod share;
mod skeleton;
mod spec;
mod stack;
mod start;
mod storage;
mod supervisor;
mod supplied;
mod sweep;
mod terms;
#[cfg(test)]
mod tests;
mod volume;

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;

pub use boot::{Recipe, pull_image};
pub use client::Sandbox;
pub use command::{Caller, Invocation};
pub use format::{Base, Description, Port};
pub use home::Home;
pub use lifecycle::{delete, is_running, prune, publish, start, stop};
pub use list::{Summary, list};
pub use once::run_once;
pub use report::Report;
pub use share::{fork, snapshot};
pub use start::{Visit, create};
pub use storage::{StorageJob, save_image};
pub use supervisor::SupervisorJob;
pub use volume::Volume;

use base::error::Result;
use bundle::ContainerPath;
use egress::Rule;
use egress::secret::Grant;
use files::image::Pull;
use linux::host;

const HOSTNAME: &str = "sandbox";

/// On the tmpfs at `/dev`, so that no root filesystem needs a place for it.
pub const INIT: &str = "/dev/init";

/// For one reply, or for a new container after the last has ended.
const PATIENCE: Duration = Duration::from_secs(180);

/// `--idle-timeout never`.
const NEVER: Duration = Duration::MAX;

/// What a sandbox is made from.
#[derive(Clone, Default)]
pub struct Options {
    pub base: Base,
    pub pull: Pull,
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
    /// The size of its disk, if not the usual one.
    pub disk: Option<u64>,
    /// Whether gVisor keeps the changes to its root, which reach the host only when they are saved.
    pub fast_root: bool,
    /// `--user root`.
    pub wants_root: bool,
    /// As for `do`: only an image's files can be changed, and nothing reads them afterwards.
    pub is_throwaway: bool,
    /// Their values are in `env`. A pool has none.
    pub secrets: Vec<Grant>,
}

/// An id that no other container has, for a sandbox that dies with this process.
pub fn new_id(prefix: &str) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("{prefix}-{}-{:08x}", std::process::id(), now.subsec_nanos())
}

/// For a sandbox that outlives the command that made it.
pub fn new_name(prefix: &str) -> Result<String> {
    let number = u32::from_ne_bytes(host::random()?);
    Ok(format!("{prefix}{number:08x}"))
}

/// The process that made an id with [`new_id`].
fn caller_of(id: &str) -> Option<Pid> {
    let [_, pid, time] = id.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let pid = pid.parse().ok().filter(|&pid| pid > 0 && time.len() == 8)?;
    Some(Pid::from_raw(pid))
}
