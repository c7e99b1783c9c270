//! The most processes and threads that each user may have in a guest.
//!
//! It is an rlimit, because gVisor checks `pids.max` on only some forks, and a cap on the host would kill the guest.
//! It is the guest's and not one container's, because gVisor counts each user's processes across the whole guest.

use nix::sys::resource::Resource;
use rustix::io::Errno;
use rustix::process::{Pid, prlimit};

use super::cgroup;
use crate::tree;
use base::error::{Context, Result, bail, ensure};
use linux::enforce::rlimits::Rlimit;
use runtime::backend::AT_CAP;

const MOST_ROUNDS: usize = 100;

#[derive(Clone, Copy)]
pub struct ProcessCap(u64);

impl ProcessCap {
    pub fn of(limit: i64) -> Option<Self> {
        // The first process was born as the init's user, and gVisor goes on counting it as that user's.
        (limit > 0).then(|| Self(limit.unsigned_abs() - 1))
    }

    /// An exec is left out of gVisor's own count, and enough of them would reach the host's cap.
    pub fn ensure_room(self) -> Result<()> {
        let cap = self.0 + 1;
        ensure!((cgroup::threads_of_all()? as u64) < cap, "{AT_CAP} ({cap})");
        Ok(())
    }

    /// Gives a process the lower of the cap and the limit that it asks for.
    pub fn add_to(self, limits: &mut Vec<Rlimit>) {
        let resource = Resource::RLIMIT_NPROC;
        let asked = limits.extract_if(.., |it| it.resource == resource).last();
        let lower = |limit: Option<u64>| limit.map_or(self.0, |it| it.min(self.0));
        limits.push(Rlimit {
            resource,
            soft: lower(asked.map(|it| it.soft)),
            hard: lower(asked.map(|it| it.hard)),
        });
    }

    /// Sets the cap for every process, again and again until no process has been born with the old cap. Returns
    /// whether all took it: to raise a limit gVisor asks for the target's privilege, and not for the caller's.
    pub fn impose(self) -> Result<bool> {
        let limit = rustix::process::Rlimit {
            current: Some(self.0),
            maximum: Some(self.0),
        };
        for _ in 0..MOST_ROUNDS {
            let (mut is_settled, mut is_whole) = (true, true);
            for pid in tree::pids().into_iter().filter_map(Pid::from_raw) {
                match prlimit(Some(pid), rustix::process::Resource::Nproc, limit) {
                    Err(Errno::SRCH) => {}
                    Err(Errno::PERM) => is_whole = false,
                    Err(errno) => Err(errno).context("set the process cap in the guest")?,
                    Ok(old) => is_settled &= old.maximum == limit.maximum,
                }
            }
            if is_settled {
                return Ok(is_whole);
            }
        }
        bail!("the guest makes processes faster than their cap can be changed")
    }
}
