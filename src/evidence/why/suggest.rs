//! The narrowest egress list for what a workload reached.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use egress::tally::{Denial, Destination, denials};
use egress::{Host, Protocol, Rule};

#[derive(Default, Serialize)]
pub struct Suggestion {
    /// `None` if it had no list, so that nothing was recorded.
    pub egress: Option<Vec<String>>,
    pub denied: Vec<Denial>,
    pub notes: Vec<String>,
}

pub fn suggest(all: &[Destination], had_list: bool) -> Suggestion {
    if !had_list {
        let note = "It had no list, so nothing was recorded. Run it with egress = [\"public\"], or --allow public.";
        return Suggestion {
            notes: vec![note.into()],
            ..Suggestion::default()
        };
    }
    let (mut ports, mut notes) = (BTreeMap::<String, BTreeSet<u16>>::new(), BTreeSet::new());
    for it in all.iter().filter(|it| it.allowed && !it.no_such_name) {
        // The workload chose these names, so one is taken only as a host, and never as a word or a wildcard.
        let Ok((host, port)) = Host::with_port(&it.destination) else {
            notes.insert(
                "It reached more than the log keeps, so this list is not complete.".to_owned(),
            );
            continue;
        };
        if it.protocol == Protocol::Udp && host.name().is_some() {
            notes.insert(format!(
                "It sent UDP to {}, which only a rule for its address allows.",
                it.destination
            ));
        }
        let is_short = host.name().is_some_and(|name| !name.as_str().contains('.'));
        ports
            .entry(format!("{host}{}", if is_short { "." } else { "" }))
            .or_default()
            .extend(port);
    }
    // One that it looked up only to be denied is no more reached than any other.
    let denied = all.iter().filter(|it| !it.allowed);
    let denied =
        BTreeSet::from_iter(denied.filter_map(|it| Some(it.destination.rsplit_once(':')?.0)));
    ports.retain(|host, ports| !ports.is_empty() || !denied.contains(host.trim_end_matches('.')));
    let rules = ports.iter().flat_map(|(host, ports)| {
        let is_name = Host::with_port(host).is_ok_and(|(it, _)| it.name().is_some());
        let is_web = is_name && ports.contains(&80) && ports.contains(&443);
        // A name can be looked up only if some rule has it.
        let lookup = ports.is_empty().then(|| format!("{host}:443"));
        let others = ports
            .iter()
            .filter(move |it| !is_web || ![80, 443].contains(it));
        is_web
            .then(|| host.clone())
            .into_iter()
            .chain(lookup)
            .chain(others.map(move |port| format!("{host}:{port}")))
    });
    let rules = rules
        .flat_map(|it| it.parse::<Rule>())
        .map(|it| it.to_string());
    Suggestion {
        egress: Some(rules.collect()),
        denied: denials(all),
        notes: notes.into_iter().collect(),
    }
}

#[test]
fn no_name_that_a_workload_chooses_becomes_a_wider_rule() {
    let seen = |destination: &str, allowed| Destination {
        destination: destination.into(),
        protocol: Protocol::Tcp,
        allowed,
        reason: String::new(),
        count: 1,
        no_such_name: false,
    };
    let reached = [
        "a.test:443",
        "a.test:80",
        "a.test:22",
        "public:80",
        "*.b.test:1",
        "[2001:db8::1]:5",
        "c.test",
        "d.test",
    ];
    let all = Vec::from_iter(
        reached
            .map(|it| seen(it, true))
            .into_iter()
            .chain([seen("d.test:443", false)]),
    );
    let list = suggest(&all, true);
    assert_eq!(
        list.egress.unwrap(),
        [
            "[2001:db8::1]:5",
            "a.test",
            "a.test:22",
            "c.test:443",
            "public.:80"
        ]
    );
    assert_eq!(
        (list.denied[0].destination.as_str(), list.notes.len()),
        ("d.test:443", 1)
    );
}
