//! Compares programs and tables with libseccomp's.

use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use proptest::{prelude::*, sample::subsequence};

use super::generate::{CONTESTED, rule};
use super::*;

fn arch(abi: Abi) -> ScmpArch {
    ABIS[abi as usize].1.parse().unwrap()
}

fn action(name: &str, errno: Option<u32>) -> ScmpAction {
    ScmpAction::from_str(name, Some(errno.unwrap_or(1) as i32)).unwrap()
}

fn comparison(arg: &SyscallArg) -> ScmpArgCompare {
    let (operator, operand) = match arg.op.as_str() {
        "SCMP_CMP_MASKED_EQ" => (ScmpCompareOp::MaskedEqual(arg.value), arg.value_two),
        op => (op.parse().unwrap(), arg.value),
    };
    ScmpArgCompare::new(arg.index, operator, operand)
}

/// libseccomp forgets to load the call's number if its first rule is for a call that the ABI
/// lacks. Generated profiles have a rule for this call, which is put first.
const ANCHOR: &str = "exit";

/// Gives libseccomp the profile in the way runc does.
fn reference(spec: &Seccomp, abis: &[Abi]) -> Vec<Instruction> {
    let default = action(&spec.default_action, spec.default_errno_ret);
    let mut filter = ScmpFilterContext::new(default).unwrap();
    for &abi in abis {
        filter.add_arch(arch(abi)).unwrap();
    }
    if !abis.contains(&Abi::NATIVE) {
        filter.remove_arch(ScmpArch::Native).unwrap();
    }
    for rule in &spec.syscalls {
        let action = action(&rule.action, rule.errno_ret);
        let comparisons: Vec<_> = rule.args.iter().map(comparison).collect();
        let groups = if generate::repeats_an_argument(&rule.args) {
            comparisons.chunks(1).collect()
        } else {
            vec![&comparisons[..]]
        };
        for name in rule.names.iter().filter(|_| action != default) {
            let call = ScmpSyscall::from_name(name).unwrap();
            for group in &groups {
                filter.add_rule_conditional(action, call, group).unwrap();
            }
            if name == ANCHOR {
                filter.set_syscall_priority(call, u8::MAX).unwrap();
            }
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    filter.export_bpf(&file).unwrap();
    let bytes = std::fs::read(&file).unwrap();
    let instruction = |raw: &[u8]| Instruction {
        code: u16::from_le_bytes([raw[0], raw[1]]),
        jt: raw[2],
        jf: raw[3],
        k: u32::from_le_bytes([raw[4], raw[5], raw[6], raw[7]]),
    };
    bytes.chunks(8).map(instruction).collect()
}

/// The number by libseccomp's table, which gives a placeholder for a call that i386 multiplexes.
fn their_number(name: &str, abi: Abi) -> Option<u32> {
    let call = ScmpSyscall::from_name_by_arch(name, arch(abi)).ok()?;
    call.as_raw_syscall().try_into().ok()
}

/// The calls that this version of libseccomp knows wherever we do.
fn common_names() -> Vec<&'static str> {
    let known = |call: &Syscall| {
        let theirs = |abi| their_number(call.name(), abi).is_some() || call.multiplexed().is_some();
        let agrees = |&(abi, _): &(Abi, _)| call.slot(abi).is_none() || theirs(abi);
        // Two names for one number on arm.
        !call.name().contains("sync_file_range") && ABIS.iter().all(agrees)
    };
    Syscall::all().filter(known).map(Syscall::name).collect()
}

fn assert_agreement(spec: &Seccomp, native: Abi) {
    let family = generate::family(native).iter();
    let listed = family.filter(|it| it.0 == native || spec.architectures.contains(&it.1.into()));
    let abis: Vec<_> = listed.map(|it| it.0).collect();
    let theirs = reference(spec, &abis);
    let ours = program_of(spec, native);
    let permissive = ["SCMP_ACT_ALLOW", "SCMP_ACT_LOG", "SCMP_ACT_TRACE"];
    let stubbed = !permissive.contains(&spec.default_action.as_str());
    for (abi, _) in ABIS {
        let names = spec.syscalls.iter().flat_map(|rule| &rule.names);
        let newest = names
            .filter_map(|name| Syscall::named(name)?.slot(abi))
            .max()
            .filter(|&slot| slot > 0 && stubbed && abis.contains(&abi))
            .map_or(u32::MAX, |slot| abi.number(slot));
        for call in generate::calls(abi, std::slice::from_ref(spec)) {
            let multiplexer = abi == Abi::I386 && matches!(call.number, 102 | 117);
            // runc puts this check in front of libseccomp's program.
            match (call.number > newest, multiplexer) {
                (true, true) => {}
                (true, false) => assert_eq!(call.run(&ours), ENOSYS, "{call:x?}"),
                (false, _) => assert_eq!(call.run(&ours), call.run(&theirs), "{call:x?}"),
            }
        }
    }
}

/// Leaves out what libseccomp rejects or leaves open: conditions that overlap and differ in action.
/// Alternatives are equalities, because libseccomp 2.5 miscompiles others: it takes 3 to be
/// "at most 2 or at least 2^32". The tests of merging check those against the rules themselves.
fn unambiguous() -> impl Strategy<Value = Seccomp> {
    let long_list = (subsequence(common_names(), 0..250), generate::action());
    let bulk = prop::collection::vec(long_list, 0..3);
    let conditional = (generate::action(), generate::conditions());
    let contested = prop::collection::vec(conditional, CONTESTED.len());
    generate::profiles((bulk, contested).prop_map(|(bulk, contested)| {
        let mut rules = vec![rule(&[ANCHOR], ("SCMP_ACT_ERRNO", Some(99)), Vec::new())];
        let mut taken = Vec::new();
        for (mut names, action) in bulk {
            let multiplexed = |name| Syscall::named(name).unwrap().multiplexed().is_some();
            names.retain(|name| !CONTESTED.contains(name));
            names.retain(|name| !(multiplexed(name) && taken.contains(name)));
            taken.extend(&names);
            rules.push(rule(&names, action, Vec::new()));
        }
        for (&name, (action, mut args)) in CONTESTED.iter().zip(contested) {
            if generate::repeats_an_argument(&args) {
                for arg in &mut args {
                    arg.op = "SCMP_CMP_EQ".into();
                }
            }
            if name != "socketcall" || args.is_empty() {
                rules.push(rule(&[name], action, args));
            }
        }
        rules
    }))
}

proptest! {
    #![proptest_config(generate::seeded(128))]

    #[test]
    fn programs_decide_as_libseccomps_do(spec in unambiguous(), native in generate::native()) {
        assert_agreement(&spec, native);
    }
}

#[test]
fn jumps_longer_than_255_instructions_arrive() {
    let names = common_names().into_iter().step_by(3).zip(0..);
    let direct = names.filter(|(name, _)| !matches!(*name, "ipc" | "socketcall"));
    let rules = direct.map(|(name, n)| {
        let equal = json!({"index": 1 + n % 5, "op": "SCMP_CMP_EQ", "value": n});
        json!({"names": [name], "action": "SCMP_ACT_ERRNO", "errnoRet": 2 + n % 9, "args": [equal]})
    });
    let mut spec = spec(allowing(rules.collect()));
    spec.architectures = ABIS.map(|abi| abi.1.into()).into();
    for native in [Abi::X86_64, Abi::Aarch64] {
        let program = program_of(&spec, native);
        assert!(program.iter().any(|instruction| instruction.code == 0x05));
        assert_agreement(&spec, native);
    }
}

#[test]
fn a_rule_without_conditions_overrides_those_with_them_in_either_order() {
    let above = json!({"index": 2, "op": "SCMP_CMP_GT", "value": 9});
    let with = json!({"names": ["read"], "action": "SCMP_ACT_TRAP", "args": [above]});
    let without = json!({"names": ["read"], "action": "SCMP_ACT_LOG"});
    for rules in [json!([with, without]), json!([without, with])] {
        assert_agreement(&spec(allowing(rules)), Abi::NATIVE);
    }
}

#[test]
fn an_unknown_architecture_is_killed() {
    let spec = generate::profile(("SCMP_ACT_ALLOW", None), &["SCMP_ARCH_RISCV64"], Vec::new());
    let program = program_of(&spec, Abi::NATIVE);
    let mut call = Call::new(Abi::NATIVE, 0);
    call.arch = 0xc000_00f3;
    assert_eq!(call.run(&program), Action::KillThread);
}

#[test]
fn every_number_that_libseccomp_knows_has_the_same_name_here() {
    for (abi, _) in ABIS {
        let mut compared = 0;
        for slot in 0..SLOTS {
            let theirs = ScmpSyscall::from_raw_syscall(abi.number(slot) as i32);
            let Ok(name) = theirs.get_name_by_arch(arch(abi)) else {
                continue;
            };
            let ours = Syscall::named(&name).and_then(|call| call.slot(abi));
            assert_eq!(ours, Some(slot), "{name} in {abi:?}");
            compared += 1;
        }
        assert!(compared > 300, "only {compared} calls of {abi:?}");
    }
}

#[test]
fn the_table_has_the_calls_of_linux_6_18() {
    assert_eq!(number(Abi::X86_64, "uprobe"), 336);
    for (abi, _) in ABIS {
        assert_eq!(number(abi, "file_setattr"), abi.number(469));
    }
}
