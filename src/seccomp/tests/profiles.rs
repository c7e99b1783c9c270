//! Reading profiles: bad input, limits and flags.

use libc::{SECCOMP_FILTER_FLAG_LOG as LOG, SECCOMP_FILTER_FLAG_SPEC_ALLOW as SPEC_ALLOW};

use super::*;
use crate::{ACTIONS, ARCHITECTURES, FLAGS, OPERATORS};

#[track_caller]
fn assert_refused(value: Value, cause: &str) {
    let compiled = Profile::from_spec(&spec(value)).and_then(|it| Filter::compile(&[it]));
    let complaint = compiled.unwrap_err().to_string();
    assert!(complaint.contains(cause), "{complaint}");
}

#[test]
fn a_bad_profile_is_refused_with_its_cause() {
    let bad = json!({"defaultAction": "ALLOW"});
    assert_refused(bad, "defaultAction: unknown action \"ALLOW\"");
    let bad = json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 65537});
    assert_refused(bad, "can't return 65537");
    let bad = json!({"defaultAction": "SCMP_ACT_LOG", "architectures": ["amd64"]});
    assert_refused(bad, "unknown architecture \"amd64\"");
    let bad = json!({"defaultAction": "SCMP_ACT_LOG", "flags": ["LOG"]});
    assert_refused(bad, "unknown flag \"LOG\"");
    let bad = json!({"defaultAction": "SCMP_ACT_NOTIFY"});
    assert_refused(bad, "cannot be used as default action");

    let with =
        |arg| allowing(json!([{"names": ["read"], "action": "SCMP_ACT_LOG", "args": [arg]}]));
    let bad = with(json!({"op": "=="}));
    assert_refused(bad, "syscalls[0]: unknown operator \"==\"");
    let bad = with(json!({"op": "SCMP_CMP_EQ", "index": 6}));
    assert_refused(bad, "argument index 6");

    let notifying = |name| allowing(json!([{"names": [name], "action": "SCMP_ACT_NOTIFY"}]));
    for name in ["write", "sendmsg"] {
        let cause = format!("cannot be used for the {name} syscall");
        assert_refused(notifying(name), &cause);
    }
    assert_refused(notifying("mount"), "needs a listenerPath");
}

#[test]
fn everything_that_features_lists_is_accepted() {
    let args = Value::from_iter(OPERATORS.iter().map(|op| json!({"op": op, "value": 1})));
    let rule = |action| json!({"names": ["mount"], "action": action, "args": args});
    let rules = Value::from_iter(ACTIONS.iter().map(rule));
    let spec = json!({
        "defaultAction": "SCMP_ACT_ALLOW", "architectures": ARCHITECTURES, "flags": FLAGS,
        "listenerPath": "/agent", "syscalls": rules,
    });
    let profiles = [from_bundle(spec)];
    assert_eq!(outcome(&profiles, "mount", &[]), Action::KillProcess);
}

#[test]
fn a_profile_that_is_too_large_is_refused() {
    let with_conditions = |count: u64| {
        let rule = |value: u64| json!({"names": ["ioctl"], "action": "SCMP_ACT_ERRNO", "args": [{"op": "SCMP_CMP_EQ", "value": value << 32 | value}]});
        allowing((0..count).map(rule).collect())
    };
    assert_refused(with_conditions(2100), "the kernel's 4096 instructions");
    let too_many = with_conditions(4097);
    assert_refused(too_many, "more than 4096 rules with conditions");
    let rules = vec![json!({"names": ["read"], "action": "SCMP_ACT_LOG"}); 16385];
    assert_refused(allowing(rules.into()), "more than 16384 rules");
}

#[test]
fn an_empty_object_asks_for_no_filter_and_null_is_an_empty_list() {
    assert!(spec(json!({})).is_empty());
    assert!(spec(json!({"defaultAction": "", "architectures": null, "syscalls": null})).is_empty());
    let rule = json!({"names": null, "action": "SCMP_ACT_LOG", "args": null});
    assert!(!spec(allowing(json!([rule]))).is_empty());
    assert!(Filter::compile(&[]).is_err());
}

#[test]
fn unknown_names_are_skipped_and_newer_calls_get_enosys() {
    let rule = json!({"names": ["no_such_call", "seccomp"], "action": "SCMP_ACT_ALLOW"});
    let denying = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]});
    let profile = [from_bundle(denying)];
    assert_eq!(outcome(&profile, "seccomp", &[]), Action::Allow);
    assert_eq!(outcome(&profile, "renameat2", &[]), EPERM);
    assert_eq!(outcome(&profile, "getrandom", &[]), ENOSYS);
}

#[test]
fn a_file_may_have_comments_escapes_a_byte_order_mark_and_crlf() {
    let text = "\u{feff}{\r\n\"defaultAction\": \"SCMP_ACT_ALLOW\", \"syscalls\": [\r\n\
        {\"comment\": \"why\", \"names\": [\"mo\\u0075nt\"], \"action\": \"SCMP_ACT_ERRNO\"}]}\r\n";
    let profile = Profile::parse(text).unwrap();
    assert_eq!(outcome(&[profile], "mount", &[]), EPERM);
}

#[test]
fn a_file_is_refused_where_ignoring_a_word_would_allow_more() {
    let refuses = |rule: Value, cause: &str| {
        let error = Profile::parse(&allowing(json!([rule])).to_string()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    };
    let rule = json!({"names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": {}});
    refuses(rule, "unknown field `includes`");
    let rule = json!({"names": ["muont"], "action": "SCMP_ACT_ERRNO"});
    refuses(rule, "the nearest name is \"mount\"");
    let rule = json!({"names": ["bpf"], "action": "SCMP_ACT_LOG", "args": [{"op": "SCMP_CMP_EQ", "value": 1}]});
    refuses(rule, "missing field `index`");
}

#[test]
fn a_bundle_turns_off_the_speculation_mitigation_only_when_alone() {
    let flags = |names: Value, tiers: &[Profile]| {
        let own = from_bundle(json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": names}));
        Filter::compile(&[&[own], tiers].concat()).unwrap().flags
    };
    assert_eq!(flags(Value::Null, &[]), SPEC_ALLOW);
    assert_eq!(flags(json!([]), &[]), 0);
    assert_eq!(flags(json!(FLAGS), &[]), LOG | SPEC_ALLOW);
    assert_eq!(flags(Value::Null, &[standard()]), 0);
    assert_eq!(flags(json!(FLAGS), &[standard()]), LOG);
}

#[test]
fn one_agent_never_answers_for_anothers_profile() {
    let one = with_rule(json!({"names": ["mount"], "action": "SCMP_ACT_NOTIFY"}));
    let mut other = one.clone();
    other.listener.path = "/other".into();
    let error = Filter::compile(&[one, other]).unwrap_err();
    assert!(error.to_string().contains("different listeners"));
}
