//! A volume has one writer where locks don't hold.
//!
//! A guest keeps file locks to itself, so two writers can corrupt a database and both report success.

use super::confiner::Confiner;
use super::facts::Rival;
use super::keys::Lockless;
use base::error::{Error, Result};

/// With the value `true`, the user's word that no lock matters on any of the container's volumes.
pub const NOLOCK_ANNOTATION: &str = "dev.stockade.nolock";

pub(super) fn admit(confiner: &Confiner, rivals: &[Rival]) -> Result<()> {
    let rule = confiner.rules.lockless_volumes;
    let is_forbidden = |rival: &Rival| rule == Lockless::Refuse || rival.forbids_sharing;
    let is_refused = |rival: &&Rival| {
        !rival.is_in_same_guest
            && (is_forbidden(rival) || (rule == Lockless::IfAsked && !rival.is_agreed))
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
    Err(Error::refused(confiner.tier, why, fix))
}

/// Those that are let in without the word of both: in one gVisor pod, or by the operator.
pub(super) fn warnings(rivals: &[Rival]) -> impl Iterator<Item = String> {
    rivals.iter().filter(|it| !it.is_agreed).map(|Rival { name, path, .. }| {
        format!("{name} also writes {path:?}, and a guest keeps file locks to itself: a database that both write can be corrupted")
    })
}
