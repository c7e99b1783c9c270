//! Lists and attempts for the property tests, here and in `policy`.

use std::iter::zip;
use std::net::SocketAddr;

use ::egress::Protocol::{Tcp, Udp};
use ::egress::{Attempt, Egress, Name, Surroundings};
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
    let names = "example.com a.example.com b.a.example.com other.test".split(' ');
    let names = Vec::from_iter(names.map(|it| Name::parse(it).ok()).chain([None]));
    let addresses = "203.0.113.7 203.0.113.8 10.1.0.1 10.2.0.1 192.0.2.1 2001:db8::1";
    let around = Surroundings {
        local: vec!["192.0.2.0/24".parse().unwrap()],
        ..Surroundings::default()
    };
    let mut attempts = Vec::new();
    for name in names.iter().map(Option::as_ref) {
        attempts.extend(name.map(|_| Attempt::query(name)));
        for address in addresses.split(' ').map(|it| it.parse().unwrap()) {
            for (protocol, port) in [(Tcp, 443), (Tcp, 22), (Udp, 443)] {
                attempts.push(Attempt::to(protocol, name, SocketAddr::new(address, port)));
            }
        }
    }
    let is_allowed = |attempt| egress.decide(attempt, &around).is_allowed();
    attempts.into_iter().map(is_allowed).collect()
}

pub fn is_within(narrow: &Egress, wide: &Egress) -> bool {
    zip(outcomes(narrow), outcomes(wide)).all(|(narrow, wide)| wide || !narrow)
}
