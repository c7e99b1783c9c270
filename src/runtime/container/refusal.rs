//! Which failures are refusals, and their line in the audit log.

use crate::audit::{Entry, Event};
use crate::store::Record;
use base::error::{Cause, Error};
use policy::Tier;

/// In a confined tier, a layer that can't be applied is a refusal.
pub(super) fn as_refusal(error: Error, tier: Tier) -> Error {
    if !error.is_unenforceable || error.is_refusal() || tier == Tier::Trusted {
        return error;
    }
    let why = format!(
        "can't be enforced here: {}",
        error.to_string().trim_end_matches('.')
    );
    let fix = "Correct that in the bundle or on the node. `stockade doctor` checks the node.";
    Error::refused(tier, why, fix).unenforceable()
}

/// Makes a refusal of an error that amounts to one, and records it.
pub(super) fn refuse(record: &Record, error: Error) -> Error {
    let error = as_refusal(error, record.choice().tier);
    Entry::about(Event::Refusal, record).note_if_refused(&error, record.audit_log.as_deref());
    error
}

/// Whether a container's user may not reach its program or its working folder.
pub fn is_unreadable(error: &Error) -> bool {
    error.errno() == Some(libc::EACCES)
}

/// A container that could not be made has no other line. The error itself may name an argument.
pub(super) fn note_failure(record: &Record, error: &Error) {
    if record.choice().tier > Tier::Trusted && !error.is_refusal() {
        let mut entry = Entry::about(Event::Failure, record)
            .showing(&record.confined, &record.decision().changes);
        let reason = match error.cause {
            Cause::Os(libc::EACCES) => {
                "its user may not execute its program, or enter its working folder"
            }
            Cause::ProgramNotInPath => {
                "its program is in no folder of its PATH that its user may enter"
            }
            _ => "it could not be made, for the reason that its caller was given",
        };
        entry.reason = Some(reason.into());
        entry.note(record.audit_log.as_deref());
    }
}
