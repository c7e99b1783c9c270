//! The node's containers and the audit log's counts, for Prometheus.
//!
//! No label holds a workload's text, so a workload can neither forge a series nor make many.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::doctor;
use super::verify::{self, Verdict};
use base::error::Result;
use base::log;
use egress::tally::Destination;
use policy::{BackendKind, Handler, Tier};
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

/// Only the lines that hold one of these count.
const MARKS: [&str; 4] = [
    "\"refusal\"",
    "\"reclaim\"",
    "\"oom_killed\":true",
    "\"allowed\":false",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    event: String,
    id: String,
    tier: Option<Tier>,
    backend: Option<BackendKind>,
    profile: Option<String>,
    oom_killed: Option<bool>,
    destinations: Vec<Destination>,
}

pub fn gather(runtime: &Runtime) -> Result<String> {
    // A node that refuses everything is still to be watched.
    let policy = runtime.policy().inspect_err(|error| log::warn(error));
    let (is_valid, policy) = (policy.is_ok(), &policy.unwrap_or_default());
    // Prometheus misses the first event of a series that did not start at zero.
    let profiles = Vec::from_iter(policy.profiles.keys().cloned());
    let choices = setup::handler_names(&profiles).flat_map(|name| {
        Handler {
            name,
            ..Handler::default()
        }
        .choose(policy)
    });
    let classes = choices
        .map(|it| (Some(it.tier), Some(it.backend), it.profile))
        .chain([Class::default()]);
    let mut all: BTreeMap<Class, Counts> = classes.map(|it| (it, Counts::default())).collect();

    let mut unreadable = 0;
    for it in verify::all(&runtime.store)
        .content
        .containers
        .into_iter()
        .filter(|it| !doctor::is_canary(&it.id))
    {
        unreadable += u64::from(it.result == Verdict::Unreadable);
        if matches!(it.result, Verdict::Verified | Verdict::Drifted) {
            let counts = all.entry((it.tier, it.backend, it.profile)).or_default();
            counts.containers += 1;
            counts.drifted += u64::from(it.result == Verdict::Drifted);
        }
    }
    // Not the rotated logs: a counter may fall to zero, but after any other fall Prometheus counts the rest again.
    if let Some(log) = audit::path(&runtime.audit_log()) {
        audit::each_line(
            &log,
            |text| MARKS.iter().any(|it| text.contains(it)),
            |line: Line| {
                if doctor::is_canary(&line.id) {
                    return;
                }
                let counts = all
                    .entry((line.tier, line.backend, line.profile))
                    .or_default();
                counts.refusals += u64::from(line.event == "refusal");
                counts.reclaims += u64::from(line.event == "reclaim");
                counts.oom_kills += u64::from(line.oom_killed == Some(true));
                let denied = line.destinations.iter().filter(|it| !it.allowed);
                counts.denials =
                    denied.fold(counts.denials, |sum, it| sum.saturating_add(it.count));
            },
        )?;
    }

    let mut text = String::new();
    for (name, help, value) in METRICS {
        write_metric(
            &mut text,
            name,
            help,
            all.iter()
                .map(|(class, counts)| (labels(class), value(counts))),
        );
    }
    write_metric(
        &mut text,
        "unreadable_containers",
        "Containers whose state or processes can't be read.",
        [(String::new(), unreadable)],
    );
    write_metric(
        &mut text,
        "policy_valid",
        "Whether the policy can be read. If not, every container is refused.",
        [(String::new(), is_valid.into())],
    );
    Ok(text)
}

fn labels((tier, backend, profile): &Class) -> String {
    // A profile's name is a DNS label, unless the log is damaged.
    let profile = profile
        .as_deref()
        .unwrap_or_default()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let tier = tier.map_or("", Tier::name);
    let backend = backend.map_or("", BackendKind::name);
    format!("{{tier=\"{tier}\",backend=\"{backend}\",profile=\"{profile}\"}}")
}

fn write_metric(
    text: &mut String,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (String, u64)>,
) {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    *text += &format!("# HELP stockade_{name} {help}\n# TYPE stockade_{name} {kind}\n");
    text.extend(
        series
            .into_iter()
            .map(|(labels, value)| format!("stockade_{name}{labels} {value}\n")),
    );
}
