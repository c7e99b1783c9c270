//! A start as a user of Docker sees it.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::Result;
use crate::bundle::{SCRATCH, rootfs};
use crate::gvisor::{ONE_SPARE, WARM, and_top_up};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{NO_NETWORK, Runtime, time};

pub const DOCKER: &str = "/run/rig/docker";

fn with_spare() -> Result<Runtime> {
    Runtime::stockade("untrusted")?.under("spare", ONE_SPARE)
}

/// The daemon stays until the isolation ends, so the measures that need it come last.
pub fn start_docker() -> Result<()> {
    if fs::exists(DOCKER)? {
        return Ok(());
    }
    rootfs()?;
    let peers = json!({"runtimes": {
        "peer-crun": {"path": Runtime::peer("crun")?.program},
        "peer-runc": {"path": Runtime::peer("runc")?.program},
        "peer-runsc": {"path": Runtime::peer("runsc")?.program, "runtimeArgs": [NO_NETWORK]},
        "peer-spare": {"path": with_spare()?.program, "runtimeArgs": ["--tier=untrusted", format!("--policy={SCRATCH}/spare.toml")]},
    }});
    fs::create_dir_all("/etc/docker")?;
    fs::write("/etc/docker/daemon.json", peers.to_string())?;
    let rig = concat!(env!("CARGO_MANIFEST_DIR"), "/integration/rigs/docker");
    time(
        Command::new(rig)
            .arg(Runtime::stockade("standard")?.program)
            .arg("28"),
    )
    .map(drop)
}

pub fn docker(report: &mut Report) -> Result<()> {
    start_docker()?;
    let run = |handler: &str| {
        let options = [
            "run",
            "--rm",
            "--network=none",
            "--pids-limit=128",
            "--memory=256m",
            "--runtime",
        ];
        time(
            Command::new(DOCKER)
                .args(options)
                .args([handler, "localhost/busybox", "true"]),
        )
    };
    let handlers = [
        "stockade-standard",
        "stockade-trusted",
        "stockade-untrusted",
        "peer-crun",
        "peer-runc",
        "peer-runsc",
    ];
    let warm = with_spare()?;
    let mut contenders = Vec::from(
        handlers.map(|handler| contender(handler.trim_start_matches("peer-"), || run(handler))),
    );
    contenders.push(contender(WARM, || and_top_up(&warm, run("peer-spare"))));
    report
        .race(
            "docker run --rm --network=none, end to end",
            "ms",
            30,
            Pace::Paused,
            contenders,
        )?
        .ratio("stockade-standard", "crun", None)
        .ratio("stockade-standard", "runc", None)
        .ratio("stockade-untrusted", "runsc", None)
        .ratio(WARM, "runsc", Some(AtMost(0.6)));
    warm.under("spare", "")?.time("pool spare").map(drop)
}
