//! Properties of the merge of several profiles.

use proptest::prelude::*;

use super::generate::applies_to;
use super::*;
use crate::explain;

fn holds(arg: &SyscallArg, args: [u64; 6]) -> bool {
    let given = args[arg.index as usize];
    match arg.op.as_str() {
        "SCMP_CMP_EQ" => given == arg.value,
        "SCMP_CMP_NE" => given != arg.value,
        "SCMP_CMP_LT" => given < arg.value,
        "SCMP_CMP_LE" => given <= arg.value,
        "SCMP_CMP_GT" => given > arg.value,
        "SCMP_CMP_GE" => given >= arg.value,
        _ => given & arg.value == arg.value_two & arg.value,
    }
}

/// The actions of the rules that match a native call.
fn matching<'a>(spec: &'a Seccomp, name: &'a str, args: [u64; 6]) -> impl Iterator<Item = Action> {
    let matches = move |rule: &&SyscallRule| {
        let mut results = rule.args.iter().map(|arg| holds(arg, args));
        if generate::repeats_an_argument(&rule.args) {
            results.any(|held| held)
        } else {
            results.all(|held| held)
        }
    };
    let named = spec.syscalls.iter().filter(|it| applies_to(it, name));
    let action = |rule: &SyscallRule| Action::parse(&rule.action, rule.errno_ret).unwrap();
    named.filter(matches).map(action)
}

fn names_by_number() -> Vec<&'static str> {
    let mut names = vec![""; SLOTS + 0x1001];
    for call in Syscall::all() {
        if let Some(slot) = call.slot(Abi::NATIVE) {
            names[slot] = call.name();
        }
    }
    names
}

fn as_file(spec: &Seccomp) -> Profile {
    Profile::parse(&serde_json::to_string(spec).unwrap()).unwrap()
}

fn assert_strictest_wins(profiles: &[Profile], specs: &[Seccomp], native: Abi) {
    let compile = |profiles| compile::program(profiles, native).unwrap();
    let merged = compile(profiles);
    let alone: Vec<_> = profiles.chunks(1).map(compile).collect();
    for call in ABIS.iter().flat_map(|abi| generate::calls(abi.0, specs)) {
        let strictest = alone.iter().map(|program| call.run(program)).max();
        assert_eq!(Some(call.run(&merged)), strictest, "{call:x?}");
    }
}

proptest! {
    #![proptest_config(generate::seeded(48))]

    #[test]
    fn the_merged_filter_never_allows_what_a_profile_denies(
        specs in prop::collection::vec(generate::tangled(), 2),
        native in generate::native(),
    ) {
        let profiles = [Profile::from_spec(&specs[0]).unwrap(), as_file(&specs[1])];
        assert_strictest_wins(&profiles, &specs, native);
    }

    #[test]
    fn no_bundle_loosens_the_tiers(spec in generate::tangled(), native in generate::native()) {
        let [tier, _] = tier_specs();
        let profiles = [Profile::from_spec(&spec), Profile::standard(), Profile::untrusted()].map(Result::unwrap);
        assert_strictest_wins(&profiles, &[spec, tier], native);
    }

    #[test]
    fn in_a_file_the_strictest_matching_rule_decides(spec in generate::tangled()) {
        let (filter, names) = (Filter::compile(&[as_file(&spec)]).unwrap(), names_by_number());
        let default = Action::parse(&spec.default_action, spec.default_errno_ret).unwrap();
        for call in generate::calls(Abi::NATIVE, std::slice::from_ref(&spec)) {
            let actual = call.run(&filter.program);
            match matching(&spec, names[call.number as usize], call.args).max() {
                Some(strictest) => assert_eq!(actual, strictest, "{call:x?}"),
                None => assert!([ENOSYS, default].contains(&actual)),
            }
        }
    }
}

#[test]
fn actions_rank_as_in_the_kernel_with_enosys_above_other_errnos() {
    let ladder = [
        ("SCMP_ACT_ALLOW", 0, Action::Allow),
        ("SCMP_ACT_LOG", 0, Action::Log),
        ("SCMP_ACT_TRACE", 5, Action::Trace(5)),
        ("SCMP_ACT_NOTIFY", 0, Action::Notify),
        ("SCMP_ACT_ERRNO", 0, Action::Errno(0)),
        ("SCMP_ACT_ERRNO", 1, EPERM),
        ("SCMP_ACT_ERRNO", 95, Action::Errno(95)),
        ("SCMP_ACT_ERRNO", 38, ENOSYS),
        ("SCMP_ACT_TRAP", 0, Action::Trap),
        ("SCMP_ACT_KILL_THREAD", 0, Action::KillThread),
        ("SCMP_ACT_KILL_PROCESS", 0, Action::KillProcess),
    ];
    let profile = |(action, errno, _)| {
        with_rule(json!({"names": ["mount"], "action": action, "errnoRet": errno}))
    };
    for pair in ladder.windows(2) {
        for order in [[pair[0], pair[1]], [pair[1], pair[0]]] {
            assert_eq!(outcome(&order.map(profile), "mount", &[]), pair[1].2);
        }
    }
}

#[test]
fn calls_allowed_with_any_arguments_read_none_so_the_kernel_caches_them() {
    let redundant = json!({"names": ["read"], "action": "SCMP_ACT_LOG", "args": [{"op": "SCMP_CMP_LT", "value": 0}]});
    let program = program(&[with_rule(redundant), standard()]);
    let reads = |slot| Call::new(Abi::NATIVE, slot as u32).trace(&program).1;
    let reading = Syscall::all().filter(|call| call.slot(Abi::NATIVE).is_some_and(reads));
    assert_eq!(
        Vec::from_iter(reading.map(Syscall::name)).join(" "),
        "clone ioctl personality socket socketpair unshare"
    );
}

#[test]
fn explain_names_the_profile_that_decided_each_case() {
    let rule = json!({"names": ["ioctl"], "action": "SCMP_ACT_KILL", "args": [{"index": 0, "op": "SCMP_CMP_GT", "value": 2}]});
    let profiles = [with_rule(rule), standard()];
    let line = |case: &explain::Case| {
        let conditions = case.conditions.join(", ");
        format!("{conditions}: {} by {}", case.action, case.profile)
    };
    let lines = |name| Vec::from_iter(explain(&profiles, name).unwrap().cases.iter().map(line));
    assert_eq!(lines("mount"), [": errno EPERM by 1"]);
    assert_eq!(lines("clone3"), [": errno ENOSYS by 1"]);
    assert_eq!(
        lines("ioctl"),
        [
            "arg0 > 0x2: kill thread by 0",
            "arg1 & 0xffffffff == 0x5412: errno EPERM by 1",
            "arg1 & 0xffffffff == 0x541c: errno EPERM by 1",
            ": allow by 0",
        ]
    );
}

#[test]
fn explain_suggests_the_nearest_name() {
    let complaint = |name| explain(&[standard()], name).unwrap_err().to_string();
    assert!(complaint("unshaer").ends_with("the nearest name is \"unshare\""));
    assert!(complaint("socketcall").ends_with("has no system call \"socketcall\""));
}
