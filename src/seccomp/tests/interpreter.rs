//! The part of classic BPF that the kernel can evaluate for its cache of allowed calls.

use super::{Abi, Action, Instruction};

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub arch: u32,
    pub number: u32,
    pub args: [u64; 6],
}

impl Call {
    pub fn new(abi: Abi, number: u32) -> Self {
        Self {
            arch: abi.audit_arch(),
            number,
            args: [0; 6],
        }
    }

    /// The same call with these first arguments.
    pub fn with(mut self, args: &[u64]) -> Self {
        self.args[..args.len()].copy_from_slice(args);
        self
    }

    pub fn run(&self, program: &[Instruction]) -> Action {
        self.trace(program).0
    }

    /// The action, and whether an argument was read on the way, which rules out caching.
    pub fn trace(&self, program: &[Instruction]) -> (Action, bool) {
        let (mut at, mut accumulator, mut read_argument) = (0, 0, false);
        loop {
            let Instruction { code, jt, jf, k } = program[at];
            let skip = |holds| usize::from(if holds { jt } else { jf });
            at += 1;
            match code {
                0x20 => {
                    accumulator = self.word(k as usize);
                    read_argument |= k > 4;
                }
                0x54 => accumulator &= k,
                0x05 => at += k as usize,
                0x15 => at += skip(accumulator == k),
                0x25 => at += skip(accumulator > k),
                0x35 => at += skip(accumulator >= k),
                0x45 => at += skip(accumulator & k != 0),
                0x06 => return (decode(k), read_argument),
                _ => panic!("unexpected opcode {code:#x}"),
            }
        }
    }

    fn word(&self, offset: usize) -> u32 {
        match offset {
            0 => self.number,
            4 => self.arch,
            _ => (self.args[offset / 8 - 2] >> (offset % 8 * 8)) as u32,
        }
    }
}

fn decode(value: u32) -> Action {
    match (value >> 16, value as u16) {
        (0x7fff, 0) => Action::Allow,
        (0x7ffc, 0) => Action::Log,
        (0x7ff0, message) => Action::Trace(message),
        (0x7fc0, 0) => Action::Notify,
        (0x0005, errno) => Action::Errno(errno),
        (0x0003, 0) => Action::Trap,
        (0x0000, 0) => Action::KillThread,
        (0x8000, 0) => Action::KillProcess,
        _ => panic!("unexpected return value {value:#x}"),
    }
}
