//! Resource limits of a process.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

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

/// Lifts the limits that a process has inherited, for one that will serve others than its caller.
pub fn lift() -> Result<()> {
    use Resource::{RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_NPROC};
    for resource in [RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE] {
        set(resource, RLIM_INFINITY, RLIM_INFINITY)?;
    }
    // A node in a container has these two bounded for everyone.
    for (resource, most) in [(RLIMIT_NOFILE, 1 << 20), (RLIMIT_NPROC, RLIM_INFINITY)] {
        let (_, hard) = getrlimit(resource).context("read a resource limit")?;
        set(resource, most.max(hard), most.max(hard)).or_else(|_| set(resource, hard, hard))?;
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
