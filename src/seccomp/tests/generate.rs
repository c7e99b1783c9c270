//! Seeded profiles, and calls that land on the edges of their rules.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::OPERATORS;

pub const ABIS: [(Abi, &str); 5] = [
    (Abi::X86_64, "SCMP_ARCH_X86_64"),
    (Abi::X32, "SCMP_ARCH_X32"),
    (Abi::I386, "SCMP_ARCH_X86"),
    (Abi::Aarch64, "SCMP_ARCH_AARCH64"),
    (Abi::Arm, "SCMP_ARCH_ARM"),
];

/// Few, so that rules meet on the same call. Some are neighbours, and some multiplexed on i386.
pub const CONTESTED: &[&str] = &[
    "read",
    "write",
    "close",
    "ioctl",
    "clone",
    "socket",
    "bind",
    "accept",
    "shmget",
    "socketcall",
    "mount",
];

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override these.
pub fn seeded(cases: u32) -> Config {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    proptest::test_runner::contextualize_config(config)
}

pub fn native() -> impl Strategy<Value = Abi> {
    select(vec![Abi::X86_64, Abi::Aarch64])
}

/// The ABIs that a kernel runs.
pub fn family(native: Abi) -> &'static [(Abi, &'static str)] {
    let (x86, arm) = ABIS.split_at(3);
    if native == Abi::X86_64 { x86 } else { arm }
}

/// An action's name, and its errno.
type Named = (&'static str, Option<u32>);

pub fn action() -> impl Strategy<Value = Named> {
    select(vec![
        ("SCMP_ACT_ALLOW", None),
        ("SCMP_ACT_ALLOW", None),
        ("SCMP_ACT_ALLOW", None),
        ("SCMP_ACT_ERRNO", None),
        ("SCMP_ACT_ERRNO", Some(0)),
        ("SCMP_ACT_ERRNO", Some(13)),
        ("SCMP_ACT_ERRNO", Some(38)),
        ("SCMP_ACT_ERRNO", Some(95)),
        ("SCMP_ACT_LOG", None),
        ("SCMP_ACT_TRACE", Some(7)),
        ("SCMP_ACT_TRAP", None),
        ("SCMP_ACT_KILL", None),
        ("SCMP_ACT_KILL_PROCESS", None),
    ])
}

fn value() -> impl Strategy<Value = u64> {
    let half = || prop_oneof![4 => 0..6u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    (prop_oneof![Just(0), half()], half())
        .prop_map(|(high, low)| u64::from(high) << 32 | u64::from(low))
}

pub fn conditions() -> impl Strategy<Value = Vec<SyscallArg>> {
    let index = prop_oneof![0..2u32, 0..6u32];
    let parts = (index, select(OPERATORS), value(), value());
    let one = parts.prop_map(|(index, op, value, value_two)| SyscallArg {
        index,
        value,
        value_two,
        op: op.into(),
    });
    prop::collection::vec(one, 0..4)
}

pub fn applies_to(rule: &SyscallRule, name: &str) -> bool {
    rule.names.iter().any(|it| it == name)
}

/// Such conditions are alternatives.
pub fn repeats_an_argument(args: &[SyscallArg]) -> bool {
    (0..6).any(|index| args.iter().filter(|arg| arg.index == index).count() > 1)
}

pub fn rule(names: &[&str], (action, errno_ret): Named, args: Vec<SyscallArg>) -> SyscallRule {
    SyscallRule {
        names: names.iter().map(|&name| name.into()).collect(),
        action: action.into(),
        errno_ret,
        args,
    }
}

pub fn profile(default: Named, architectures: &[&str], syscalls: Vec<SyscallRule>) -> Seccomp {
    Seccomp {
        default_action: default.0.into(),
        default_errno_ret: default.1,
        architectures: architectures.iter().map(|&name| name.into()).collect(),
        syscalls,
        ..Seccomp::default()
    }
}

/// Profiles of these rules, with any default action and any architectures.
pub fn profiles(rules: impl Strategy<Value = Vec<SyscallRule>>) -> impl Strategy<Value = Seccomp> {
    let architectures = subsequence(ABIS.map(|abi| abi.1).to_vec(), 0..=5);
    (action(), architectures, rules)
        .prop_map(|(default, architectures, rules)| profile(default, &architectures, rules))
}

/// A long list of calls, and rules that overlap and contradict each other in every way.
pub fn tangled() -> impl Strategy<Value = Seccomp> {
    let names: Vec<_> = Syscall::all().map(Syscall::name).collect();
    let bulk = (subsequence(names, 0..400), action()).prop_map(|(mut names, action)| {
        names.retain(|name| !CONTESTED.contains(name));
        rule(&names, action, Vec::new())
    });
    let contested = (subsequence(CONTESTED, 1..4), action(), conditions())
        .prop_map(|(names, action, args)| rule(&names, action, args));
    let rules = (bulk, prop::collection::vec(contested, 0..10));
    profiles(rules.prop_map(|(bulk, contested)| [vec![bulk], contested].concat()))
}

/// Every number of the ABI, and for each call with conditions, arguments around their operands.
pub fn calls(abi: Abi, specs: &[Seccomp]) -> Vec<Call> {
    let in_slot = |slot| Call::new(abi, abi.number(slot));
    let mut calls = Vec::from_iter((0..SLOTS).map(in_slot));
    calls.push(Call::new(abi, abi.number(SLOTS) + 0x1000));
    let rules: Vec<_> = specs.iter().flat_map(|spec| &spec.syscalls).collect();
    for rule in &rules {
        for call in rule.names.iter().filter_map(|name| Syscall::named(name)) {
            let multiplexed = call.multiplexed().filter(|_| abi == Abi::I386);
            if rule.args.is_empty() && multiplexed.is_none() {
                continue;
            }
            let related = rules.iter().filter(|other| applies_to(other, call.name()));
            let related: Vec<_> = related.flat_map(|other| &other.args).collect();
            for args in arguments(&rule.args, &related) {
                calls.extend(call.slot(abi).map(|slot| in_slot(slot).with(&args)));
                if let Some((slot, selector)) = multiplexed {
                    calls.push(in_slot(slot).with(&args).with(&[selector]));
                }
            }
        }
    }
    calls
}

/// Starts from arguments that pass `own`, and moves one at a time to an edge of `related`.
fn arguments(own: &[SyscallArg], related: &[&SyscallArg]) -> Vec<[u64; 6]> {
    let passing = |arg: &SyscallArg| match arg.op.as_str() {
        "SCMP_CMP_MASKED_EQ" => arg.value_two,
        "SCMP_CMP_GT" | "SCMP_CMP_NE" => arg.value.wrapping_add(1),
        "SCMP_CMP_LT" => arg.value.wrapping_sub(1),
        _ => arg.value,
    };
    let mut base = [0; 6];
    for arg in own {
        base[arg.index as usize] = passing(arg);
    }
    let mut all = vec![base];
    for arg in related {
        for step in [0, 1, -1, 1 << 32, -1 << 32, (1 << 32) - 1, 1 - (1 << 32)] {
            let mut args = base;
            args[arg.index as usize] = passing(arg).wrapping_add_signed(step);
            all.push(args);
        }
    }
    all
}
