//! Seeded property tests of the decision, and the inputs that the policy's tests share.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::*;

const RULES: &[&str] = &[
    "example.com",
    "example.com:22",
    "example.com:*",
    "*.example.com",
    "*.a.example.com:*",
    "b.a.example.com",
    "public",
    "public:443",
    "203.0.113.0/24",
    "203.0.113.7:443",
    "10.0.0.0/8",
    "192.0.2.0/24",
    "::/0",
];

pub fn rules() -> impl Strategy<Value = Vec<&'static str>> {
    subsequence(RULES, 0..4)
}

pub fn ranges() -> impl Strategy<Value = &'static str> {
    select(&["10.0.0.0/8", "10.1.0.0/16", "fd00::/8"][..])
}

/// What `egress` says to each of a fixed set of attempts.
pub fn outcomes(egress: &Egress) -> Vec<bool> {
    let names = [
        "example.com",
        "a.example.com",
        "b.a.example.com",
        "other.test",
        "",
    ]
    .map(|it| Name::parse(it).ok());
    let addresses = [
        "203.0.113.7",
        "203.0.113.8",
        "10.1.0.1",
        "10.2.0.1",
        "192.0.2.1",
        "2001:db8::1",
    ];
    let around = Surroundings {
        local: vec!["192.0.2.0/24".parse().unwrap()],
        ..Surroundings::default()
    };
    let mut attempts = Vec::new();
    for name in names.iter().map(Option::as_ref) {
        attempts.extend(name.map(|_| Attempt {
            protocol: Protocol::Dns,
            name,
            ..Attempt::default()
        }));
        for address in addresses.map(|it| it.parse().ok()) {
            for (protocol, port) in [
                (Protocol::Tcp, 443),
                (Protocol::Tcp, 22),
                (Protocol::Udp, 443),
            ] {
                attempts.push(Attempt {
                    protocol,
                    name,
                    address,
                    port: Some(port),
                    ..Attempt::default()
                });
            }
        }
    }
    Vec::from_iter(
        attempts
            .into_iter()
            .map(|it| egress.decide(it, &around).is_allowed()),
    )
}

pub fn is_within(narrow: &Egress, wide: &Egress) -> bool {
    outcomes(narrow)
        .into_iter()
        .zip(outcomes(wide))
        .all(|(narrow, wide)| wide || !narrow)
}

prop_compose! {
    fn egress()(
        lists in prop::collection::vec(rules(), 0..3),
        deny in subsequence(RULES, 0..2),
        range in prop::option::of(ranges()),
    ) -> Egress {
        Egress {
            lists: Vec::from_iter(lists.into_iter().map(|it| list(it).unwrap())),
            deny: list(deny).unwrap(),
            private_ranges: Vec::from_iter(range.map(|it| it.parse().unwrap())),
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        max_global_rejects: 50_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn rules_that_cover_others_allow_all_that_those_do(wide in egress(), narrow in egress()) {
        prop_assert!(wide.covers(&wide));
        prop_assume!(wide.covers(&narrow));
        prop_assert!(is_within(&narrow, &wide));
    }
}
