//! What a container costs in memory, and what a tier costs its workload.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::Result;
use crate::bundle::{Bundle, rootfs};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed};

const OURS: &str = "stockade standard";

fn with_crun() -> Result<[Runtime; 2]> {
    Ok([Runtime::stockade("standard")?, Runtime::peer("crun")?])
}

pub fn printed(command: &mut Command) -> Result<f64> {
    Ok(succeed(command)?.trim().parse()?)
}

pub fn peak(report: &mut Report) -> Result<()> {
    let (bundle, work) = (
        Bundle::new(&["/bin/true"])?.with_profile()?.write()?,
        rootfs()?.join("bin/work"),
    );
    let once = |runtime: &Runtime| {
        let (run, _) = runtime.launch("run", &bundle);
        printed(
            Command::new(&work)
                .arg("peak")
                .arg(run.get_program())
                .args(run.get_args()),
        )
    };
    let runtimes = with_crun()?;
    let contenders = runtimes
        .iter()
        .map(|runtime| contender(&runtime.name, || once(runtime)))
        .collect();
    report
        .race(
            "peak resident memory of run, in its largest process",
            "KiB",
            20,
            Pace::BackToBack,
            contenders,
        )?
        .ratio(OURS, "crun", Some(AtMost(1.0)));
    Ok(())
}

pub fn smallest(report: &mut Report) -> Result<()> {
    let mut rows = Vec::new();
    for runtime in with_crun()? {
        let runs_in = |kib: &u64| -> Result<bool> {
            let mut bundle = Bundle::new(&["/bin/true"])?.with_profile()?;
            bundle.0["linux"]["resources"]["memory"] =
                json!({"limit": kib << 10, "swap": kib << 10});
            let bundle = bundle.write()?;
            Ok((0..5).all(|_| runtime.time_run(&bundle).is_ok()))
        };
        let limit = (128..16384)
            .step_by(64)
            .find(|kib| runs_in(kib).unwrap_or(false));
        rows.push((
            runtime.name.clone(),
            vec![limit.ok_or("it ran in no limit")? as f64],
        ));
    }
    report
        .table("smallest memory limit for five runs of true", "KiB", rows)
        .ratio(OURS, "crun", Some(AtMost(1.0)));
    Ok(())
}

pub fn kib(pid: &str, field: &str) -> Result<f64> {
    let memory = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let value = memory
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(value.ok_or("smaps_rollup lacks a line")?.parse()?)
}

pub fn private_kib(pid: &str) -> Result<f64> {
    Ok(kib(pid, "Private_Clean:")? + kib(pid, "Private_Dirty:")?)
}

pub fn monitor(report: &mut Report) -> Result<()> {
    let runtime = Runtime::stockade("untrusted")?;
    let bundle = Bundle::new(&["/bin/sleep", "1000"])?
        .with_profile()?
        .write()?;
    // With a single monitor, the pages of the binary would count as its own.
    let ids = [runtime.start(&bundle)?, runtime.start(&bundle)?];
    let pid = runtime.pid_of(&ids[0])?;
    let rows = [
        ("private", private_kib(&pid)?),
        (
            "anonymous, shared with its helper too",
            kib(&pid, "Anonymous:")?,
        ),
    ];
    ids.iter().try_for_each(|id| runtime.delete(id).map(drop))?;
    let table = report.table(
        "memory of an idle monitor",
        "KiB",
        rows.map(|(name, kib)| (name.into(), vec![kib])).into(),
    );
    table.judge(
        "private, in MiB",
        table.median("private") / 1024.0,
        Some(AtMost(1.0)),
    );
    Ok(())
}

fn work<'a>(
    report: &'a mut Report,
    title: &str,
    unit: &'static str,
    mode: &str,
    rounds: usize,
    runtimes: &[Runtime],
) -> Result<&'a mut crate::report::Table> {
    let bundle = Bundle::new(&["/bin/work", mode])?.with_profile()?.write()?;
    let bundle: &Path = &bundle;
    let contenders = runtimes.iter().map(|runtime| {
        contender(&runtime.name, || {
            printed(&mut runtime.launch("run", bundle).0)
        })
    });
    report.race(title, unit, rounds, Pace::Paused, contenders.collect())
}

pub fn syscalls(report: &mut Report) -> Result<()> {
    work(
        report,
        "one allowed system call",
        "ns",
        "syscalls",
        60,
        &with_crun()?,
    )?
    .ratio(OURS, "crun", Some(AtMost(1.0)));
    Ok(())
}

pub fn workloads(report: &mut Report) -> Result<()> {
    let runtimes = ["trusted", "standard", "untrusted"]
        .into_iter()
        .map(Runtime::stockade)
        .collect::<Result<Vec<_>>>()?;
    for (title, mode) in [
        ("CPU-bound workload", "cpu"),
        ("file-heavy workload", "files"),
    ] {
        work(report, title, "ms", mode, 9, &runtimes)?
            .ratio(OURS, "stockade trusted", None)
            .ratio("stockade untrusted", "stockade trusted", None);
    }
    Ok(())
}
