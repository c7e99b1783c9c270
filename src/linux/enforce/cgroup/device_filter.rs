//! Compiles a device policy to the eBPF program that stands in for the devices controller on v2.

use super::devices::{ANY_ACCESS, DevicePolicy, Exception};
use sys::bpf::Instruction;

const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const MOVE_REGISTER: u8 = 0xbf;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

// Registers. The context is a `bpf_cgroup_dev_ctx`: access and type, major, minor.
const VERDICT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const SCRATCH: u8 = 4;

const MAJOR_OFFSET: i16 = 4;
const MINOR_OFFSET: i16 = 8;
const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;

pub fn compile(policy: &DevicePolicy) -> Vec<Instruction> {
    let exceptions = policy.exceptions.iter();
    let checks = exceptions.flat_map(|it| check(it, !policy.allow_by_default));
    checks.chain(verdict(policy.allow_by_default)).collect()
}

/// Returns `allow` if the request matches, and otherwise falls out of its end.
///
/// Each check loads what it tests. With nothing carried from one to the next, the verifier sees
/// every path arrive in the same state, and its work stays linear.
fn check(exception: &Exception, allow: bool) -> Vec<Instruction> {
    let load = |register, offset| Instruction::new(LOAD_WORD, register, CONTEXT, offset, 0);
    let with = |code, register, operand| Instruction::new(code, register, 0, 0, operand);
    let kind = if exception.block { BLOCK } else { CHARACTER };
    let mut code = vec![
        load(KIND, 0),
        Instruction::new(MOVE_REGISTER, ACCESS, KIND, 0, 0),
        with(AND, KIND, 0xffff),
        with(SKIP_UNLESS_EQUAL, KIND, kind),
    ];
    let Exception { major, minor, .. } = *exception;
    for (offset, number) in [(MAJOR_OFFSET, major), (MINOR_OFFSET, minor)] {
        if let Some(number) = number {
            code.push(load(SCRATCH, offset));
            code.push(with(SKIP_UNLESS_EQUAL, SCRATCH, number as i32));
        }
    }
    if exception.access != ANY_ACCESS {
        // As on v1, a grant must cover all that is asked for, and a denial any part of it.
        let (mask, skip) = if allow {
            (ANY_ACCESS & !exception.access, SKIP_UNLESS_EQUAL)
        } else {
            (exception.access, SKIP_IF_EQUAL)
        };
        code.push(with(SHIFT_RIGHT, ACCESS, 16));
        code.push(with(AND, ACCESS, mask.into()));
        code.push(with(skip, ACCESS, 0));
    }
    code.extend(verdict(allow));
    for (following, instruction) in (0..).zip(code.iter_mut().rev()) {
        if matches!(instruction.code, SKIP_IF_EQUAL | SKIP_UNLESS_EQUAL) {
            instruction.offset = following;
        }
    }
    code
}

fn verdict(allow: bool) -> [Instruction; 2] {
    [
        Instruction::new(MOVE, VERDICT, 0, 0, allow.into()),
        Instruction::new(EXIT, 0, 0, 0, 0),
    ]
}
