//! Tells a container's own cgroup from another's at the same path.
//!
//! A path is stored before the folder is made, and two containers can name the same one. So the
//! folder gets an extended attribute before any process enters, and nothing is listed, signalled
//! or emptied unless it matches.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::{Cgroup, Hierarchy};
use base::error::{Context, Result, bail};

const ATTRIBUTE: &str = "user.stockade.owner";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    ThisContainer,
    AnotherContainer,
    /// The folder is missing, or no Stockade container has claimed it.
    Unknown,
}

pub fn new_mark() -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    let nanoseconds = now.unwrap_or_default().as_nanos();
    format!("{:x}-{nanoseconds:x}", std::process::id())
}

impl Cgroup {
    pub(super) fn owner(&self) -> Result<Owner> {
        let Some(primary) = self.primary() else {
            return Ok(Owner::Unknown);
        };
        let failed = || format!("read the owner of the cgroup {}", primary.path.display());
        let mut mark = [0; 64];
        match rustix::fs::getxattr(&primary.path, ATTRIBUTE, &mut mark) {
            Ok(length) if mark[..length] == *self.mark.as_bytes() => Ok(Owner::ThisContainer),
            Ok(_) | Err(Errno::RANGE) => Ok(Owner::AnotherContainer),
            Err(Errno::NOENT | Errno::NODEV | Errno::NODATA) => Ok(Owner::Unknown),
            Err(errno) => Err(errno).with_context(failed),
        }
    }

    /// Of two containers that race for one folder, only the first succeeds.
    pub(super) fn claim(&self, primary: &Hierarchy) -> Result<()> {
        let path = &primary.path;
        match rustix::fs::setxattr(path, ATTRIBUTE, self.mark.as_bytes(), XattrFlags::CREATE) {
            Err(Errno::EXIST) => bail!("another container has the cgroup {}", path.display()),
            result => result.with_context(|| format!("claim the cgroup {}", path.display())),
        }
    }
}
