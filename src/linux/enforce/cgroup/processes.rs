//! Lists and signals the processes of a cgroup and of all beneath it.

use std::fs;
use std::path::Path;

use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::owner::Owner;
use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result};

/// How many processes are held by descriptor at once, well below the usual limit of 1,024.
const BATCH: usize = 256;

impl Cgroup {
    /// In ascending order.
    pub fn pids(&self) -> Result<Vec<Pid>> {
        self.own_anchor()?
            .map_or(Ok(Vec::new()), |it| list(&it.path))
    }

    /// The hierarchies in which a process is neither in this cgroup nor beneath it. `listing` is
    /// its `/proc/PID/cgroup`.
    pub fn left_by(&self, listing: &str) -> Vec<&Hierarchy> {
        let holds = |hierarchy: &Hierarchy| {
            files::memberships(listing)
                .find(|(controllers, _)| hierarchy.is_listed_as(controllers))
                .and_then(|(_, path)| files::beneath(path).ok())
                .is_some_and(|path| hierarchy.root().join(path).starts_with(&hierarchy.path))
        };
        self.hierarchies.iter().filter(|it| !holds(it)).collect()
    }

    /// A frozen cgroup stays frozen, and handles any signal but SIGKILL when it is thawed.
    pub fn kill_all(&self, signal: i32) -> Result<()> {
        let Some(anchor) = self.own_anchor()? else {
            return Ok(());
        };
        let result = if signal == libc::SIGKILL {
            self.kill(anchor)
        } else {
            self.while_frozen(|| signal_each(&anchor.path, signal))
        };
        // systemd removes a scope's folder as soon as its last process has died.
        result.or_else(|error| {
            if anchor.path.exists() {
                Err(error)
            } else {
                Ok(())
            }
        })
    }

    fn kill(&self, anchor: &Hierarchy) -> Result<()> {
        if anchor.v2 {
            files::write(&anchor.path, "cgroup.kill", "1")?;
        } else {
            // A task in uninterruptible sleep prevents freezing, and must not protect the others.
            let sweep = || signal_each(&anchor.path, libc::SIGKILL);
            self.while_frozen(sweep).or_else(|_| sweep())?;
        }
        self.release_killed();
        Ok(())
    }

    fn own_anchor(&self) -> Result<Option<&Hierarchy>> {
        let own = self.owner()? == Owner::ThisContainer;
        Ok(self.anchor().filter(|_| own))
    }
}

pub fn list(top: &Path) -> Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for folder in files::subtree(top) {
        let path = folder.join("cgroup.procs");
        let text = match fs::read_to_string(&path) {
            Ok(text) => text,
            Err(error) => match Errno::from_io_error(&error) {
                // The cgroup is gone, or is a threaded one, whose processes its parent lists.
                Some(Errno::NOENT | Errno::NODEV | Errno::OPNOTSUPP) => continue,
                _ => return Err(error).with_context(|| format!("read {}", path.display())),
            },
        };
        // A process outside the caller's pid namespace is listed as 0.
        let visible = text.lines().flat_map(str::parse).filter(|pid| *pid > 0);
        pids.extend(visible.map(Pid::from_raw));
    }
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

/// A pid is pinned by a descriptor and then looked up again, so that the signal can't reach an
/// outside process that has taken over the number.
fn signal_each(top: &Path, signal: i32) -> Result<()> {
    for batch in list(top)?.chunks(BATCH) {
        let mut pinned = Vec::new();
        for pid in batch {
            let raw = rustix::process::Pid::from_raw(pid.as_raw()).context("pid 0 is listed")?;
            match pidfd_open(raw, PidfdFlags::empty()) {
                Err(Errno::SRCH) => {}
                pidfd => pinned.push((pid, pidfd.with_context(|| format!("open process {pid}"))?)),
            }
        }
        let members = list(top)?;
        pinned.retain(|(pid, _)| members.binary_search(pid).is_ok());
        for (pid, pidfd) in pinned {
            match sys::pidfd::send_signal(&pidfd, signal) {
                Err(nix::Error::ESRCH) => {}
                result => result.with_context(|| format!("signal process {pid}"))?,
            }
        }
    }
    Ok(())
}
