//! Turns the reasons in audit lines into types. No other part of `why` looks inside a reason.
//!
//! The log stores a reason only as a sentence, so the phrases here are part of its format. If a message is
//! reworded, add the new phrase and keep the old one, which the lines of earlier releases still have.

use runtime::store::format::Change;

/// Why a gateway denied a destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denied {
    UnknownAuthority,
    CertificateRejected,
    UnsearchableEncoding,
    TooManyConnections,
    UnfitForSecret,
    /// By this key of the policy.
    ByKey(&'static str),
    NotListed,
}

/// The first phrase that a reason contains decides.
const DENIALS: [(&str, Denied); 8] = [
    ("ca_file", Denied::UnknownAuthority),
    ("gateway's certificate", Denied::CertificateRejected),
    ("in an encoding", Denied::UnsearchableEncoding),
    ("decrypted connections", Denied::TooManyConnections),
    ("secret's host", Denied::UnfitForSecret),
    ("egress_deny", Denied::ByKey("egress_deny")),
    ("private_ranges", Denied::ByKey("private_ranges")),
    ("local_access", Denied::ByKey("local_access")),
];

pub fn denial(reason: &str) -> Denied {
    let found = DENIALS.iter().find(|(phrase, _)| reason.contains(phrase));
    found.map_or(Denied::NotListed, |(_, denied)| *denied)
}

/// A change of the policy's to a bundle that can explain a failure.
#[derive(Clone, Copy, PartialEq)]
pub enum Changed {
    User,
    ReadOnlyRoot,
    SetIdDenied,
    VolumeNotOwned,
    TokenRemoved,
    CapabilitiesDropped,
    MemoryLowered,
    MemoryDefaulted,
    ProcessCap,
}

pub fn change(stored: &Change) -> Option<Changed> {
    let says = |phrase| stored.change.contains(phrase);
    Some(match stored.field.as_str() {
        "process.user.uid" => Changed::User,
        "root.readonly" => Changed::ReadOnlyRoot,
        "linux.seccomp" if says("setuid") => Changed::SetIdDenied,
        "mounts" if says("has only the rights") => Changed::VolumeNotOwned,
        "mounts" if says("serviceaccount removed") => Changed::TokenRemoved,
        "process.capabilities" if says("dropped") => Changed::CapabilitiesDropped,
        "linux.resources.memory.limit" if says("lowered") => Changed::MemoryLowered,
        "linux.resources.memory.limit" => Changed::MemoryDefaulted,
        "linux.resources.pids.limit" => Changed::ProcessCap,
        _ => return None,
    })
}

/// A refusal's problem, and its fix if it has one.
pub fn refusal(reason: &str) -> (&str, Option<&str>) {
    let (problem, fix) = reason.rsplit_once(".\n").unzip();
    let problem = problem.unwrap_or(reason);
    (problem.trim_start_matches("refused: "), fix)
}

/// The option, such as `--timeout`, whose time ran out. `None` if the policy's `max_lifetime` did.
pub fn expired_option(reason: &str) -> Option<&str> {
    reason.split(' ').next().filter(|it| *it != "max_lifetime")
}

#[test]
fn this_releases_own_reasons_are_recognised() {
    let error = base::error::Error::refused("standard", "says no", "Ask again.");
    let parts = ("tier standard says no", Some("Ask again."));
    assert_eq!(refusal(&error.to_string()), parts);
    let mut rules = egress::Egress::default();
    rules.deny.push("192.0.2.1".parse().unwrap());
    let attempt = egress::Attempt::default().at([192, 0, 2, 1].into());
    let reason = rules.decide(attempt, &Default::default()).reason();
    assert_eq!(denial(&reason), Denied::ByKey("egress_deny"));
}
