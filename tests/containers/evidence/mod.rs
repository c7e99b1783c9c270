//! `explain`, `verify`, `doctor`, the audit log and `max_lifetime`.

mod audit;
mod doctor;
mod explain;
mod lifetime;
mod limits;
mod metrics;
mod verify;
mod why;

use crate::support::*;

/// The audit log's lines for one kind of event.
fn logged(runtime: &Runtime, event: &str) -> Vec<Value> {
    let lines = runtime.audit().into_iter();
    lines.filter(|line| line["event"] == event).collect()
}

fn events(runtime: &Runtime) -> Vec<String> {
    let name = |line: &Value| line["event"].as_str().unwrap().to_owned();
    runtime.audit().iter().map(name).collect()
}

/// The JSON of a command that exits with `code`.
#[track_caller]
fn findings(command: Cmd, code: i32) -> Value {
    let output = command.args(["--format", "json"]).run();
    let json: Value = output.exits(code).stdout.parse().unwrap();
    assert_eq!(json["version"], 1);
    json
}

/// The item of a list whose `key` is `value`.
#[track_caller]
fn item<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|it| it[key] == value);
    found.unwrap_or_else(|| panic!("no {key} {value:?} in {list:#}"))
}

#[track_caller]
fn assert_mentions(text: &Value, part: &str) {
    assert_contains(text.as_str().unwrap_or_default(), part);
}

/// A pod's name that would clear a terminal, forge a line and reverse the text.
const HOSTILE_NAME: &str = "a\x1b[2J\n{\"event\":\"forged\"}\u{9b}\u{202e}\x7f";

fn in_pod(bundle: Bundle, name: &str) -> Bundle {
    bundle
        .annotate("io.kubernetes.cri.sandbox-name", name)
        .annotate("io.kubernetes.cri.sandbox-namespace", "agents")
        .annotate("io.kubernetes.cri.container-name", "tool")
}

#[track_caller]
fn assert_harmless(text: &str) {
    let is_plain = |c: char| c == '\n' || (' '..='~').contains(&c);
    assert!(text.chars().all(is_plain), "{text:?}");
    assert!(!text.contains("\n{\"event\":\"forged"), "{text:?}");
}

/// Runs `command` after `script`, in a mount namespace of their own.
fn with_mounts(command: Cmd, script: &str) -> Cmd {
    command
        .after(script)
        .under(Cmd::new("unshare").arg("--mount"))
}
