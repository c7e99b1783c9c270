//! The limit on open descriptors. The usual soft one, 1,024, is there for programs that use `select`. In a process
//! that carries others' streams it would be a cap that nobody chose.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Context, Result};

/// More than a helper needs for itself.
const OWN: u64 = 32;

/// The soft limit that each job gets back, in a process that has raised its own and goes on to start jobs.
pub static LIMIT_OF_JOBS: OnceLock<u64> = OnceLock::new();

/// How many things that take `each` descriptors a helper can hold, once it has called [`raise_limit`].
pub fn room_for(each: u64) -> usize {
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    (most.saturating_sub(OWN) / each).max(1) as usize
}

/// Returns the limit as it was.
pub fn raise_limit() -> Rlimit {
    let before = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: before.maximum,
        ..before
    };
    // It fails only where `fs.nr_open` has been lowered since, and the old limit then stays.
    let _ = setrlimit(Resource::Nofile, raised);
    before
}

/// For a process that will start a workload's program.
pub fn restore_limit(before: Rlimit) -> Result<()> {
    setrlimit(Resource::Nofile, before).context("restore the limit on descriptors")
}
