//! A guest's limits are the workload's. What the backend itself needs is added on the host.

use crate::bundle::Resources;

/// `limits` for the host's cgroup: with `memory` more bytes, and `tasks` as the cap on the host's
/// threads. A limit that is unset stays unset, so it suits an update too.
pub fn with_overhead(limits: &Resources, memory: i64, tasks: i64) -> Resources {
    let mut host = limits.clone();
    for limit in [&mut host.memory.limit, &mut host.memory.swap] {
        *limit = limit.map(|bytes| {
            if bytes > 0 {
                bytes.saturating_add(memory)
            } else {
                bytes
            }
        });
    }
    host.pids.limit = host.pids.limit.filter(|&count| count > 0).map(|_| tasks);
    host
}
