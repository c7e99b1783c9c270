//! What `untrusted` and its profiles have, for each way of writing the two tiers' tables.

use super::{DEFAULT_PATH, Policy, Rules};

fn policy(standard: &str, untrusted: &str) -> Policy {
    let text = format!(
        "[profiles.a]\ntier = 'untrusted'\n[tiers.standard]\n{standard}\n[tiers.untrusted]\n{untrusted}"
    );
    Policy::parse(&text, DEFAULT_PATH.as_ref()).unwrap()
}

/// What `untrusted` has where only its own table is written.
fn alone(keys: &str) -> Rules {
    policy("", keys).untrusted
}

#[test]
fn a_restriction_that_only_standard_sets_binds_untrusted_and_its_profiles() {
    for keys in [
        "pids_max = 20",
        "memory_default = '64m'\nmemory_max = '128m'\ndisk_max = '1g'",
        "cpu_default = 0.5\nmax_lifetime = '1h'",
        "root_user = 'refuse'\nprivate_ids = true",
        "root_user = 'contain'",
        "user = '7:8'",
        "read_only_root = true\nwritable_paths = ['/tmp']",
        "lockless_volumes = 'refuse'",
        "egress = ['db:5432']\nprivate_ranges = ['10.0.0.0/8']",
        "egress_deny = ['a.test']\nsecrets = ['KEY@b.test']",
    ] {
        let policy = policy(keys, "");
        assert_eq!(policy.untrusted, alone(keys), "{keys}");
        assert_eq!(policy.profiles["a"].rules, alone(keys), "{keys}");
    }
}

#[test]
fn no_relaxation_is_inherited() {
    for keys in [
        "pids_max = 300\nmemory_default = '3g'\ncpu_default = 8",
        "root_user = 'keep'\nkeep_capabilities = ['chown']",
        "allowed_devices = ['/dev/fuse']\nallowed_host_paths = ['/etc']\nowned_host_paths = ['/srv']",
        "service_account_token = 'keep'\nlandlock = 'off'\nlockless_volumes = 'allow'",
        "private_ranges = ['10.0.0.0/8']",
        "egress = 'open'\nprivate_ranges = ['10.0.0.0/8']",
        "writable_paths = ['/etc']\nseccomp_profile = '/mine.json'",
    ] {
        assert_eq!(policy(keys, "").untrusted, alone(""), "{keys}");
    }
}

#[test]
fn a_key_that_both_set_is_untrusteds_own_but_secrets_and_denials_add_up() {
    let standard = "pids_max = 20\nuser = '7:8'\negress = ['db']\nprivate_ranges = ['10.0.0.0/8']\n\
                    egress_deny = ['a.test']\nsecrets = ['A@a.test', 'C@a.test,c.test']";
    let own = "pids_max = 99\nuser = '9:9'\negress = 'open'";
    let untrusted = format!("{own}\negress_deny = ['b.test']\nsecrets = ['C@b.test,c.test']");
    let sum =
        format!("{own}\negress_deny = ['b.test', 'a.test']\nsecrets = ['C@c.test', 'A@a.test']");
    assert_eq!(policy(standard, &untrusted).untrusted, alone(&sum));
}
