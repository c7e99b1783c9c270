//! Programs are run in an interpreter, so that every ABI is tested on any machine.

mod differential;
mod generate;
mod interpreter;
mod kernel;
mod merging;
mod profiles;
mod tiers;

use serde_json::{Value, json};

use super::action::Action;
use super::syscall::{Abi, SLOTS, Syscall};
use super::{Filter, Profile, compile};
use bundle::{Seccomp, SyscallArg, SyscallRule};
use generate::ABIS;
use interpreter::Call;
use sys::seccomp::Instruction;

const EPERM: Action = Action::Errno(libc::EPERM as u16);
const ENOSYS: Action = Action::NOT_IMPLEMENTED;

/// A profile that allows whatever `rules` do not name.
fn allowing(rules: Value) -> Value {
    json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules})
}

fn spec(value: Value) -> Seccomp {
    serde_json::from_value(value).unwrap()
}

fn from_bundle(value: Value) -> Profile {
    Profile::from_spec(&spec(value)).unwrap()
}

/// A bundle's profile of one rule, with an agent to notify.
fn with_rule(rule: Value) -> Profile {
    let mut profile = allowing(json!([rule]));
    profile["listenerPath"] = "/agent".into();
    from_bundle(profile)
}

fn tiers() -> [Profile; 2] {
    [Profile::standard().unwrap(), Profile::untrusted().unwrap()]
}

fn standard() -> Profile {
    Profile::standard().unwrap()
}

/// The same two profiles, read as a bundle's would be.
fn tier_specs() -> [Seccomp; 2] {
    let standard = include_str!("../../../seccomp/standard.json");
    let untrusted = include_str!("../../../seccomp/untrusted.json");
    [standard, untrusted].map(|text| serde_json::from_str(text).unwrap())
}

fn program(profiles: &[Profile]) -> Vec<Instruction> {
    Filter::compile(profiles).unwrap().program
}

fn program_of(spec: &Seccomp, native: Abi) -> Vec<Instruction> {
    compile::program(&[Profile::from_spec(spec).unwrap()], native).unwrap()
}

fn number(abi: Abi, name: &str) -> u32 {
    abi.number(Syscall::named(name).unwrap().slot(abi).unwrap())
}

/// What the profiles do with a native call. Missing arguments are zero.
fn outcome(profiles: &[Profile], name: &str, args: &[u64]) -> Action {
    let call = Call::new(Abi::NATIVE, number(Abi::NATIVE, name));
    call.with(args).run(&program(profiles))
}
