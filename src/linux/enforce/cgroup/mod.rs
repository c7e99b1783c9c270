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

use std::path::{Path, PathBuf};

pub use locate::Placement;
pub use oom::{Gauge, OomCounter};
pub use stats::Stats;
pub use systemd::Scope;

/// Where every host mounts its cgroups.
pub(super) const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, Default, PartialEq)]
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
    fn new(name: &str, path: impl Into<PathBuf>) -> Self {
        Self {
            name: name.to_owned(),
            v2: matches!(name, "" | "unified"),
            path: path.into(),
        }
    }

    /// The one of the two that is for this hierarchy's version.
    fn pick<T>(&self, v1: T, v2: T) -> T {
        if self.v2 { v2 } else { v1 }
    }

    /// The folder that a process is in, by its `/proc/PID/cgroup`.
    fn folder_in(&self, listing: &str) -> Option<PathBuf> {
        let (_, path) = files::memberships(listing).find(|(it, _)| self.is_listed_as(it))?;
        Some(self.root().join(files::beneath(path).ok()?))
    }

    /// The folders above the container's, from its parent to the root.
    fn ancestors(&self) -> impl Iterator<Item = &Path> {
        let root = self.root();
        let above = self.path.ancestors().skip(1);
        above.take_while(move |folder| folder.starts_with(&root))
    }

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
    /// For tests and the fuzzer: one hierarchy, and a folder that does not exist.
    fn imaginary(name: &str) -> Self {
        Self {
            hierarchies: vec![Hierarchy::new(name, "/nowhere")],
            ..Self::default()
        }
    }

    /// The hierarchy that is made first and removed last, holds the mark, and lists the processes.
    fn primary(&self) -> Option<&Hierarchy> {
        self.hierarchies.first()
    }

    fn v1(&self, controller: &str) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|it| it.is_v1_of(controller))
    }

    fn v2(&self) -> Option<&Hierarchy> {
        self.primary().filter(|primary| primary.v2)
    }

    /// A controller that is not bound to a v1 hierarchy belongs to v2.
    fn tree_of(&self, controller: &str) -> Option<&Hierarchy> {
        self.v1(controller).or(self.v2())
    }

    /// The v2 hierarchy, unless the host is a hybrid one.
    fn pure_v2(&self) -> Option<&Hierarchy> {
        self.v2().filter(|v2| v2.name.is_empty())
    }
}
