//! The node's containers and the audit log's counts, for Prometheus.
//!
//! No label holds a workload's text, so a workload can neither forge a series nor make many.

use std::collections::BTreeMap;

use super::doctor;
use super::verify::{self, Verdict};
use super::why::history::{Event, Line};
use base::error::Result;
use base::log;
use policy::{BackendKind, Tier};
use runtime::audit;
use runtime::container::Runtime;

/// A tier, a backend and a profile. A refusal can come before any is known.
type Class = (Option<Tier>, Option<BackendKind>, Option<String>);

#[derive(Default)]
struct Counts {
    containers: u64,
    drifted: u64,
    refusals: u64,
    oom_kills: u64,
    reclaims: u64,
    denials: u64,
}

/// Its name, its help and its value. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str, fn(&Counts) -> u64);

#[rustfmt::skip]
const METRICS: [Metric; 6] = [
    ("containers", "Containers that are created, running or paused.", |it| it.containers),
    ("drifted_containers", "Those that the kernel no longer confines as was recorded.", |it| it.drifted),
    ("refusals_total", "Commands that were refused.", |it| it.refusals),
    ("oom_kills_total", "Deleted containers in which the kernel had killed a process for memory.", |it| it.oom_kills),
    ("reclaims_total", "Containers that were killed at the end of their time.", |it| it.reclaims),
    ("egress_denied_total", "Connections, datagrams and queries that a gateway denied.", |it| it.denials),
];

/// A line that holds none of these pieces of JSON counts for nothing, so it is not parsed.
const MARKS: [&str; 4] = [
    "\"refusal\"",
    "\"reclaim\"",
    "\"oom_killed\":true",
    "\"allowed\":false",
];

pub fn gather(runtime: &Runtime) -> Result<String> {
    // A node that refuses everything is still to be watched.
    let policy = runtime.policy().inspect_err(|error| log::warn(error));
    let (is_valid, policy) = (policy.is_ok(), &policy.unwrap_or_default());
    // Prometheus misses the first event of a series that did not start at zero.
    let mut all = BTreeMap::from([(Class::default(), Counts::default())]);
    for choice in super::handlers(policy).into_iter().filter_map(|(_, it)| it) {
        let class = (Some(choice.tier), Some(choice.backend), choice.profile);
        all.entry(class).or_default();
    }

    let mut unreadable = 0;
    let containers = verify::all(&runtime.store).containers.into_iter();
    for it in containers.filter(|it| !doctor::is_canary(&it.id)) {
        unreadable += u64::from(it.result == Verdict::Unreadable);
        if matches!(it.result, Verdict::Verified | Verdict::Drifted) {
            let counts = all.entry((it.tier, it.backend, it.profile)).or_default();
            counts.containers += 1;
            counts.drifted += u64::from(it.result == Verdict::Drifted);
        }
    }
    let count = |line: Line| {
        if doctor::is_canary(&line.id) {
            return;
        }
        let class = (line.tier, line.backend, line.profile);
        let counts = all.entry(class).or_default();
        counts.refusals += u64::from(line.event == Event::Refusal);
        counts.reclaims += u64::from(line.event == Event::Reclaim);
        counts.oom_kills += u64::from(line.oom_killed == Some(true));
        let denied = line.destinations.iter().filter(|it| !it.allowed);
        counts.denials = denied.fold(counts.denials, |sum, it| sum.saturating_add(it.count));
    };
    // Not the rotated logs: a counter may fall to zero, but after any other fall Prometheus counts the rest again.
    if let Some(log) = audit::path(&runtime.audit_log()) {
        audit::each_line(&log, |text| MARKS.iter().any(|it| text.contains(it)), count)?;
    }

    let mut text = String::new();
    for (name, help, value) in METRICS {
        text += &header(name, help);
        for (class, counts) in &all {
            text += &format!("stockade_{name}{} {}\n", labels(class), value(counts));
        }
    }
    let gauge = |name, help, value: u64| format!("{}stockade_{name} {value}\n", header(name, help));
    let help = "Containers whose state or processes can't be read.";
    text += &gauge("unreadable_containers", help, unreadable);
    let help = "Whether the policy can be read. If not, every container is refused.";
    Ok(text + &gauge("policy_valid", help, is_valid.into()))
}

fn labels((tier, backend, profile): &Class) -> String {
    // A profile's name is a DNS label, unless the log is damaged.
    let profile = profile.as_deref().unwrap_or_default();
    let profile = profile.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let tier = tier.map_or("", Tier::name);
    let backend = backend.map_or("", BackendKind::name);
    format!("{{tier=\"{tier}\",backend=\"{backend}\",profile=\"{profile}\"}}")
}

fn header(name: &str, help: &str) -> String {
    let is_counter = name.ends_with("_total");
    let kind = if is_counter { "counter" } else { "gauge" };
    format!("# HELP stockade_{name} {help}\n# TYPE stockade_{name} {kind}\n")
}
