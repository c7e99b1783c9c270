//! Removes a cgroup, from whatever state a crash left it in.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::owner::Owner;
use super::{Cgroup, Hierarchy, Scope, files, processes};
use base::error::{Context, Result, ensure};
use base::poll;

impl Cgroup {
    /// Kills what is left and removes the folders. What belongs to another container is spared.
    pub fn destroy(&self) -> Result<()> {
        match (self.owner()?, self.primary()) {
            (Owner::ThisContainer, Some(primary)) => self.destroy_own(primary),
            (Owner::Unknown, Some(_)) => self.destroy_unclaimed(),
            _ => Ok(()),
        }
    }

    /// Like [`Self::destroy`], but leaves to systemd what it is about to remove anyway. The container must have run
    /// here: systemd acts when a cgroup becomes empty, which on v1 it may not be told.
    pub fn release(&self) -> Result<()> {
        let removes_itself = self.scope.as_ref().is_some_and(Scope::removes_itself);
        match self.pure_v2() {
            // Until it is gone, a frozen one would be in the way of the next container with this id.
            Some(v2) if removes_itself && !self.is_frozen() => match self.owner()? {
                Owner::ThisContainer if is_populated(v2)? => self.destroy_own(v2),
                _ => Ok(()),
            },
            _ => self.destroy(),
        }
    }

    fn destroy_own(&self, primary: &Hierarchy) -> Result<()> {
        if let Some(scope) = &self.scope {
            // Left to itself, systemd would send SIGTERM and wait.
            self.empty(primary)?;
            scope.stop()?;
        }
        // The primary hierarchy goes last: its mark is what lets a later attempt finish the job.
        for hierarchy in self.hierarchies.iter().rev() {
            if !remove(&hierarchy.path)? {
                self.empty(primary)?;
                remove_emptied(hierarchy, hierarchy == primary)?;
            }
        }
        Ok(())
    }

    /// The creation ended before the claim, or systemd has removed the folders that it manages.
    fn destroy_unclaimed(&self) -> Result<()> {
        if let Some(scope) = &self.scope {
            scope.forget_failure();
        }
        // Whoever froze an unclaimed cgroup still wants it.
        if !self.is_frozen() {
            for hierarchy in self.hierarchies.iter().rev() {
                // What can't be removed is in use or was never ours.
                let _ = rustix::fs::rmdir(&hierarchy.path);
            }
        }
        Ok(())
    }

    fn empty(&self, primary: &Hierarchy) -> Result<()> {
        let emptied = files::eventually(|| {
            let empty = self.pids()?.is_empty() && !is_populated(primary)?;
            if !empty {
                self.kill_all(libc::SIGKILL)?;
                await_emptying(primary);
            }
            Ok(empty)
        })?;
        let path = primary.path.display();
        ensure!(emptied, "processes in the cgroup {path} outlived SIGKILL");
        Ok(())
    }
}

/// v2 stops listing a process while its last threads are still exiting. v1 goes on listing it, and
/// there it would pass for somebody else's.
fn is_populated(primary: &Hierarchy) -> Result<bool> {
    match files::try_read(&primary.path, "cgroup.events") {
        Err(Errno::NOENT | Errno::NODEV) => Ok(false),
        events => (events.map(|events| files::field(&events, "populated") == Some(1)))
            .with_context(|| format!("examine the cgroup {}", primary.path.display())),
    }
}

/// Waits for a v2 cgroup to empty, since a guest takes many milliseconds to give back its memory.
/// The caller checks again, so a failure here does no harm.
fn await_emptying(primary: &Hierarchy) {
    let mut text = String::new();
    if let Ok(mut events) = File::open(primary.path.join("cgroup.events"))
        && events.read_to_string(&mut text).is_ok()
        && files::field(&text, "populated") == Some(1)
    {
        let changed = PollFd::new(&events, PollFlags::PRI);
        let _ = poll::ready([changed], Some(Duration::from_millis(200)));
    }
}

/// A dying process is no longer listed, but keeps its cgroup busy for a moment.
fn remove_emptied(hierarchy: &Hierarchy, is_primary: bool) -> Result<()> {
    let folder = &hierarchy.path;
    // The container's processes are dead, so any in a further hierarchy are somebody else's.
    let is_foreign = || -> Result<_> { Ok(!is_primary && !processes::list(folder)?.is_empty()) };
    let done = files::eventually(|| Ok(is_foreign()? || remove_tree(folder)?))?;
    ensure!(done, "remove the cgroup {}: it is busy", folder.display());
    Ok(())
}

/// Removes a cgroup and all beneath it. Returns false if one of them holds a process.
pub fn remove_tree(top: &Path) -> Result<bool> {
    for folder in files::subtree(top).iter().rev() {
        if !remove(folder)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn remove(folder: &Path) -> Result<bool> {
    match rustix::fs::rmdir(folder) {
        Ok(()) | Err(Errno::NOENT | Errno::NODEV) => Ok(true),
        Err(Errno::BUSY) => Ok(false),
        // A read-only mount is reported before a missing folder is.
        Err(_) if !folder.exists() => Ok(true),
        Err(errno) => Err(errno).with_context(|| format!("remove the cgroup {}", folder.display())),
    }
}
