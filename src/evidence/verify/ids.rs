//! A container's leased ids.

use super::Check;
use super::process::{self, HostProcess};
use base::error::{Context, Result};
use bundle::lease::is_within;
use policy::abilities::HOST_PROCESSES;
use runtime::audit::HostIds;
use runtime::store::{Container, lease};

/// Of a guest's processes on the host, these act on files for the workload.
const FILE_SERVERS: [&str; 2] = ["runsc-gofer", "virtiofsd"];

pub fn check(container: &Container, ids: HostIds, members: &[HostProcess]) -> Result<Check> {
    let first = ids.first.context("the record has no lease")?;
    let is_native = container.record.choice().backend.can(&HOST_PROCESSES);
    let acts_for_it = |it: &&HostProcess| {
        is_native
            || process::program(it.pid).is_some_and(|name| FILE_SERVERS.contains(&name.as_str()))
    };
    let judged = Vec::from_iter(members.iter().filter(acts_for_it));
    let stranger = |it: &&HostProcess| {
        ["Uid", "Gid", "Groups"].into_iter().find_map(|field| {
            let id = it
                .ids(field)
                .into_iter()
                .find(|&id| !is_within(first, id))?;
            Some(format!("pid {} has the host's id {id}", it.pid))
        })
    };
    let lost = (!lease::is_held(&container.folder, first)?)
        .then(|| format!("its lease is gone from {}", lease::REGISTRY));
    Ok(match judged.is_empty() && lost.is_none() {
        true => Check::recorded("host ids", ids),
        false => Check::new(
            "host ids",
            ids,
            judged.iter().filter_map(stranger).chain(lost),
        ),
    })
}
