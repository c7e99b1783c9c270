//! Resource limits of a process.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use base::error::{Context, Result};

#[derive(Clone, Copy, Debug)]
pub struct Rlimit {
    pub resource: Resource,
    pub soft: u64,
    pub hard: u64,
}

/// Raises the hard limits that are to end up higher. That takes a capability on the host, so it
/// comes first, while lowering comes last so that a low limit can't break the set-up.
pub fn make_room(limits: &[Rlimit]) -> Result<()> {
    for limit in limits {
        let (soft, hard) = getrlimit(limit.resource).context("read a resource limit")?;
        if limit.hard > hard {
            set(limit.resource, soft, limit.hard)?;
        }
    }
    Ok(())
}

pub fn apply(limits: &[Rlimit]) -> Result<()> {
    let apply = |limit: &Rlimit| set(limit.resource, limit.soft, limit.hard);
    limits.iter().try_for_each(apply)
}

fn set(resource: Resource, soft: u64, hard: u64) -> Result<()> {
    setrlimit(resource, soft, hard).with_context(|| format!("set {resource:?} to {soft}:{hard}"))
}
