//! Leases a new container its ids.

use super::refusal::refuse;
use crate::store::{Folder, Record, lease};
use base::error::{Error, Result};
use bundle::lease::COUNT;

/// `of_spare` is the lease of a spare guest that the container has taken.
pub(super) fn lease(record: &mut Record, folder: &Folder, of_spare: Option<u32>) -> Result<()> {
    let ids = &record.decision().ids;
    let Some(range @ (start, count)) = ids.range else {
        return Ok(());
    };
    let exhausted = || {
        let lack = if lease::slots(range).is_ok_and(|it| it.is_empty()) {
            "lies among the ids of the host's users, /etc/subuid or the kubelet"
        } else {
            "has no more that are free"
        };
        let why = format!(
            "leases {COUNT} ids to each container or pod, and host_id_range ({start}:{count}) {lack}"
        );
        let policy = record.decision().policy_path.display();
        let fix = format!("Set another range in {policy}, or delete the containers that hold it.");
        Error::refused(record.choice().tier, why, fix)
    };
    let first = lease::take(folder, range, ids.first.or(of_spare))
        .map_err(Error::unenforceable)
        .and_then(|it| it.ok_or_else(exhausted));
    let first = first.map_err(|error| refuse(record, error))?;
    record.confined.follow_lease(first);
    Ok(())
}
