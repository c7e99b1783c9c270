//! Lists and signals the processes of a cgroup and of all beneath it.

use std::path::Path;

use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::owner::Owner;
use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result, unless};

/// How many processes are held by descriptor at once, well below the usual limit of 1,024.
const BATCH: usize = 256;

impl Cgroup {
    /// In ascending order.
    pub fn pids(&self) -> Result<Vec<Pid>> {
        self.own_primary()?
            .map_or(Ok(Vec::new()), |it| list(&it.path))
    }

    /// The hierarchies in which a process is neither in this cgroup nor beneath it. `listing` is
    /// its `/proc/PID/cgroup`.
    pub fn left_by(&self, listing: &str) -> Vec<&Hierarchy> {
        let holds = |hierarchy: &Hierarchy| {
            let folder = hierarchy.folder_in(listing);
            folder.is_some_and(|it| it.starts_with(&hierarchy.path))
        };
        self.hierarchies.iter().filter(|it| !holds(it)).collect()
    }

    /// A frozen cgroup stays frozen, and handles any signal but SIGKILL when it is thawed.
    pub fn kill_all(&self, signal: i32) -> Result<()> {
        let Some(primary) = self.own_primary()? else {
            return Ok(());
        };
        let result = if signal == libc::SIGKILL {
            self.kill(primary)
        } else {
            self.while_frozen(|| signal_each(&primary.path, signal))
        };
        // systemd removes a scope's folder as soon as its last process has died.
        match result {
            Err(_) if !primary.path.exists() => Ok(()),
            result => result,
        }
    }

    fn kill(&self, primary: &Hierarchy) -> Result<()> {
        if primary.v2 {
            files::write(&primary.path, "cgroup.kill", "1")?;
        } else {
            // A task in uninterruptible sleep prevents freezing, and must not protect the others.
            let sweep = || signal_each(&primary.path, libc::SIGKILL);
            self.while_frozen(sweep).or_else(|_| sweep())?;
        }
        self.thaw_killed();
        Ok(())
    }

    fn own_primary(&self) -> Result<Option<&Hierarchy>> {
        let own = self.owner()? == Owner::ThisContainer;
        Ok(self.primary().filter(|_| own))
    }
}

pub fn list(top: &Path) -> Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for folder in files::subtree(top) {
        let text = match files::try_read(&folder, "cgroup.procs") {
            // The cgroup is gone, or is a threaded one, whose processes its parent lists.
            Err(Errno::NOENT | Errno::NODEV | Errno::OPNOTSUPP) => continue,
            text => text.with_context(|| format!("read {}/cgroup.procs", folder.display()))?,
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
            let sent = sys::pidfd::send_signal(&pidfd, signal);
            unless(&[libc::ESRCH], sent).with_context(|| format!("signal process {pid}"))?;
        }
    }
    Ok(())
}
