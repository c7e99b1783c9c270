//! Programs are run in an interpreter, so that every ABI is tested on any machine.

mod differential;
mod generate;
mod interpreter;
mod kernel;
mod merging;
mod profiles;
mod tiers;

use serde_json::Value;

use super::{
    Filter, Profile,
    action::Action,
    syscall::{Abi, Syscall},
};
use interpreter::Call;

const EPERM: Action = Action::Errno(libc::EPERM as u16);
const ENOSYS: Action = Action::NOT_IMPLEMENTED;

fn from_bundle(spec: Value) -> Profile {
    Profile::from_spec(&serde_json::from_value(spec).unwrap()).unwrap()
}

fn number(abi: Abi, name: &str) -> u32 {
    abi.number(Syscall::named(name).unwrap().slot(abi).unwrap())
}

/// What the profiles do with a native call. Missing arguments are zero.
fn outcome(profiles: &[Profile], name: &str, first: &[u64]) -> Action {
    let mut args = [0; 6];
    args[..first.len()].copy_from_slice(first);
    let call = Call {
        args,
        ..Call::new(Abi::NATIVE, number(Abi::NATIVE, name))
    };
    call.run(&Filter::compile(profiles).unwrap().program)
}
