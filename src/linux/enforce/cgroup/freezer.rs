//! Stops and resumes all of a container's processes at once.

use super::{Cgroup, Hierarchy, files};
use base::error::{Context, Result, bail};

impl Cgroup {
    /// Returns once every process has stopped. After a failure none is left stopped.
    pub fn freeze(&self) -> Result<()> {
        let freezer = self.freezer()?;
        let folder = &freezer.path;
        let frozen = files::eventually(|| {
            // v1 does not come back to a task that was busy when it was first asked.
            request(freezer, true)?;
            Ok(if freezer.v2 {
                files::field(&files::read(folder, "cgroup.events")?, "frozen") == Some(1)
            } else {
                files::read(folder, "freezer.state")? == "FROZEN"
            })
        })?;
        if !frozen {
            request(freezer, false)?;
            bail!("the cgroup {} did not freeze in time", folder.display());
        }
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        request(self.freezer()?, false)
    }

    pub fn is_frozen(&self) -> bool {
        self.tree_of("freezer").is_some_and(|freezer| {
            let (file, thawed) = control(freezer, false);
            files::try_read(&freezer.path, file).is_ok_and(|state| state != thawed)
        })
    }

    /// Runs `action` with the processes stopped, and leaves the cgroup as it was.
    pub(super) fn while_frozen(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.tree_of("freezer").is_none() || self.is_frozen() {
            return action();
        }
        self.freeze()?;
        let result = action();
        result.and(self.thaw())
    }

    /// A task that v1 has frozen does not even die of SIGKILL until it is thawed.
    pub(super) fn thaw_killed(&self) {
        let freezer = self.v1("freezer");
        for folder in freezer.iter().flat_map(|it| files::subtree(&it.path)) {
            // A folder that is gone has nothing to thaw.
            let _ = files::try_write(&folder, "freezer.state", "THAWED");
        }
    }

    fn freezer(&self) -> Result<&Hierarchy> {
        self.tree_of("freezer")
            .context("the container has no cgroup with a freezer")
    }
}

fn control(freezer: &Hierarchy, frozen: bool) -> (&'static str, &'static str) {
    match (freezer.v2, frozen) {
        (true, true) => ("cgroup.freeze", "1"),
        (true, false) => ("cgroup.freeze", "0"),
        (false, true) => ("freezer.state", "FROZEN"),
        (false, false) => ("freezer.state", "THAWED"),
    }
}

fn request(freezer: &Hierarchy, frozen: bool) -> Result<()> {
    let (file, value) = control(freezer, frozen);
    files::write(&freezer.path, file, value)
}
