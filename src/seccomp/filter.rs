//! A compiled filter, as it is stored and installed.

use std::os::fd::OwnedFd;

use libc::{
    SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
    SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
};

use super::compile;
use super::profile::{Listener, Profile};
use super::syscall::Abi;
use base::error::{Context, Result, ensure};
use sys::seccomp::{self, Instruction};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub program: Vec<Instruction>,
    pub flags: libc::c_ulong,
    /// Where to send the descriptor that [`Self::install`] returns.
    pub listener: Option<Listener>,
}

impl Filter {
    /// One program that gives every call the strictest action of any of the profiles.
    pub fn compile(profiles: &[Profile]) -> Result<Self> {
        let notifying = profiles.iter().filter(|profile| profile.notifies());
        let mut listeners = notifying.map(|profile| &profile.listener);
        let listener = listeners.next();
        ensure!(
            listeners.all(|other| Some(other) == listener),
            "two seccomp profiles notify different listeners, and a filter has only one"
        );
        let mut flags = profiles.iter().fold(0, |any, it| any | it.flags);
        let common = profiles.iter().fold(flags, |all, it| all & it.flags);
        // This flag turns a mitigation off, so every profile has to agree to it.
        if common & SECCOMP_FILTER_FLAG_SPEC_ALLOW == 0 {
            flags &= !SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        }
        match listener {
            Some(_) => flags |= SECCOMP_FILTER_FLAG_NEW_LISTENER,
            // The kernel rejects this flag without a listener.
            None => flags &= !SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        }
        base::log::debug(format_args!("seccomp filter flags: {flags}"));
        Ok(Self {
            program: compile::program(profiles, Abi::NATIVE)?,
            flags,
            listener: listener.cloned(),
        })
    }

    /// Confines the calling thread, which needs no_new_privs or `CAP_SYS_ADMIN`. Returns the
    /// descriptor for the agent if the filter [notifies](Self::notifies).
    pub fn install(&self) -> Result<Option<OwnedFd>> {
        seccomp::set_filter(&self.program, self.flags).context("install the seccomp filter")
    }

    /// Makes it allow what it would log, and drops its flags. Returns whether it logged anything.
    pub fn stop_logging(&mut self) -> bool {
        let mut logged = self.flags & libc::SECCOMP_FILTER_FLAG_LOG != 0;
        self.flags &= SECCOMP_FILTER_FLAG_NEW_LISTENER;
        for it in &mut self.program {
            if (u32::from(it.code), it.k) == (libc::BPF_RET, libc::SECCOMP_RET_LOG) {
                (it.k, logged) = (libc::SECCOMP_RET_ALLOW, true);
            }
        }
        logged
    }

    pub fn notifies(&self) -> bool {
        self.listener.is_some()
    }
}
