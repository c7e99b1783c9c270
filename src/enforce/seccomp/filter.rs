//! A compiled filter, as it is stored and installed.

use std::os::fd::OwnedFd;

use libc::{
    SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
    SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
};
use serde::{Deserialize, Serialize};

use super::{
    compile,
    profile::{Listener, Profile},
    syscall::Abi,
};
use crate::{
    error::{Context, Result, ensure},
    sys::seccomp::{self, Instruction},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    #[serde(with = "hex")]
    pub(super) program: Vec<Instruction>,
    pub(super) flags: libc::c_ulong,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    listener: Option<Listener>,
}

impl Filter {
    /// One program that gives every call the strictest action of any of the profiles.
    pub fn compile(profiles: &[Profile]) -> Result<Self> {
        let mut listeners = profiles
            .iter()
            .filter(|profile| profile.notifies())
            .map(|profile| &profile.listener);
        let listener = listeners.next();
        ensure!(
            listeners.all(|other| Some(other) == listener),
            "two seccomp profiles notify different listeners, and a filter has only one"
        );
        let mut flags = profiles
            .iter()
            .fold(0, |flags, profile| flags | profile.flags);
        // This flag turns a mitigation off, so every profile has to agree to it.
        if profiles
            .iter()
            .any(|profile| profile.flags & SECCOMP_FILTER_FLAG_SPEC_ALLOW == 0)
        {
            flags &= !SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        }
        match listener {
            Some(_) => flags |= SECCOMP_FILTER_FLAG_NEW_LISTENER,
            // The kernel rejects this flag without a listener.
            None => flags &= !SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        }
        crate::log::debug(format_args!("seccomp filter flags: {flags}"));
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

    pub fn notifies(&self) -> bool {
        self.listener.is_some()
    }

    /// Where to send the descriptor that [`Self::install`] returns.
    pub fn listener(&self) -> Option<&Listener> {
        self.listener.as_ref()
    }
}

/// A program as one string, with 16 hexadecimal digits for each instruction.
mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Instruction;

    pub fn serialize<S: Serializer>(program: &[Instruction], out: S) -> Result<S::Ok, S::Error> {
        let mut text = String::with_capacity(16 * program.len());
        for &Instruction { code, jt, jf, k } in program {
            let bits =
                u64::from(code) << 48 | u64::from(jt) << 40 | u64::from(jf) << 32 | u64::from(k);
            let digit = |place: u32| b"0123456789abcdef"[(bits >> (4 * place)) as usize & 15];
            text.extend((0..16).rev().map(digit).map(char::from));
        }
        out.serialize_str(&text)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Instruction>, D::Error> {
        let text = String::deserialize(input)?;
        let instruction = |start: usize| {
            let bits = u64::from_str_radix(text.get(start..start + 16)?, 16).ok()?;
            Some(Instruction {
                code: (bits >> 48) as u16,
                jt: (bits >> 40) as u8,
                jf: (bits >> 32) as u8,
                k: bits as u32,
            })
        };
        let program: Option<_> = (0..text.len()).step_by(16).map(instruction).collect();
        program.ok_or_else(|| D::Error::custom("the stored seccomp program is damaged"))
    }
}
