//! Lists and attempts for the property tests, here and in `policy`.

use ::egress::{Attempt, Egress, Name, Protocol, Surroundings};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

pub const RULES: &[&str] = &[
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
