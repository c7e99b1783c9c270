//! Seeded property tests: whatever a workload asks for, the policy keeps its `invariants`.

use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::tests::{plain_spec, try_confine, with_landlock};
use super::*;
use ::egress::{Egress, list};
use bundle::{
    Capabilities, IdMapping, Mount, Namespace, NamespaceKind, Process, Resources, Rlimit, Spec,
};
use samples::{is_within, ranges, rules};

#[path = "../egress/samples.rs"]
mod samples;

fn word(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(words).prop_map(String::from)
}

/// The values that mean "unset", and those on both sides of each cap.
fn limit() -> impl Strategy<Value = Option<i64>> {
    const EDGES: &[i64] = &[i64::MIN, -2, -1, 0, 1, 256, 513, 1 << 30, 1 << 33, i64::MAX];
    option::of(select(EDGES))
}

fn id() -> impl Strategy<Value = u32> {
    select(&[0, 0, 1, 1000, 65532, 100_000][..])
}

fn capabilities() -> impl Strategy<Value = Vec<String>> {
    let names = &["CAP_SYS_ADMIN", "CAP_NET_RAW", "CAP_CHOWN", "chown"];
    vec(word(names), 0..3)
}

prop_compose! {
    fn resources()(
        limits in [limit(), limit(), limit(), limit(), limit()],
        unified in btree_map(
            word(&["pids.max", "memory.max", "memory.swap.max", "cpu.max", "memory.high"]),
            word(&["max", " max\n", "-1", "0", "7", "9999999999", "8G", "max 1000", "5000 0"]),
            0..3,
        ),
    ) -> Resources {
        let mut it = Resources { unified, ..Resources::default() };
        [it.pids.limit, it.memory.limit, it.memory.swap, it.cpu.quota, _] = limits;
        it.cpu.period = limits[4].map(i64::unsigned_abs);
        it
    }
}

prop_compose! {
    fn process()(
        ids in (id(), id(), vec(id(), 0..3)),
        sets in option::of([capabilities(), capabilities(), capabilities(), capabilities(), capabilities()]),
        no_new_privileges in any::<bool>(),
        selinux_label in word(&["", "label"]),
        rlimits in vec(word(&["RLIMIT_NICE", "RLIMIT_NOFILE"]), 0..2),
        env in vec(word(&["HOME=/root", "HOME=/data/me", "HOME=", "A=b"]), 0..3),
    ) -> Process {
        let mut it = Process { no_new_privileges, env, selinux_label, ..Process::default() };
        it.rlimits = rlimits.into_iter().map(|kind| Rlimit { kind, soft: 1, hard: 1 }).collect();
        (it.user.uid, it.user.gid, it.user.additional_gids) = ids;
        it.capabilities = sets.map(|[bounding, effective, inheritable, permitted, ambient]| {
            Capabilities { bounding, effective, inheritable, permitted, ambient }
        });
        it
    }
}

prop_compose! {
    fn mount()(
        place in select(&[
            "/", "/tmp", "/var", "/run", "/home", "/home/stockade/x", "/data", "/etc/passwd",
            "/run/secrets/kubernetes.io/serviceaccount", "var/run//secrets/kubernetes.io/serviceaccount/token",
        ][..]),
        source in prop_oneof![12 => Just("/volume"), 1 => select(&["/", "/etc/", "/run", "/dev"][..])],
        kind in select(&["bind", "tmpfs"][..]),
        options in subsequence(&["rbind", "ro", "rw", "rrw", "nosuid"][..], 0..4),
    ) -> Mount {
        Mount::new(place, kind, source, &options.join(","))
    }
}

fn annotations() -> impl Strategy<Value = BTreeMap<String, String>> {
    let tiers = &["trusted", "standard", "untrusted"];
    let numbers = &["-1", "0", "1", "100000", "99999999999999", "max"];
    let with = |keys, values| (word(keys), word(values));
    let options = &["org.systemd.property.TasksMax", "dev.gvisor.flag.network"];
    let cpu = &[
        "io.kubernetes.cri.sandbox-cpu-quota",
        "io.kubernetes.cri.sandbox-cpu-period",
    ];
    let entry = prop_oneof![
        with(&[TIER_ANNOTATION], tiers),
        with(&["dev.stockade.backend"], &["native", "runsc", "microvm"]),
        with(&["io.kubernetes.cri.container-type"], &["sandbox"]),
        with(options, numbers),
        with(&["io.kubernetes.cri.sandbox-memory"], numbers),
        with(cpu, numbers),
    ];
    vec(entry, 0..6).prop_map(BTreeMap::from_iter)
}

prop_compose! {
    fn spec()(
        process in process(),
        resources in resources(),
        annotations in annotations(),
        mounts in vec(mount(), 0..4),
        mappings in option::of(vec((id(), id(), select(&[1, 65536][..])), 1..3)),
    ) -> Spec {
        let mut it = Spec { process: Some(process), annotations, mounts, ..plain_spec() };
        it.linux.resources = resources;
        if let Some(mappings) = mappings {
            let range = |(container_id, host_id, size)| IdMapping { container_id, host_id, size };
            it.linux.uid_mappings = mappings.into_iter().map(range).collect();
            it.linux.gid_mappings = it.linux.uid_mappings.clone();
            it.linux.namespaces.push(Namespace::new(NamespaceKind::User));
        }
        it
    }
}

prop_compose! {
    fn table()(
        pids in word(&["", "pids_max = 20", "pids_max = 1000"]),
        memory in word(&["", "memory_max = '512m'", "memory_max = '4g'\nmemory_default = '3g'"]),
        lifetime in word(&["", "max_lifetime = '1m'", "max_lifetime = '1h'"]),
        user in word(&["", "", "user = '1000:1'", "user = '1:1'"]),
        writable in word(&["", "writable_paths = ['/var/x', '/var', '/home']"]),
        root_user in select(&["remap", "remap", "remap", "refuse", "keep", "contain"][..]),
        others in subsequence(&[
            "private_ids = true", "cpu_default = 0.5", "read_only_root = true", "keep_capabilities = ['chown']",
            "service_account_token = 'keep'",
        ][..], 0..4),
    ) -> String {
        let root_user = format!("root_user = '{root_user}'");
        [pids, memory, lifetime, user, writable, root_user, others.join("\n")].join("\n")
    }
}

prop_compose! {
    fn policy()(
        tiers in [select(&Tier::ALL[..]), select(&Tier::ALL[..])],
        tables in [table(), table()],
    ) -> Policy {
        let text = format!(
            "default_tier = '{}'\nminimum_tier = '{}'\n[tiers.standard]\n{}\n[tiers.untrusted]\n{}",
            tiers[0], tiers[1], tables[0], tables[1],
        );
        tests::policy(&text)
    }
}

prop_compose! {
    fn handler()(
        name in word(&["stockade", "stockade-trusted", "stockade-standard", "stockade-untrusted", "stockade-microvm"]),
        tiers in vec(word(&["trusted", "standard", "untrusted"]), 0..2),
    ) -> Handler {
        Handler { name, tiers, ..Handler::default() }
    }
}

prop_compose! {
    fn egress_keys()(
        list in option::of(rules()), denied in rules(), range in option::of(ranges()),
    ) -> String {
        let list = list.map_or("'open'".into(), |it| format!("{it:?}"));
        let (denied, ranges) = (&denied[..denied.len() / 3], Vec::from_iter(range));
        format!("egress = {list}\negress_deny = {denied:?}\nprivate_ranges = {ranges:?}")
    }
}

fn confined(spec: Spec, handler: &Handler, policy: &Policy) -> Option<Confined> {
    let facts = with_landlock(6);
    let choice = choose(policy, handler, &spec, &facts.joins).unwrap();
    invariants::confine(spec, &choice, policy, &facts)
}

/// Refusals are discarded, and too many of them fail the test.
fn container() -> impl Strategy<Value = Confined> {
    (spec(), handler(), policy()).prop_filter_map("refused", |(spec, handler, policy)| {
        confined(spec, &handler, &policy)
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        max_global_rejects: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_confined_bundle_keeps_the_promises_and_confining_it_again_changes_nothing(
        spec in spec(), handler in handler(), policy in policy(),
    ) {
        prop_assume!(confined(spec, &handler, &policy).is_some());
    }

    #[test]
    fn no_annotation_lowers_the_tier_or_picks_the_backend(
        annotations in annotations(), handler in handler(), policy in policy(),
    ) {
        let choose = |annotations| {
            let spec = Spec { annotations, ..Spec::default() };
            choose(&policy, &handler, &spec, &Joins::default()).unwrap()
        };
        let (plain, annotated) = (choose(BTreeMap::new()), choose(annotations));
        prop_assert!(annotated.tier >= plain.tier && plain.tier >= policy.node.minimum_tier);
        let is_raised_to_a_guest = annotated.tier == Tier::Untrusted && plain.tier < Tier::Untrusted;
        let expected = if is_raised_to_a_guest { BackendKind::Runsc } else { plain.backend };
        prop_assert_eq!(annotated.backend, expected);
    }

    #[test]
    fn a_bundle_that_raises_its_tier_is_held_to_the_lower_one_too(mut spec in spec(), mut policy in policy()) {
        (policy.node.default_tier, policy.node.minimum_tier) = (Tier::Standard, Tier::Trusted);
        spec.annotations.insert(TIER_ANNOTATION.into(), "untrusted".into());
        let raised = confined(spec, &Handler::default(), &policy);
        prop_assume!(raised.is_some());
        let choice = raised.unwrap().decision.choice;
        prop_assert_eq!(choice.tables(&policy), [&policy.standard, &policy.untrusted]);
    }

    #[test]
    fn no_annotation_or_flag_widens_a_list(
        tables in [egress_keys(), egress_keys(), egress_keys()],
        mut handler in handler(), has_profile in any::<bool>(),
        mut annotations in annotations(), annotated in option::of(rules()), allowed in option::of(rules()),
    ) {
        let [standard, untrusted, profile] = tables;
        let text = format!(
            "minimum_tier = 'standard'\n[tiers.standard]\n{standard}\n[tiers.untrusted]\n{untrusted}\n\
             [profiles.a]\ntier = 'standard'\n{profile}"
        );
        let policy = tests::policy(&text);
        handler.profiles.extend(has_profile.then(|| "a".into()));
        let operators = choose(&policy, &handler, &Spec::default(), &Joins::default()).unwrap();

        annotations.extend(annotated.iter().map(|it| (EGRESS_ANNOTATION.into(), it.join(","))));
        let spec = Spec { annotations, ..plain_spec() };
        let reach = allowed.clone().map_or(Reach::Engine, |it| Reach::Only(list(it).unwrap()));
        let confined = try_confine(spec, &handler, &policy, &Facts { reach, ..with_landlock(6) });
        prop_assume!(confined.is_ok());

        let got = confined.unwrap().decision.egress.map_or(Egress::default(), |it| it.rules);
        for table in operators.tables(&policy) {
            prop_assert!(is_within(&got, &table.all_egress()));
        }
        for asked in annotated.into_iter().chain(allowed) {
            let asked = Egress { lists: vec![list(asked).unwrap()], deny: Vec::new(), ..got.clone() };
            prop_assert!(is_within(&got, &asked));
        }
    }

    #[test]
    fn no_exec_loosens_a_tier(container in container(), process in process()) {
        prop_assume!(invariants::exec(&container, process).is_some());
    }

    #[test]
    fn no_series_of_updates_loosens_a_tier(container in container(), updates in vec(resources(), 1..5)) {
        updates.into_iter().fold(container, invariants::update);
    }
}
