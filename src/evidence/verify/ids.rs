//! A container's leased ids.

use super::Check;
use super::process::{self, HostProcess};
use base::error::{Context, Result};
use bundle::lease::is_within;
use policy::abilities::HOST_PROCESSES;
use runtime::audit::HostIds;
use runtime::store::{Container, lease};

/// A guest's processes on the host that act on files for the workload.
const FILE_SERVERS: [&str; 2] = ["runsc-gofer", "virtiofsd"];

pub fn check(container: &Container, ids: HostIds, members: &[HostProcess]) -> Result<Check> {
    let first = ids.first.context("the record has no lease")?;
    let is_native = container.record.choice().backend.can(&HOST_PROCESSES);
    let serves_files = |pid| process::program(pid).is_some_and(|it| FILE_SERVERS.contains(&&*it));
    let acts_for_workload = |it: &&HostProcess| is_native || serves_files(it.pid);
    let judged = Vec::from_iter(members.iter().filter(acts_for_workload));
    let foreign_id = |process: &&HostProcess| {
        let held = ["Uid", "Gid", "Groups"].map(|field| process.ids(field));
        let id = held.iter().flatten().find(|&&id| !is_within(first, id))?;
        Some(format!("pid {} has the host's id {id}", process.pid))
    };
    let mut faults = Vec::from_iter(judged.iter().filter_map(foreign_id));
    if !lease::is_held(&container.folder, first)? {
        faults.push(format!("its lease is gone from {}", lease::REGISTRY));
    }
    Ok(match judged.is_empty() && faults.is_empty() {
        true => Check::recorded("host ids", ids),
        false => Check::new("host ids", ids, faults),
    })
}
