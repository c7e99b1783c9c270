//! Real work under gVisor, wherever its files may live, beside stock gVisor. `scripts/setup bench` fetches the jobs.
//!
//! Each sample is a new container or sandbox, and is timed inside.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use serde_json::json;

use crate::bundle::{Bundle, image_of, rootfs};
use crate::gvisor::STOCK;
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::resources::printed;
use crate::runtime::{Runtime, succeed};
use crate::{Result, sandboxes};

/// On the disk, as a sandbox's root is.
const FOLDER: &str = "/var/lib/jobs";
const ROOT: &str = "/var/lib/jobs/root";
const VOLUME: &str = "/var/lib/jobs/volume";

const DIRECT_FILES: &str = "[runsc]\ndirect_files = true";

/// Every run starts from nothing, and leaves no cache for the next.
const PRELUDE: &str = r#"set -e; cd "$(mktemp -dp /data)"; export HOME=$PWD TMPDIR=$PWD PATH=/usr/local/bin:/usr/bin:/bin PYTHONDONTWRITEBYTECODE=1"#;

enum Work {
    /// One of those in `work.c`.
    Mode(&'static str),
    Script(&'static str),
}

struct Job {
    title: &'static str,
    work: Work,
    /// For `do`, for the other roots that stay in the guest, and for those on the host with `direct_files`.
    targets: [Option<f64>; 3],
}

const INSTALL: [Option<f64>; 3] = [Some(1.15), Some(1.15), Some(1.35)];

const JOBS: [Job; 5] = [
    Job {
        title: "walking the image",
        work: Work::Mode("walk"),
        targets: [Some(0.5), None, None],
    },
    Job {
        title: "2,000 files in the root",
        work: Work::Mode("files"),
        targets: [Some(1.0), Some(1.0), None],
    },
    Job {
        title: "uv pip install",
        work: Work::Script(
            "uv pip install -q --no-cache --no-index --find-links /jobs/wheels --target site flask requests rich",
        ),
        targets: INSTALL,
    },
    Job {
        title: "npm ci",
        work: Work::Script(
            "cp /jobs/package*.json .; npm ci --offline --no-audit --logs-max=0 --cache /jobs/cache",
        ),
        targets: INSTALL,
    },
    Job {
        title: "pytest",
        work: Work::Script("python -m pytest -q -p no:cacheprovider --pyargs networkx.readwrite"),
        targets: [None; 3],
    },
];

fn bundle(command: &[&str]) -> Result<Bundle> {
    let mut bundle = Bundle::new(command)?;
    bundle.0["root"]["path"] = ROOT.into();
    bundle.0["linux"]["resources"] = json!({});
    Ok(bundle)
}

fn make_root() -> Result<()> {
    let (jobs, data) = (
        format!("{}/jobs", env::var("STOCKADE_TOOLS")?),
        format!("{ROOT}/data"),
    );
    fs::create_dir_all(VOLUME)?;
    chown(VOLUME, Some(65532), Some(65532))?;
    succeed(Command::new("cp").args(["-a", &jobs, ROOT]))?;
    fs::copy(rootfs()?.join("bin/work"), format!("{ROOT}/bin/work"))?;
    fs::create_dir(&data)?;
    Ok(fs::set_permissions(data, Permissions::from_mode(0o1777))?)
}

pub fn measure(report: &mut Report) -> Result<()> {
    make_root()?;
    let (ours, runsc) = (Runtime::stockade("untrusted")?, Runtime::peer("runsc")?);
    let (direct, host) = (
        ours.under("direct", DIRECT_FILES)?,
        Runtime::stockade("trusted")?,
    );
    let image = format!("--image={}", image_of(ROOT.as_ref())?);
    let run =
        |runtime: &Runtime, bundle: Bundle| printed(&mut runtime.launch("run", &bundle.write()?).0);
    for Job {
        title,
        work,
        targets: [of_do, in_guest, on_host],
    } in JOBS
    {
        let script;
        let command = &match work {
            Work::Mode(mode) => vec!["/bin/work", mode],
            Work::Script(text) => {
                script = format!("{PRELUDE}; {text}");
                vec!["/bin/work", "time", "/bin/sh", "-c", &script]
            }
        };
        let in_pod = || {
            let pod = ours.start(&Bundle::new(&["/bin/sleep", "1000"]).and_then(|mut it| {
                it.0["linux"]["resources"] = json!({});
                it.in_pod(None)?.write()
            })?)?;
            let taken = run(
                &ours,
                bundle(command)?.in_pod(Some((&pod, &ours.pid_of(&pod)?)))?,
            );
            ours.delete(&pod).and(taken)
        };
        let in_sandbox = |runtime: &Runtime, more: &str| {
            runtime.time(&format!("sandbox create job {image}{more}"))?;
            let taken = printed(
                runtime
                    .command(&["sandbox", "exec", "job", "--"])
                    .args(command),
            );
            sandboxes::delete(runtime, "job").and(taken)
        };
        // What it leaves in the root would be in the others' walks.
        let in_bundle = |runtime: &Runtime| {
            let taken = run(runtime, bundle(command)?);
            succeed(Command::new("find").args([
                &format!("{ROOT}/data"),
                "-mindepth",
                "1",
                "-delete",
            ]))
            .and(taken)
        };
        let rows = [
            (
                "do --image",
                of_do,
                &(|| printed(ours.command(&["do", &image, "--"]).args(command))) as &dyn Fn() -> _,
            ),
            ("a pod", in_guest, &in_pod),
            ("a --fast-root sandbox", in_guest, &|| {
                in_sandbox(&ours, " --fast-root")
            }),
            ("a sandbox", None, &|| in_sandbox(&ours, "")),
            ("a sandbox, direct_files", on_host, &|| {
                in_sandbox(&direct, "")
            }),
            ("a bundle, as Docker's", None, &|| in_bundle(&ours)),
            ("a bundle, direct_files", on_host, &|| in_bundle(&direct)),
            ("the host's kernel", None, &|| in_bundle(&host)),
        ];
        let mut contenders = Vec::from(rows.map(|(name, _, sample)| contender(name, sample)));
        contenders.push(contender(STOCK, || in_bundle(&runsc)));
        let table = report.race(title, "ms", 5, Pace::Paused, contenders)?;
        for (name, target, _) in rows {
            table.ratio(name, STOCK, target.map(AtMost));
        }
    }

    let on_volume = |runtime| {
        let mut bundle = bundle(&["/bin/work", "files"])?;
        let mounts = bundle.0["mounts"]
            .as_array_mut()
            .ok_or("the bundle has no mounts")?;
        mounts.push(
            json!({"destination": "/data", "source": VOLUME, "type": "bind", "options": ["rbind"]}),
        );
        run(runtime, bundle)
    };
    let contenders = vec![
        contender("default", || on_volume(&ours)),
        contender("direct_files", || on_volume(&direct)),
        contender(STOCK, || on_volume(&runsc)),
    ];
    report
        .race("2,000 files on a volume", "ms", 9, Pace::Paused, contenders)?
        .ratio("default", STOCK, None)
        .ratio("direct_files", STOCK, Some(AtMost(1.1)));
    Ok(fs::remove_dir_all(FOLDER)?)
}
