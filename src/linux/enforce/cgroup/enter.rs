//! Puts a new process into the cgroup.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::unistd::Pid;
use rustix::io::Errno;

use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result, bail, ensure, unless};

const MOST_ROUNDS: usize = 1000;

impl Cgroup {
    /// Moves the calling process, which has one thread, into each v1 folder. It is in the v2 one
    /// since its clone.
    ///
    /// A thread that moves itself through `tasks` takes no global lock. Any write to
    /// `cgroup.procs` does, and waits milliseconds for an RCU grace period.
    pub fn join(&self) -> Result<()> {
        let mut v1 = self.hierarchies.iter().filter(|it| !it.v2);
        v1.try_for_each(|hierarchy| files::write(&hierarchy.path, "tasks", "0"))
    }

    /// The existing v2 folder, for `CLONE_INTO_CGROUP`. `None` if there is none, or if only
    /// [`Self::admit`] can put a process there.
    pub fn open(&self) -> Result<Option<OwnedFd>> {
        let v2 = self.v2().filter(|_| !self.is_in_users_scope());
        v2.map(|v2| files::open_folder(&v2.path)).transpose()
    }

    /// Runs in the parent after the clone of an exec, while the child `pid` waits.
    ///
    /// A login session lies outside the tree that is delegated to its user, so the user may not
    /// move a process from one to the other. Their systemd does it for them.
    pub fn admit(&self, pid: Pid) -> Result<()> {
        let (Some(scope), Some(v2), true) = (&self.scope, self.v2(), self.is_in_users_scope())
        else {
            return Ok(());
        };
        match files::try_write(&v2.path, "cgroup.procs", &pid.to_string()) {
            Err(Errno::ACCESS) => scope.attach(pid, &v2.path),
            result => result.with_context(|| format!("join the cgroup {}", v2.path.display())),
        }
    }

    /// Moves a helper to the top of each hierarchy, where it outlives the cgroups of its maker.
    pub fn lift(&self, pid: Pid) -> Result<()> {
        let lift = |it: &Hierarchy| files::write(&it.root(), "cgroup.procs", &pid.to_string());
        self.hierarchies.iter().map(lift).fold(Ok(()), Result::and)
    }

    /// Moves every process of `other` here, and those that they start meanwhile. `prepare` gets each one first.
    pub fn take_over(&self, other: &Self, prepare: impl Fn(Pid) -> Result<()>) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            let left = other.pids()?;
            if left.is_empty() {
                return Ok(());
            }
            for pid in left {
                // The list is that of the first hierarchy, so a child that is born half way is still on it.
                let mut folders = self.hierarchies.iter().rev().map(|it| &it.path);
                let moved = prepare(pid).and_then(|()| {
                    folders.try_for_each(|it| files::write(it, "cgroup.procs", &pid.to_string()))
                });
                unless(&[libc::ENOENT, libc::ESRCH], moved)?;
            }
        }
        bail!("it starts processes faster than they can be moved")
    }

    fn is_in_users_scope(&self) -> bool {
        self.scope.as_ref().is_some_and(|scope| scope.user)
    }

    /// Where an exec goes: where `sub` says (`PATH`, or `CONTROLLER[,CONTROLLER]:PATH` on v1), or
    /// else where `init` is now. It is always the container's cgroup or one beneath it.
    pub fn for_exec(&self, init: Pid, sub: &[String]) -> Result<Self> {
        let mut target = self.clone();
        if sub.is_empty() {
            let listing = files::read(Path::new(&format!("/proc/{init}")), "cgroup")?;
            for hierarchy in &mut target.hierarchies {
                // On v2, a workload that gave controllers to child cgroups has closed the top one to processes.
                let current = hierarchy.folder_in(&listing);
                if let Some(current) = current.filter(|it| it.starts_with(&hierarchy.path)) {
                    hierarchy.path = current;
                }
            }
        }
        for choice in sub {
            let (controllers, path) = choice.split_once(':').unwrap_or(("", choice));
            ensure!(
                !controllers.is_empty() || sub.len() == 1,
                "invalid --cgroup argument: {choice} (missing <controller>: prefix)"
            );
            let path = files::beneath(path).context("invalid --cgroup argument")?;
            for controller in controllers.split(',') {
                target.descend(self, controller, &path)?;
            }
        }
        Ok(target)
    }

    /// Moves `controller`'s folder, or all if it is empty, to `path` beneath the container's.
    fn descend(&mut self, container: &Self, controller: &str, path: &Path) -> Result<()> {
        let mut known = false;
        for (hierarchy, top) in self.hierarchies.iter_mut().zip(&container.hierarchies) {
            if controller.is_empty() || hierarchy.is_v1_of(controller) {
                hierarchy.path = top.path.join(path);
                let members = hierarchy.path.join("cgroup.procs");
                let failed = || format!("error adding pid to the cgroup: {}", members.display());
                members.metadata().with_context(failed)?;
                known = true;
            }
        }
        ensure!(known, "unknown controller {controller:?} in --cgroup");
        Ok(())
    }
}
