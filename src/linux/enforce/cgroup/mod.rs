//! A container's control group, on v1, hybrid and v2 hosts, made directly or through systemd.
//!
//! A [`Cgroup`] is only a description. It is stored before anything is made, and every later
//! command works from it alone. A start calls `locate`, `prepare`, then (after the clone) `apply`
//! in the parent and `join` in the child.

mod create;
mod destroy;
mod device_filter;
mod devices;
mod enter;
mod files;
mod freezer;
mod fuzz;
mod limits;
mod locate;
mod oom;
mod owner;
mod processes;
mod settings;
mod stats;
mod systemd;

use std::path::PathBuf;

pub use locate::Placement;
pub use oom::{Gauge, OomCounter};
pub use stats::Stats;
pub use systemd::Scope;

/// Where every host mounts its cgroups.
const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    /// The v2 hierarchy comes first. Empty for a rootless container that has no cgroup.
    pub hierarchies: Vec<Hierarchy>,
    /// Tells this container's cgroup from another's at the same path.
    pub mark: String,
    pub rootless: bool,
    pub scope: Option<systemd::Scope>,
}

/// The container's folder in one mounted tree of cgroups.
#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    /// The folder under `/sys/fs/cgroup`, such as `cpu,cpuacct` or `unified`. Empty on a v2 host.
    pub name: String,
    pub v2: bool,
    pub path: PathBuf,
}

impl Hierarchy {
    fn root(&self) -> PathBuf {
        PathBuf::from(MOUNT).join(&self.name)
    }

    fn is_v1_of(&self, controller: &str) -> bool {
        !self.v2 && self.name.split(',').any(|name| name == controller)
    }

    /// Whether a line of `/proc/PID/cgroup` with these controllers is about this hierarchy.
    fn is_listed_as(&self, controllers: &str) -> bool {
        match controllers.split(',').next().unwrap_or_default() {
            "" => self.v2,
            first => self.is_v1_of(first.trim_start_matches("name=")),
        }
    }
}

impl Cgroup {
    /// The hierarchy that is made first and removed last, holds the mark, and lists the processes.
    fn anchor(&self) -> Option<&Hierarchy> {
        self.hierarchies.first()
    }

    fn v1(&self, controller: &str) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|it| it.is_v1_of(controller))
    }

    fn v2(&self) -> Option<&Hierarchy> {
        self.anchor().filter(|anchor| anchor.v2)
    }

    /// A controller that is not bound to a v1 hierarchy belongs to v2.
    fn holder(&self, controller: &str) -> Option<&Hierarchy> {
        self.v1(controller).or(self.v2())
    }

    /// The v2 hierarchy, unless the host is a hybrid one.
    fn pure_v2(&self) -> Option<&Hierarchy> {
        self.v2().filter(|v2| v2.name.is_empty())
    }
}
