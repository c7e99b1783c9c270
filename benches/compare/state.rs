//! Snapshots, forks and restarts of a sandbox that has been prepared.

use std::fs;
use std::process::Command;
use std::time::Instant;

use crate::Result;
use crate::bundle::{SCRATCH, image_of};
use crate::engines::{self, DOCKER};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed, time};

const FORKS: usize = 8;
const FILE_SIZE: usize = 10_000;
const JOB: &str = "sleep 10000 >/dev/null 2>&1 &";

/// Writes `count` files, a hundred to a folder.
fn preparation(count: usize) -> String {
    let (size, folders) = (FILE_SIZE - 1, count / 100);
    let files = format!(
        r#"for (n = 0; n < 100; n++) {{ f = d "/" n; printf "%{size}d\n", n > f; close(f) }}"#
    );
    format!(
        "cd /tmp; mkdir $(seq {folders}); awk 'BEGIN {{ for (d = 1; d <= {folders}; d++) {files} }}'"
    )
}

fn busybox() -> String {
    let tools = std::env::var("STOCKADE_TOOLS").unwrap_or_default();
    format!("{tools}/images/busybox.tar")
}

/// Nobody inherits what an earlier step has left unwritten.
fn settle() -> Result<()> {
    succeed(&mut Command::new("sync")).map(drop)
}

fn create(runtime: &Runtime, name: &str) -> Result<f64> {
    runtime.time(&format!("sandbox create {name} --image {}", busybox()))
}

fn prepare(runtime: &Runtime, count: usize, job: &str) -> Result<()> {
    create(runtime, "parent")?;
    let script = format!("{}; {job}", preparation(count));
    succeed(&mut runtime.command(&["sandbox", "exec", "parent", "--", "sh", "-c", &script]))?;
    settle()
}

/// In MiB: what the sandboxes' folders take on the host, with the room that is reserved for them.
fn taken(folders: &str) -> Result<f64> {
    let total = succeed(
        Command::new("sh").args(["-c", &format!("du -sck {folders} | tail -1 | cut -f 1")]),
    )?;
    Ok(total.trim().parse::<f64>()? / 1024.0)
}

/// The time for each fork. `look` gets their names.
fn fork(
    runtime: &Runtime,
    count: usize,
    job: &str,
    look: impl FnOnce(&str) -> Result<()>,
) -> Result<f64> {
    prepare(runtime, count, job)?;
    let started = Instant::now();
    let names = succeed(&mut runtime.command(&[
        "sandbox",
        "fork",
        "parent",
        "--count",
        &FORKS.to_string(),
    ]))?;
    let each = started.elapsed().as_secs_f64() * 1000.0 / FORKS as f64;
    let names = Vec::from_iter(names.split_whitespace()).join(" ");
    look(&names)?;
    runtime
        .time(&format!("sandbox delete parent {names}"))
        .map(|_| each)
}

pub fn forks(report: &mut Report) -> Result<()> {
    let count = report.count(20_000);
    for tier in ["standard", "untrusted"] {
        let ours = Runtime::stockade(tier)?;
        let plain = || {
            settle()?;
            let made = create(&ours, "new")?;
            ours.time("sandbox delete new").map(|_| made)
        };
        let mut contenders = vec![
            contender("create", plain),
            contender("fork", || fork(&ours, count, "", |_| Ok(()))),
            contender("fork, busy", || fork(&ours, count, JOB, |_| Ok(()))),
            contender("start", || {
                prepare(&ours, count, "")?;
                ours.time("sandbox stop parent")?;
                let started = ours.time("sandbox start parent")?;
                ours.time("sandbox delete parent").map(|_| started)
            }),
        ];
        // Under gVisor, preparing that takes minutes, and the fork is the same work on the host.
        let has_large = tier == "standard";
        contenders.extend(has_large.then(|| {
            contender("fork, ten times the size", || {
                fork(&ours, 10 * count, "", |_| Ok(()))
            })
        }));
        let title = format!("{tier}: each of {FORKS} forks of {count} files, and a start");
        let table = report.race(&title, "ms", 3, Pace::Paused, contenders)?;
        table
            .ratio("fork", "create", Some(AtMost(1.5)))
            .ratio("fork, busy", "create", Some(AtMost(1.5)))
            .ratio("start", "create", Some(AtMost(1.2)));
        if has_large {
            table.ratio("fork, ten times the size", "create", Some(AtMost(1.5)));
        }
    }
    disks(report, count)
}

fn disks(report: &mut Report, count: usize) -> Result<()> {
    const DATA: &str = "/var/lib/stockade";
    let (ours, mut rows) = (Runtime::stockade("standard")?, Vec::new());
    let of_each = || taken(&format!("{DATA}/sandboxes/parent-*")).map(|it| vec![it / FORKS as f64]);
    fork(&ours, count, "", |names| {
        rows.push((
            "the parent's files".into(),
            vec![taken(&format!("{DATA}/layers/*/disk"))?],
        ));
        rows.push(("a fork that runs".into(), of_each()?));
        ours.time(&format!("sandbox stop {names}"))?;
        rows.push(("a stopped fork".into(), of_each()?));
        Ok(())
    })?;

    let root = format!("{SCRATCH}/base");
    fs::create_dir_all(format!("{root}/tmp"))?;
    fs::create_dir_all(format!("{root}/bin"))?;
    fs::copy("/bin/busybox", format!("{root}/bin/true"))?;
    succeed(Command::new("sh").args([
        "-c",
        &preparation(count / 4).replace("/tmp", &format!("{root}/tmp")),
    ]))?;
    let (base, images) = (
        image_of(root.as_ref())?,
        format!("{DATA}/layers {DATA}/images"),
    );
    for (name, image) in [
        ("a base image", base.clone()),
        ("a further image on it", with_layer(&base)?),
    ] {
        let before = taken(&images)?;
        ours.time(&format!("do --image {image} -- /bin/true"))?;
        rows.push((name.into(), vec![taken(&images)? - before]));
    }
    let share = Some(AtMost(0.05));
    report
        .table("on the host's disk", "MiB", rows)
        .ratio("a fork that runs", "the parent's files", share)
        .ratio("a stopped fork", "the parent's files", share)
        .ratio("a further image on it", "a base image", share);
    ours.time("image prune").map(drop)
}

/// The same archive as a folder, with one more layer of one file.
fn with_layer(archive: &str) -> Result<String> {
    let script = r#"mkdir "$1.more"; cd "$1.more"; tar -xf "$1"; echo more >file; tar -cf more.tar file
        sed -i 's/"]}}/", "sha256:'$(sha256sum <more.tar | cut -c-64)'"]}}/' config.json
        sed -i 's/"layer.tar"/&, "more.tar"/' manifest.json"#;
    succeed(Command::new("sh").args(["-ec", script, "sh", archive]))?;
    Ok(format!("{archive}.more"))
}

pub fn beside_docker(report: &mut Report) -> Result<()> {
    engines::start_docker()?;
    let (ours, count) = (Runtime::stockade("standard")?, report.count(20_000));
    let snapshot = |job| {
        prepare(&ours, count, job)?;
        let taken = ours.time("sandbox snapshot parent prepared")?;
        ours.time("sandbox delete parent")?;
        ours.time("image remove prepared").map(|_| taken)
    };
    let commit = || {
        let docker = |line: &str| time(Command::new(DOCKER).args(line.split(' ')));
        docker(
            "run -d --name=parent --network=none --runtime=peer-runc localhost/busybox sleep 10000",
        )?;
        succeed(Command::new(DOCKER).args(["exec", "parent", "sh", "-c", &preparation(count)]))?;
        settle()?;
        let taken = docker("commit parent prepared")?;
        docker("rm --force parent")?;
        docker("image rm prepared").map(|_| taken)
    };
    let contenders = vec![
        contender("snapshot", || snapshot("")),
        contender("snapshot, busy", || snapshot(JOB)),
        contender("docker commit", commit),
    ];
    report
        .race(
            &format!("an image of {count} new files"),
            "ms",
            3,
            Pace::Paused,
            contenders,
        )?
        .ratio("snapshot", "docker commit", Some(AtMost(0.5)))
        .ratio("snapshot, busy", "docker commit", Some(AtMost(0.5)));
    Ok(())
}
