//! Says what the merged filter does with one call.

use serde::Serialize;

use super::condition::Guard;
use super::decision::{Decisions, Verdict};
use super::profile::Profile;
use super::syscall::{Abi, Syscall};
use base::error::{Context, Result};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Explanation {
    pub syscall: &'static str,
    /// In the native ABI.
    pub number: u32,
    /// The first that matches decides. The last has no conditions.
    pub cases: Vec<Case>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Case {
    /// All must hold, such as `arg0 == 0x10`.
    pub conditions: Vec<String>,
    /// Such as `allow` or `errno EPERM`.
    pub action: String,
    /// Whether the action logs the call, and lets it run.
    pub only_logs: bool,
    /// The position of the profile that decided: the first, if several ask for this action.
    pub profile: usize,
}

pub fn explain(profiles: &[Profile], syscall: &str) -> Result<Explanation> {
    let call = Syscall::named(syscall).with_context(|| Syscall::unknown(syscall))?;
    let missing = || format!("{} has no system call {syscall:?}", std::env::consts::ARCH);
    let slot = call.slot(Abi::NATIVE).with_context(missing)?;
    let decision = Decisions::new(profiles, Abi::NATIVE, Abi::NATIVE)
        .attributed(slot)?
        .simplified(|one, other| (one.action, one.profile) == (other.action, other.profile));
    let case = |(guard, verdict): (&Guard, Verdict)| Case {
        conditions: guard.conditions().iter().map(ToString::to_string).collect(),
        action: verdict.action.to_string(),
        only_logs: verdict.action == super::action::Action::Log,
        profile: verdict.profile,
    };
    Ok(Explanation {
        syscall: call.name(),
        number: Abi::NATIVE.number(slot),
        cases: decision.cases(&Guard::default()).map(case).collect(),
    })
}
