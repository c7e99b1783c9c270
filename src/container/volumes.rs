//! Finds the running containers that write a volume which a new one is to write, without shared locks.

use std::path::PathBuf;

use crate::bundle::Spec;
use crate::error::Result;
use crate::policy::Choice;
use crate::policy::abilities::{HOST_LOCKS, POD_LOCKS};
use crate::store::{Container, Store};

/// An empty file in the folder of each container that has a volume and keeps its locks to itself. It
/// saves a native start from reading every record.
const OWN_LOCKS: &str = "own-locks";

/// What engines bind into every container of a pod.
const ENGINES_OWN: [&str; 6] = [
    "/dev/shm",
    "/dev/termination-log",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
];

/// As the spec has them. To resolve another container's could hang on its dead server.
fn written(spec: &Spec) -> Vec<PathBuf> {
    let volumes = spec.mounts.iter().filter(|mount| {
        mount.is_bind()
            && !mount.is_read_only()
            && !ENGINES_OWN.contains(&mount.destination.as_str())
    });
    volumes.map(|mount| PathBuf::from(&mount.source)).collect()
}

pub(super) fn mark(container: &Container) -> Result<()> {
    let record = &container.record;
    match record.choice().backend.can(&HOST_LOCKS) || written(record.spec()).is_empty() {
        true => Ok(()),
        false => container.folder.write(OWN_LOCKS, b"", 0o600),
    }
}

/// The folder that both write, and the other's id.
pub(super) fn unlocked(
    store: &Store,
    spec: &Spec,
    choice: &Choice,
) -> Result<Vec<(PathBuf, String)>> {
    let ours = Vec::from_iter(written(spec).iter().flat_map(|it| it.canonicalize()));
    let mut found = Vec::new();
    if ours.is_empty() {
        return Ok(found);
    }
    for id in store.ids()? {
        // What can't be read is some other command's to report.
        let folder = store.folder(&id).ok().flatten();
        let folder = folder.filter(|it| !choice.backend.can(&HOST_LOCKS) || it.has(OWN_LOCKS));
        let folder = folder.filter(|it| matches!(it.running(), Ok(Some(_))));
        let Some(other) = folder.and_then(|it| Container::load(it).ok()?) else {
            continue;
        };

        let their_guest = other.record.choice().guest_owner.as_ref().unwrap_or(&id);
        if choice.backend.can(&POD_LOCKS) && choice.guest_owner.as_ref() == Some(their_guest) {
            continue;
        }
        let common = |theirs: &PathBuf| {
            let deeper = |own: &PathBuf| match own.starts_with(theirs) {
                true => Some(own.clone()),
                false => theirs.starts_with(own).then(|| theirs.clone()),
            };
            ours.iter().find_map(deeper)
        };
        found.extend(
            written(other.record.spec())
                .iter()
                .find_map(common)
                .map(|path| (path, id)),
        );
    }
    Ok(found)
}
