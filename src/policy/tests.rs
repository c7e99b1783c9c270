//! Examples of how a policy file is read, and of what it then does to a bundle.

use super::*;
use base::error::Result;
use bundle::NamespaceKind::{Ipc, Mount, Network, Pid, User, Uts};
use bundle::{IdMapping, Namespace, Spec};

fn parse(text: &str) -> Result<Policy> {
    let node = || Ok(vec!["10.0.0.1/32".parse().unwrap()]);
    Policy::parse_on(text, DEFAULT_PATH.as_ref(), &node)
}

pub fn policy(text: &str) -> Policy {
    parse(text).unwrap()
}

/// The least that a confined tier admits.
pub fn plain_spec() -> Spec {
    let mut spec = Spec::default();
    spec.root.path = "/bundle/rootfs".into();
    spec.linux.namespaces = [Mount, Pid, Network, Ipc, Uts].map(Namespace::new).into();
    spec
}

pub fn with_landlock(landlock_abi: u32) -> Facts {
    Facts {
        landlock_abi,
        ..Facts::default()
    }
}

pub fn try_confine(
    spec: Spec,
    handler: &Handler,
    policy: &Policy,
    facts: &Facts,
) -> Result<Confined> {
    let choice = choose(policy, handler, &spec, &facts.joins).unwrap();
    Ok(confine(spec, choice, policy, facts)?.0)
}

#[test]
fn a_kernel_with_the_first_landlock_is_refused_with_both_ways_out() {
    let on = |abi, text: &str| {
        let facts = with_landlock(abi);
        try_confine(plain_spec(), &Handler::default(), &policy(text), &facts).map(drop)
    };
    let refusal = on(1, "").unwrap_err().to_string();
    for words in [
        "only ABI 1",
        "linux-generic-hwe-22.04",
        "landlock = \"if-available\"",
    ] {
        assert!(refusal.contains(words), "{refusal}");
    }
    assert_eq!(on(1, "[tiers.standard]\nlandlock = 'if-available'"), Ok(()));
    assert_eq!(on(2, ""), Ok(()));
}

#[test]
fn only_an_ordinary_user_gets_a_user_namespace_under_gvisor_and_a_record_tells_so() {
    let policy = policy("default_tier = 'untrusted'");
    let mut spec = plain_spec();
    spec.linux.namespaces.push(Namespace::new(User));
    spec.linux.uid_mappings = vec![IdMapping::new([0, 1000, 1])];
    spec.linux.gid_mappings = spec.linux.uid_mappings.clone();
    let mut facts = Facts::default();
    let roots = try_confine(spec.clone(), &Handler::default(), &policy, &facts).unwrap();
    assert!(!roots.is_rootless_guest() && roots.admit().is_err());
    facts.is_rootless = true;
    let users = try_confine(spec, &Handler::default(), &policy, &facts).unwrap();
    assert!(users.is_rootless_guest() && users.admit().is_ok());
    let stored = Confined::from_record(users.spec, users.decision, users.layers);
    assert!(stored.is_rootless_guest());
}

#[test]
fn an_empty_file_is_the_default_policy() {
    assert_eq!(parse("# nothing\r\n").unwrap(), Policy::default());
}

#[test]
fn a_tier_s_keys_change_only_that_tier() {
    let text = "[tiers.untrusted]\nbackend = 'microvm'\nmemory_max = '8GiB'\ncpu_default = 4\npids_max = '256'\n\
                    user = '1000:100'\nkeep_capabilities = ['net_raw']";
    let policy = parse(text).unwrap();
    assert_eq!(policy.standard, Rules::built_in(Tier::Standard));
    assert_eq!(policy.guest.backend, Some(BackendKind::Microvm));
    let rules = &policy.untrusted;
    assert_eq!((rules.memory_max, rules.user), (Some(8 << 30), (1000, 100)));
    assert_eq!(
        policy.relaxations(Some(rules), None, Tier::Untrusted, BackendKind::Runsc),
        [
            "tiers.untrusted.cpu_default is raised from 2 to 4",
            "tiers.untrusted.keep_capabilities keeps CAP_NET_RAW"
        ]
    );
}

#[test]
fn a_profile_has_its_tiers_keys_and_relaxes_it_only_by_allowing_more() {
    let tier = "[tiers.standard]\npids_max = 99\negress = ['public']\negress_deny = ['a.test']";
    for (keys, relaxes) in [
        ("egress = ['example.com']\nread_only_root = true", false),
        ("egress_deny = ['b.test']", false),
        ("egress = 'open'", true),
        ("egress = ['10.0.0.0/8']", true),
        ("egress_deny = []", false),
        ("private_ranges = ['10.0.0.0/8']", true),
        ("root_user = 'keep'", true),
        ("seccomp_profile = '/mine.json'", true),
    ] {
        let policy = policy(&format!("[profiles.a]\ntier = 'standard'\n{keys}\n{tier}"));
        let profile = &policy.profiles["a"];
        let found = (profile.rules.pids_max, policy.relaxes_its_tier(profile));
        assert_eq!(found, (99, relaxes), "{keys}");
    }
}

#[test]
fn a_mistake_is_named_with_its_key_and_the_nearest_valid_word() {
    let fails = |table: &str, keys: &str, expected: &str| {
        let error = parse(&format!("{table}\n{keys}")).unwrap_err().to_string();
        assert!(error.contains(expected), "{table} {keys}: {error}");
    };
    let misspelt = "unknown key tiers.standard.pid_max. Did you mean pids_max?";
    for (keys, expected) in [
        ("pid_max = 1", misspelt),
        ("backend = 'runsc'", "unknown key tiers.standard.backend"),
        ("landlock = 'of'", "tiers.standard.landlock: unknown value"),
        ("user = '0:0'", "other than 0"),
        ("pids_max = 0", "from 1 to"),
        ("memory_default = 512", "Is a unit missing?"),
        ("egress = 'example.com'", "is not a list"),
        ("egress = ['*']", "tiers.standard.egress: the rule \"*\""),
        ("private_ranges = ['db']", "not an address"),
        ("egress = ['pubilc']", "Write \"public\""),
        ("egress = ['.example.com']", "Write \"*.example.com\""),
    ] {
        fails("[tiers.standard]", keys, expected);
    }
    for (keys, expected) in [
        ("proxy = 'https://proxy.test:3128'", "not an HTTP proxy"),
        ("resolvers = ['dns.test']", "not an address"),
        ("default_profile = 'a'", "belongs above the first table"),
    ] {
        fails("[gateway]", keys, expected);
    }
    let standard = "tier = 'standard'";
    let misspelt = "profiles.a.egres. Did you mean egress?";
    for (table, keys, expected) in [
        ("[tiers.untrusted]", "backend = 'native'", "unknown backend"),
        ("[tiers.standrd]", "", "Did you mean standard?"),
        ("[profiles.a]", "pids_max = 9", "profiles.a needs tier"),
        ("[profiles.a]", "tier = 'trusted'", "profiles.a needs tier"),
        ("[profiles.a]", "tier = 'standard'\negres = []", misspelt),
        ("[profiles.gateway]", standard, "that name is taken"),
        ("[profiles.My_Agent]", standard, "lower-case letters"),
        ("", "default_tier = 'untrustd'", "Did you mean untrusted?"),
        ("", "default_profile = 'a'", "there is no [profiles.a]"),
        ("", "audit_log = 'log'", "not an absolute path"),
        ("", "default_tier = standard", "line 2"),
    ] {
        fails(table, keys, expected);
    }
}

fn with_tables(standard: &str, untrusted: &str) -> Policy {
    let text = format!(
        "[profiles.a]\ntier = 'untrusted'\n[tiers.standard]\n{standard}\n[tiers.untrusted]\n{untrusted}"
    );
    policy(&text)
}

/// What `untrusted` has where only its own table is written.
fn alone(keys: &str) -> Rules {
    with_tables("", keys).untrusted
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
        let policy = with_tables(keys, "");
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
        assert_eq!(with_tables(keys, "").untrusted, alone(""), "{keys}");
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
    assert_eq!(with_tables(standard, &untrusted).untrusted, alone(&sum));
}

fn shown(rules: &Rules) -> Vec<String> {
    let exceptions = &rules.local_access.exceptions;
    exceptions.iter().map(ToString::to_string).collect()
}

#[test]
fn a_list_makes_an_exception_only_of_a_link_local_range_or_one_address_of_the_nodes() {
    let list = "'169.254.170.0/24:80', '10.0.0.1:22', '10.0.0.2', '10.0.0.0/8', '0.0.0.0/0', '168.63.129.16', 'a.test'";
    let policy = policy(&format!(
        "[tiers.untrusted]\nlocal_access = ['node:80']\negress = [{list}]"
    ));
    let expected = ["node:80", "169.254.170.0/24:80", "10.0.0.1:22"];
    assert_eq!(shown(&policy.untrusted), expected);
    let notes = policy.untrusted.relaxations(Tier::Untrusted, "t");
    assert_eq!(
        notes,
        expected.map(|it| format!("t.local_access opens {it}"))
    );
}

#[test]
fn an_exception_counts_only_in_its_own_table() {
    let keys = "local_access = ['node']\negress = ['169.254.1.1']";
    let policy = policy(&format!(
        "[tiers.standard]\n{keys}\n[profiles.a]\ntier = 'standard'\n[profiles.b]\ntier = 'untrusted'\n{keys}"
    ));
    for rules in [&policy.untrusted, &policy.profiles["a"].rules] {
        assert!(rules.local_access.is_set && !rules.egress.is_empty());
        assert_eq!(shown(rules), [""; 0]);
    }
    let relaxes = |name| policy.relaxes_its_tier(&policy.profiles[name]);
    assert_eq!(["a", "b"].map(relaxes), [false, true]);
}

#[test]
fn a_guests_profile_that_lists_a_private_address_is_relaxed_since_another_node_may_have_it() {
    let open = "local_access = ['10.0.0.0/8']";
    for (tier, rule, of_tier, relaxes) in [
        ("untrusted", "10.0.0.2:22", "", true),
        ("untrusted", "10.0.0.2:22", open, false),
        ("untrusted", "10.0.0.0/8", "", false),
        ("untrusted", "203.0.113.7", "", false),
        ("standard", "10.0.0.2:22", "", false),
    ] {
        let policy = policy(&format!(
            "[tiers.{tier}]\n{of_tier}\n[profiles.a]\ntier = '{tier}'\negress = ['{rule}']"
        ));
        let found = policy.relaxes_its_tier(&policy.profiles["a"]);
        assert_eq!(found, relaxes, "{tier}: {rule}");
    }
}

#[test]
fn a_raised_container_has_the_exceptions_that_both_tables_have() {
    let policy = policy(
        "[tiers.standard]\nlocal_access = ['node', '169.254.1.1']\n\
             [tiers.untrusted]\nlocal_access = ['node:80', '169.254.2.2']",
    );
    let mut spec = Spec::default();
    spec.annotations
        .insert(TIER_ANNOTATION.into(), "untrusted".into());
    let choice = choose(&policy, &Handler::default(), &spec, &Joins::default()).unwrap();
    assert_eq!(shown(&policy.foresee(&choice).unwrap()), ["node:80"]);
}
