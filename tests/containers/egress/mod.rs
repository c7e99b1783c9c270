//! Profiles and egress lists, against an internet of the tests' own.

mod clients;
mod denials;
mod evidence;
mod faults;
mod joining;
mod profiles;
mod promises;
mod protocols;

use crate::support::*;

/// `NAME=ok` or `NAME=failed` for each command.
fn trying(commands: &[(&str, &str)]) -> String {
    let line = |(name, command): &(&str, &str)| {
        format!("if ({command}) >/dev/null 2>&1; then echo {name}=ok; else echo {name}=failed; fi")
    };
    Vec::from_iter(commands.iter().map(line)).join("\n")
}

/// Runs a script in a sandbox, after `client.py`.
#[track_caller]
fn python(internet: &Internet, runtime: &Runtime, options: &str, script: &str) -> String {
    let script = format!("{}\n{script}", include_str!("client.py"));
    internet
        .sandbox(runtime.cmd([""; 0]), options)
        .args(["/usr/bin/python3", "-c", &script])
        .run()
        .ok()
}

/// The audit log's count for a destination, and its first reason.
fn recorded(runtime: &Runtime, destination: &str, allowed: bool) -> (u64, String) {
    let lines = runtime.audit();
    let all = lines
        .iter()
        .filter(|it| it["event"] == "egress")
        .flat_map(|it| it["destinations"].as_array())
        .flatten();
    let own = Vec::from_iter(
        all.filter(|it| it["destination"] == destination && it["allowed"] == allowed),
    );
    let reason = own
        .first()
        .map(|it| it["reason"].as_str().unwrap().to_owned());
    (
        own.iter().map(|it| it["count"].as_u64().unwrap()).sum(),
        reason.unwrap_or_default(),
    )
}

/// The keeper and the gateway of a container.
fn helpers(container: &Container) -> [u32; 2] {
    let folders = host::cgroups_named(&format!("{}-gateway", container.id));
    let mut pids = Vec::from_iter(
        host::read(folders[0].join("cgroup.procs"))
            .lines()
            .map(|it| it.parse().unwrap()),
    );
    pids.sort_by_key(|&pid| host::status_field(pid, "Name").unwrap() != "stockade-keeper");
    pids.try_into().unwrap()
}
