//! Real work in a gVisor sandbox's own root, beside the host. `scripts/setup bench` fetches it.

use std::process::Command;
use std::{env, fs};

use serde_json::json;

use crate::bundle::{Bundle, SCRATCH};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed, time};
use crate::{Result, sandboxes};

/// On the disk, as a sandbox's root is.
const HOSTS_ROOT: &str = "/var/lib/jobs";

/// Every run starts from nothing, and leaves no cache for the next.
const PRELUDE: &str = r#"set -e; cd "$(mktemp -d)"; export HOME=$PWD PATH=/usr/local/bin:/usr/bin:/bin PYTHONDONTWRITEBYTECODE=1"#;

/// The name, the command and the target.
const JOBS: [(&str, &str, f64); 3] = [
    (
        "pytest",
        "python -m pytest -q -p no:cacheprovider --pyargs networkx.readwrite",
        2.0,
    ),
    (
        "npm ci",
        "cp /jobs/package*.json .; npm ci --offline --no-audit --logs-max=0 --cache /jobs/cache",
        2.5,
    ),
    (
        "uv pip install",
        "uv pip install --no-cache --no-index --find-links /jobs/wheels --target site flask requests rich",
        4.0,
    ),
];

pub fn measure(report: &mut Report) -> Result<()> {
    let root = format!("{}/jobs", env::var("STOCKADE_TOOLS")?);
    succeed(Command::new("cp").args(["-a", &root, HOSTS_ROOT]))?;
    let (ours, host) = (
        Runtime::stockade("untrusted")?,
        Runtime::stockade("trusted")?,
    );
    let policy = format!("{SCRATCH}/jobs.toml");
    for (name, holds_root) in [("plain", false), ("held", true)] {
        fs::write(&policy, format!("[runsc]\nholds_root = {holds_root}"))?;
        time(&mut ours.command(&[
            "--policy", &policy, "sandbox", "create", name, "--rootfs", &root,
        ]))?;
    }
    for (title, command, target) in JOBS {
        let script = format!("{PRELUDE}; {command}");
        let mut bundle = Bundle::new(&["/bin/sh", "-c", &script])?;
        bundle.0["root"]["path"] = HOSTS_ROOT.into();
        bundle.0["linux"]["resources"] = json!({});
        let bundle = bundle.write()?;
        let inside = |name| {
            time(&mut ours.command(&["sandbox", "exec", name, "--", "/bin/sh", "-c", &script]))
        };
        let contenders = vec![
            contender("gVisor sandbox", || inside("plain")),
            contender("with holds_root", || inside("held")),
            contender("host", || host.time_run(&bundle)),
        ];
        report
            .race(title, "ms", 5, Pace::Paused, contenders)?
            .ratio("gVisor sandbox", "host", Some(AtMost(target)))
            .ratio("with holds_root", "host", Some(AtMost(target)));
    }
    for name in ["plain", "held"] {
        sandboxes::delete(&ours, name)?;
    }
    Ok(fs::remove_dir_all(HOSTS_ROOT)?)
}
