//! The room on a sandbox's disk, as a command that writes to it sees that.

use super::client::Sandbox;
use super::report::{Ending, Report};
use crate::disk::{self, Reservation};
use linux::host;

impl Sandbox {
    /// Hold it while writing.
    pub(super) fn reserve(&self) -> Option<Reservation> {
        Reservation::ask(self.home.folder.path())
    }

    /// Inside, a full host looks like a full disk, which a larger `--disk` would not mend.
    pub(super) fn note_full_host(&self, reservation: Option<&Reservation>, report: &mut Report) {
        let is_full = || self.description.disk.is_some() && disk::is_host_full();
        let reason = |so| {
            Some(format!(
                "the host has no room left in {}, so {so}",
                host::DATA
            ))
        };
        let is_unexplained = report.own_status() != 0 && report.reason.is_none();
        match reservation {
            Some(_) if is_unexplained && is_full() => {
                report.reason = reason("the sandbox's disk fills before it has its full size")
            }
            // Release 0.1 made this sandbox, and reserved nothing.
            None if is_full() => {
                (report.ended, report.reason) =
                    (Ending::Failed, reason("what the sandbox wrote may be lost"))
            }
            _ => {}
        }
    }
}
