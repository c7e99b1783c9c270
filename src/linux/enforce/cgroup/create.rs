//! Makes the cgroup's folders and sets its limits.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::unistd::{Pid, Uid};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::devices::DevicePolicy;
use super::owner::Owner;
use super::settings::{self, History, Setting};
use super::{Cgroup, Hierarchy, destroy, device_filter, files, processes};
use base::error::{Context, Error, Result, bail, ensure, unless};
use bundle::Resources;
use sys::bpf::attach_device_filter;

/// Enabled on a v2 host even without a limit, because engines read their statistics.
const ACCOUNTED: [&str; 3] = ["cpu", "memory", "pids"];
const NOT_EMPTY: &str = "container's cgroup is not empty";

impl Cgroup {
    /// Runs before the clone. Returns the v2 folder for `CLONE_INTO_CGROUP`, unless there is none
    /// or systemd makes it.
    pub fn prepare(&self, resources: &Resources) -> Result<Option<OwnedFd>> {
        let Some(primary) = self.primary() else {
            return Ok(None);
        };
        if self.scope.is_some() {
            return self.ensure_vacant(primary).map(|()| None);
        }
        self.ensure_thawed()?;
        if !make(primary)? {
            self.ensure_vacant(primary)?;
            if self.owner()? == Owner::AnotherContainer {
                self.replace_stopped_container(primary)?;
            }
        }
        self.claim(primary)?;
        self.enable_controllers(resources)?;
        self.v2().map(|v2| files::open_folder(&v2.path)).transpose()
    }

    /// Runs in the parent after the clone, while the child `pid` waits.
    pub fn apply(&self, pid: Pid, resources: &Resources) -> Result<()> {
        self.populate(pid, resources).map_err(Error::unenforceable)
    }

    fn populate(&self, pid: Pid, resources: &Resources) -> Result<()> {
        let devices = DevicePolicy::reduce(&resources.devices)?;
        let mut history = History::Unused;
        if let (Some(scope), Some(primary)) = (&self.scope, self.primary()) {
            let settings = self.settings(resources, history)?;
            let is_left_over = || {
                Ok(self.owner()? == Owner::AnotherContainer
                    && processes::list(&primary.path)?.is_empty())
            };
            let is_v2 = self.pure_v2().is_some();
            scope.start(pid, &settings, &devices, is_v2, is_left_over)?;
            make(primary)?;
            self.claim(primary)?;
            self.enable_controllers(resources)?;
        }
        for hierarchy in self.hierarchies.iter().skip(1) {
            if !make(hierarchy)? {
                ensure_empty(&hierarchy.path, Some(pid))?;
                history = History::InUse;
            }
        }
        if let Some(cpuset) = self.v1("cpuset") {
            inherit_cpuset(&cpuset.path, "cpuset.cpus")?;
            inherit_cpuset(&cpuset.path, "cpuset.mems")?;
        }
        settings::write(&self.settings(resources, history)?)?;
        self.restrict_devices(&devices)
    }

    fn restrict_devices(&self, policy: &DevicePolicy) -> Result<()> {
        if policy.allows_everything() {
            return Ok(());
        }
        let result = match self.tree_of("devices") {
            Some(v2) if v2.v2 => files::open(&v2.path, OFlags::DIRECTORY)
                .and_then(|it| attach_device_filter(&it, &device_filter::compile(policy))),
            Some(v1) => policy.write_v1(&v1.path),
            None if self.rootless => Ok(()),
            None => bail!("restrict devices: this host has no devices controller"),
        };
        match result {
            // Only real root may set device rules. Anybody else can't make a device node either,
            // and opens only those that they could open on the host.
            Err(Errno::PERM | Errno::ACCESS) if self.rootless => Ok(()),
            result => result.context("set the cgroup's device rules"),
        }
    }

    /// Sets the limits that `changes` names, and calls `then`. After a failure of either, every old
    /// value is back. Device rules are never touched.
    pub fn update(&self, changes: &Resources, then: impl FnOnce() -> Result<()>) -> Result<()> {
        self.enable_controllers(changes)?;
        let settings = self.settings(changes, History::InUse)?;
        // The kernel judges first, so that systemd never remembers a value that was refused.
        settings::write_or_undo(&settings, |old| {
            let Some(scope) = &self.scope else {
                return then();
            };
            let tell = |settings: &[Setting]| match self.v1("devices") {
                // On v1, systemd rewrites the device list from nothing whenever a property changes.
                Some(_) => self.while_frozen(|| scope.set(settings)),
                None => scope.set(settings),
            };
            tell(&settings)?;
            // systemd has written its own, rounded, version of the values.
            let done = settings::write(&settings).and_then(|()| then());
            done.inspect_err(|_| tell(old).unwrap_or_else(base::log::warn))
        })
    }

    /// Hands the v2 cgroup to the host user `owner`, for a container with a cgroup namespace and
    /// a writable cgroup mount. The limits stay root's: only the kernel's list of files moves.
    pub fn delegate(&self, owner: Uid) -> Result<()> {
        let Some(v2) = self.pure_v2() else {
            return Ok(());
        };
        let owner = rustix::fs::Uid::from_raw(owner.as_raw());
        let delegated = files::read(Path::new("/sys/kernel/cgroup"), "delegate")?;
        for file in delegated.lines().chain(["."]) {
            let path = v2.path.join(file);
            let owned = rustix::fs::chown(&path, Some(owner), None);
            // A file is missing if its controller is not enabled here.
            unless(&[libc::ENOENT], owned).with_context(|| format!("chown {}", path.display()))?;
        }
        Ok(())
    }

    fn ensure_vacant(&self, primary: &Hierarchy) -> Result<()> {
        ensure_empty(&primary.path, None)?;
        self.ensure_thawed()
    }

    fn ensure_thawed(&self) -> Result<()> {
        ensure!(!self.is_frozen(), "container's cgroup unexpectedly frozen");
        Ok(())
    }

    /// Starts afresh, so that no limit, device filter or counter is inherited. The kernel refuses
    /// the removal if the other container has entered meanwhile.
    fn replace_stopped_container(&self, primary: &Hierarchy) -> Result<()> {
        for hierarchy in &self.hierarchies {
            let is_removed = destroy::remove_tree(&hierarchy.path)?;
            let folder = hierarchy.path.display();
            ensure!(is_removed, "{NOT_EMPTY}: {folder} is in use");
        }
        make(primary).map(drop)
    }

    /// A controller that stays off is reported later, by the limit that needs it.
    fn enable_controllers(&self, resources: &Resources) -> Result<()> {
        let Some(v2) = self.v2() else {
            return Ok(());
        };
        let mut wanted = self.v2_controllers(resources);
        if self.pure_v2().is_some() {
            wanted.extend(ACCOUNTED.map(String::from));
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let present = files::read(&v2.path, "cgroup.controllers")?;
        if wanted.iter().all(|name| files::lists(&present, name)) {
            return Ok(());
        }
        let mut from_root = Vec::from_iter(v2.ancestors()).into_iter().rev();
        from_root.try_for_each(pass_controllers_on)
    }
}

/// Gives the children of `folder` every controller that it has.
fn pass_controllers_on(folder: &Path) -> Result<()> {
    let available = files::read(folder, "cgroup.controllers")?;
    let enabled = files::read(folder, "cgroup.subtree_control")?;
    let missing: Vec<_> = (available.split_whitespace())
        .filter(|name| !files::lists(&enabled, name))
        .map(|name| format!("+{name}"))
        .collect();
    let enable = |names: &str| files::try_write(folder, "cgroup.subtree_control", names);
    // EINVAL is one controller's objection, such as cpu's to real-time tasks. After EBUSY (the
    // folder holds processes), enabling the threaded ones alone would make its children invalid.
    if !missing.is_empty() && enable(&missing.join(" ")) == Err(Errno::INVAL) {
        for name in &missing {
            let _ = enable(name);
        }
    }
    Ok(())
}

fn ensure_empty(folder: &Path, except: Option<Pid>) -> Result<()> {
    let members = processes::list(folder)?;
    let others = members.iter().filter(|&&pid| Some(pid) != except).count();
    let found = || format!("{others} process(es) found in {}", folder.display());
    ensure!(others == 0, "{NOT_EMPTY}: {}", found());
    Ok(())
}

/// Makes the container's folder and any missing parent. Returns whether the folder is new.
fn make(hierarchy: &Hierarchy) -> Result<bool> {
    make_folder(&hierarchy.path)
        .with_context(|| format!("make the cgroup {}", hierarchy.path.display()))
        .map_err(Error::unenforceable)
}

fn make_folder(folder: &Path) -> Result<bool, Errno> {
    let mkdir = || rustix::fs::mkdir(folder, Mode::from_raw_mode(0o755));
    let result = match (mkdir(), folder.parent()) {
        (Err(Errno::NOENT), Some(parent)) => make_folder(parent).and_then(|_| mkdir()),
        (result, _) => result,
    };
    match result {
        Err(Errno::EXIST) => Ok(false),
        result => result.map(|()| true),
    }
}

/// A new v1 cpuset has no CPU and no memory node, and takes no process until it has both. This fills
/// `file` from the parent's if it is empty, and returns its value.
fn inherit_cpuset(folder: &Path, file: &str) -> Result<String> {
    let own = files::read(folder, file)?;
    if !own.is_empty() {
        return Ok(own);
    }
    let parent = folder.parent().context("no cpuset to inherit from")?;
    let inherited = inherit_cpuset(parent, file)?;
    files::write(folder, file, &inherited).map(|()| inherited)
}
