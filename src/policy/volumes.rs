//! A volume has one writer where locks don't hold.
//!
//! A guest keeps file locks to itself, so two writers can corrupt a database and both report success.

use std::path::Path;

use super::{Confiner, Decision, Lockless, Rival};
use base::error::Result;
use bundle::{Mount, Spec};

/// With the value `true`, it declares that no lock matters on any of the container's volumes.
pub const NOLOCK_ANNOTATION: &str = "dev.stockade.nolock";

/// The files that engines bind into every container of a pod.
const ENGINES_FILES: [&str; 5] = [
    "/dev/termination-log",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
];

/// The same for folders, which have the same last name on the host.
const ENGINES_FOLDERS: [&str; 2] = ["/dev/shm", "/run/secrets"];

pub fn is_writable(mount: &Mount) -> bool {
    mount.is_bind() && !mount.is_read_only()
}

/// Whether it is one of the files or folders that an engine gives every container.
pub fn is_engines(mount: &Mount) -> bool {
    let at = mount.destination.as_str();
    ENGINES_FILES.contains(&at)
        || ENGINES_FOLDERS.contains(&at)
            && Path::new(&mount.source).file_name() == Path::new(at).file_name()
}

/// A container's volumes: its writable binds, but for an engine's own.
pub fn of(spec: &Spec) -> impl Iterator<Item = &Mount> {
    let writable = spec.mounts.iter().filter(|it| is_writable(it));
    writable.filter(|it| !is_engines(it))
}

pub fn is_annotated_nolock(spec: &Spec) -> bool {
    spec.annotation(NOLOCK_ANNOTATION) == Some("true")
}

impl Decision {
    /// Whether no container that shares no locks with this one may write its volumes, whatever either declares.
    pub fn forbids_sharing(&self) -> bool {
        self.rules.as_ref().map(|it| it.lockless_volumes) == Some(Lockless::Refuse)
    }

    /// Whether the operator has declared for this container that no lock matters on its volumes.
    pub fn needs_no_locks(&self) -> bool {
        self.rules.as_ref().map(|it| it.lockless_volumes) == Some(Lockless::Allow)
    }
}

pub(super) fn admit(confiner: &Confiner, rivals: &[Rival]) -> Result<()> {
    let rule = confiner.rules.lockless_volumes;
    let is_forbidden = |rival: &Rival| rule == Lockless::Refuse || rival.forbids_sharing;
    let is_refused = |rival: &&Rival| {
        !rival.is_in_same_guest
            && (is_forbidden(rival) || (rule == Lockless::IfAsked && !rival.both_say_nolock))
    };
    let Some(rival) = rivals.iter().find(is_refused) else {
        return Ok(());
    };
    let why = format!(
        "allows a volume one writer where file locks don't hold, and {} also writes {:?}. \
        A guest keeps file locks to itself, so a database that both write could be corrupted",
        rival.name, rival.path
    );
    let ways = "Do the work in one sandbox, or give a Deployment `strategy: Recreate`";
    let fix = match (is_forbidden(rival), rule) {
        (true, Lockless::Refuse) => format!(
            "{ways}. Nobody's word that no lock matters counts with {}.",
            confiner.setting("lockless_volumes = \"refuse\"")
        ),
        (true, _) => format!("{ways}. The other was started with lockless_volumes = \"refuse\"."),
        (false, _) => format!(
            "{ways}. If no lock matters there, say so for every writer, with :nolock on -v or the annotation {NOLOCK_ANNOTATION}=true."
        ),
    };
    confiner.refuse(why, fix)
}

/// About the rivals that are let in although not both declared `nolock`: those that the operator allows, and
/// those of one guest that mount a folder and a part of it.
pub(super) fn warnings(rivals: &[Rival]) -> impl Iterator<Item = String> {
    rivals.iter().filter(|it| !it.both_say_nolock).map(|rival| {
        let Rival { name, path, .. } = rival;
        let why = match rival.is_in_same_guest {
            true => "through another mount, with which it shares no file lock",
            false => "and a guest keeps file locks to itself",
        };
        format!("{name} also writes {path:?}, {why}: a database that both write can be corrupted")
    })
}
