//! Reading profiles: bad input, limits and flags.

use libc::{SECCOMP_FILTER_FLAG_LOG as LOG, SECCOMP_FILTER_FLAG_SPEC_ALLOW as SPEC_ALLOW};
use serde_json::{Value, json};

use super::{
    super::{ACTIONS, ARCHITECTURES, FLAGS, OPERATORS},
    Action, ENOSYS, EPERM, Filter, Profile, from_bundle, outcome,
};
use bundle::Seccomp;

fn allowing(rules: Value) -> Value {
    json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules})
}

fn complaint(spec: Value) -> String {
    let profile = Profile::from_spec(&serde_json::from_value(spec).unwrap());
    profile
        .and_then(|profile| Filter::compile(&[profile]))
        .unwrap_err()
        .to_string()
}

#[test]
fn a_bad_profile_is_refused_with_its_cause() {
    let with_arg =
        |arg| allowing(json!([{"names": ["read"], "action": "SCMP_ACT_LOG", "args": [arg]}]));
    let notifying = |name| allowing(json!([{"names": [name], "action": "SCMP_ACT_NOTIFY"}]));
    for (spec, cause) in [
        (
            json!({"defaultAction": "ALLOW"}),
            "defaultAction: unknown action \"ALLOW\"",
        ),
        (
            json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 65537}),
            "can't return 65537",
        ),
        (
            json!({"defaultAction": "SCMP_ACT_LOG", "architectures": ["amd64"]}),
            "unknown architecture \"amd64\"",
        ),
        (
            json!({"defaultAction": "SCMP_ACT_LOG", "flags": ["LOG"]}),
            "unknown flag \"LOG\"",
        ),
        (
            json!({"defaultAction": "SCMP_ACT_NOTIFY"}),
            "cannot be used as default action",
        ),
        (
            with_arg(json!({"op": "=="})),
            "syscalls[0]: unknown operator \"==\"",
        ),
        (
            with_arg(json!({"op": "SCMP_CMP_EQ", "index": 6})),
            "argument index 6",
        ),
        (notifying("write"), "cannot be used for the write syscall"),
        (
            notifying("sendmsg"),
            "cannot be used for the sendmsg syscall",
        ),
        (notifying("mount"), "needs a listenerPath"),
    ] {
        let complaint = complaint(spec);
        assert!(complaint.contains(cause), "{complaint}");
    }
}

#[test]
fn everything_that_features_lists_is_accepted() {
    let args: Vec<_> = OPERATORS
        .iter()
        .map(|op| json!({"op": op, "value": 1}))
        .collect();
    let rules: Vec<_> = ACTIONS
        .iter()
        .map(|action| json!({"names": ["mount"], "action": action, "args": args}))
        .collect();
    let spec = json!({
        "defaultAction": "SCMP_ACT_ALLOW", "architectures": ARCHITECTURES, "flags": FLAGS,
        "listenerPath": "/agent", "syscalls": rules,
    });
    assert_eq!(
        outcome(&[from_bundle(spec)], "mount", &[]),
        Action::KillProcess
    );
}

#[test]
fn a_profile_that_is_too_large_is_refused() {
    let with_conditions = |count: u64| {
        let rule = |value: u64| json!({"names": ["ioctl"], "action": "SCMP_ACT_ERRNO", "args": [{"op": "SCMP_CMP_EQ", "value": value << 32 | value}]});
        allowing((0..count).map(rule).collect())
    };
    assert!(complaint(with_conditions(2100)).contains("the kernel's 4096 instructions"));
    assert!(complaint(with_conditions(4097)).contains("more than 4096 rules with conditions"));
    let rules = vec![json!({"names": ["read"], "action": "SCMP_ACT_LOG"}); 16385];
    assert!(complaint(allowing(rules.into())).contains("more than 16384 rules"));
}

#[test]
fn an_empty_object_asks_for_no_filter_and_null_is_an_empty_list() {
    let read = |spec| serde_json::from_value::<Seccomp>(spec).unwrap();
    assert!(read(json!({})).is_empty());
    assert!(read(json!({"defaultAction": "", "architectures": null, "syscalls": null})).is_empty());
    assert!(
        !read(allowing(
            json!([{"names": null, "action": "SCMP_ACT_LOG", "args": null}])
        ))
        .is_empty()
    );
    assert!(Filter::compile(&[]).is_err());
}

#[test]
fn unknown_names_are_skipped_and_newer_calls_get_enosys() {
    let rule = json!({"names": ["no_such_call", "seccomp"], "action": "SCMP_ACT_ALLOW"});
    let profile = [from_bundle(
        json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]}),
    )];
    assert_eq!(outcome(&profile, "seccomp", &[]), Action::Allow);
    assert_eq!(outcome(&profile, "renameat2", &[]), EPERM);
    assert_eq!(outcome(&profile, "getrandom", &[]), ENOSYS);
}

#[test]
fn a_file_may_have_comments_escapes_a_byte_order_mark_and_crlf() {
    let text = "\u{feff}{\r\n\"defaultAction\": \"SCMP_ACT_ALLOW\", \"syscalls\": [\r\n\
        {\"comment\": \"why\", \"names\": [\"mo\\u0075nt\"], \"action\": \"SCMP_ACT_ERRNO\"}]}\r\n";
    assert_eq!(
        outcome(&[Profile::parse(text).unwrap()], "mount", &[]),
        EPERM
    );
}

#[test]
fn a_file_is_refused_where_ignoring_a_word_would_allow_more() {
    for (rule, cause) in [
        (
            json!({"names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": {}}),
            "unknown field `includes`",
        ),
        (
            json!({"names": ["muont"], "action": "SCMP_ACT_ERRNO"}),
            "the nearest name is \"mount\"",
        ),
        (
            json!({"names": ["bpf"], "action": "SCMP_ACT_LOG", "args": [{"op": "SCMP_CMP_EQ", "value": 1}]}),
            "missing field `index`",
        ),
    ] {
        let complaint = Profile::parse(&allowing(json!([rule])).to_string())
            .unwrap_err()
            .to_string();
        assert!(complaint.contains(cause), "{complaint}");
    }
}

#[test]
fn a_bundle_turns_off_the_speculation_mitigation_only_when_alone() {
    let flags = |names: Value, tier: Option<Profile>| {
        let mut profiles = vec![from_bundle(
            json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": names}),
        )];
        profiles.extend(tier);
        Filter::compile(&profiles).unwrap().flags
    };
    assert_eq!(flags(Value::Null, None), SPEC_ALLOW);
    assert_eq!(flags(json!([]), None), 0);
    assert_eq!(flags(json!(FLAGS), None), LOG | SPEC_ALLOW);
    assert_eq!(flags(Value::Null, Profile::standard().ok()), 0);
    assert_eq!(flags(json!(FLAGS), Profile::standard().ok()), LOG);
}

fn notifying(path: &str) -> Profile {
    let rule = json!({"names": ["mount"], "action": "SCMP_ACT_NOTIFY"});
    from_bundle(
        json!({"defaultAction": "SCMP_ACT_ALLOW", "listenerPath": path, "syscalls": [rule]}),
    )
}

#[test]
fn one_agent_never_answers_for_anothers_profile() {
    let error = Filter::compile(&[notifying("/one"), notifying("/other")]).unwrap_err();
    assert!(error.to_string().contains("different listeners"));
}
