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
    let mut ports = BTreeMap::<String, BTreeSet<u16>>::new();
    let mut notes = BTreeSet::new();
    for it in all.iter().filter(|it| it.allowed && !it.no_such_name) {
        // The workload chose these names, so each is taken only as a host, and never as a keyword or a wildcard.
        let Ok((host, port)) = Host::with_port(&it.destination) else {
            let note = "It reached more than the log keeps, so this list is not complete.";
            notes.insert(note.into());
            continue;
        };
        if it.protocol == Protocol::Udp && host.name().is_some() {
            let remark = "which only a rule for its address allows";
            notes.insert(format!("It sent UDP to {}, {remark}.", it.destination));
        }
        let is_short = host.name().is_some_and(|name| !name.as_str().contains('.'));
        let host = format!("{host}{}", if is_short { "." } else { "" });
        ports.entry(host).or_default().extend(port);
    }
    // A name that the workload looked up, and was then denied a connection to, does not count as reached.
    let denied = all.iter().filter(|it| !it.allowed);
    let denied =
        BTreeSet::from_iter(denied.filter_map(|it| Some(it.destination.rsplit_once(':')?.0)));
    ports.retain(|host, ports| !ports.is_empty() || !denied.contains(host.trim_end_matches('.')));
    let mut rules = Vec::new();
    for (host, mut ports) in ports {
        let is_name = Host::with_port(&host).is_ok_and(|(it, _)| it.name().is_some());
        if ports.is_empty() {
            // A name can be looked up only if some rule has it.
            ports.insert(443);
        } else if is_name && ports.contains(&80) && ports.contains(&443) {
            ports.retain(|port| ![80, 443].contains(port));
            rules.push(host.parse::<Rule>());
        }
        rules.extend(ports.iter().map(|port| format!("{host}:{port}").parse()));
    }
    Suggestion {
        egress: Some(rules.iter().flatten().map(Rule::to_string).collect()),
        denied: denials(all),
        notes: notes.into_iter().collect(),
    }
}

#[test]
fn no_name_that_a_workload_chooses_becomes_a_wider_rule() {
    let seen = |destination: &str, allowed| Destination {
        destination: destination.into(),
        allowed,
        count: 1,
        ..Destination::default()
    };
    let reached =
        "a.test:443 a.test:80 a.test:22 public:80 *.b.test:1 [2001:db8::1]:5 c.test d.test";
    let mut all = Vec::from_iter(reached.split(' ').map(|it| seen(it, true)));
    all.push(seen("d.test:443", false));
    let list = suggest(&all, true);
    let rules = "[2001:db8::1]:5 a.test a.test:22 c.test:443 public.:80";
    assert_eq!(list.egress.unwrap().join(" "), rules);
    assert_eq!(list.denied[0].destination, "d.test:443");
    assert_eq!(list.notes.len(), 1);
}
