//! Commands and files in sandboxes that last.

use std::process::Command;

use crate::Result;
use crate::bundle::{SCRATCH, rootfs};
use crate::engines::{self, DOCKER};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::resources::printed;
use crate::runtime::{Runtime, succeed, time};

/// With the files that the peers' bundles have.
pub fn create(runtime: &Runtime, name: &str) -> Result<f64> {
    time(
        runtime
            .command(&["sandbox", "create", name, "--rootfs"])
            .arg(rootfs()?),
    )
}

pub fn exec(runtime: &Runtime, name: &str) -> Result<f64> {
    time(&mut runtime.command(&["sandbox", "exec", name, "--", "/bin/true"]))
}

pub fn delete(runtime: &Runtime, name: &str) -> Result<()> {
    time(&mut runtime.command(&["sandbox", "delete", name])).map(drop)
}

pub fn crowd(report: &mut Report) -> Result<()> {
    let (ours, most) = (Runtime::stockade("standard")?, report.count(200));
    let (mut rows, mut count) = (Vec::new(), 0);
    for size in [most / 10, most] {
        (count..size).try_for_each(|it| create(&ours, &format!("idle-{it}")).map(drop))?;
        count = size;
        let mut samples = [const { Vec::new() }; 3];
        for _ in 0..20 {
            samples[0].push(create(&ours, "new")?);
            samples[1].push(exec(&ours, "new")?);
            samples[2].push(time(&mut ours.command(&["sandbox", "list"]))?);
            delete(&ours, "new")?;
        }
        rows.extend(
            ["create", "exec", "list"]
                .map(|it| format!("{it} beside {size}"))
                .into_iter()
                .zip(samples),
        );
    }
    let table = report.table("beside idle sandboxes", "ms", rows);
    // A list has ten times the rows.
    for (verb, growth) in [("create", 1.5), ("exec", 1.5), ("list", 10.0)] {
        table.ratio(
            &format!("{verb} beside {most}"),
            &format!("{verb} beside {}", most / 10),
            Some(AtMost(growth)),
        );
    }
    (0..count).try_for_each(|it| delete(&ours, &format!("idle-{it}")))
}

pub fn beside_docker(report: &mut Report) -> Result<()> {
    engines::start_docker()?;
    let ours = Runtime::stockade("standard")?;
    let docker = |line: &str| time(Command::new(DOCKER).args(line.split(' ')));
    docker("run -d --name=box --network=none --runtime=peer-runc localhost/busybox sleep 10000")?;
    create(&ours, "box")?;
    let in_shell = [
        "sandbox",
        "exec",
        "box",
        "--shell",
        "main",
        "--",
        "/bin/true",
    ];
    let call = || time(&mut ours.command(&in_shell));
    // The first call starts the shell.
    call()?;
    let contenders = vec![
        contender("sandbox exec", || exec(&ours, "box")),
        contender("docker exec", || docker("exec box true")),
        contender("shell call", call),
    ];
    report
        .race(
            "true in standard, after a pause",
            "ms",
            60,
            Pace::Paused,
            contenders,
        )?
        .ratio("sandbox exec", "docker exec", Some(AtMost(0.1)))
        .ratio("shell call", "sandbox exec", Some(AtMost(1.0)));

    let (file, size) = (&format!("{SCRATCH}/large"), report.count(1024));
    succeed(Command::new("dd").args([
        "if=/dev/urandom",
        "bs=1M",
        &format!("of={file}"),
        &format!("count={size}"),
    ]))?;
    let copies = [
        (
            "put",
            ["sandbox", "put", "box", file, "/tmp/large"],
            format!("cp {file} box:/large"),
        ),
        (
            "get",
            ["sandbox", "get", "box", "/tmp/large", file],
            format!("cp box:/large {file}"),
        ),
    ];
    for (verb, arguments, theirs) in &copies {
        let contenders = vec![
            contender(verb, || time(&mut ours.command(arguments))),
            contender("docker cp", || docker(theirs)),
        ];
        let command = ours.command(arguments);
        let table = report.race(
            &format!("{verb} of {size} MiB"),
            "ms",
            3,
            Pace::Paused,
            contenders,
        )?;
        let peak = printed(
            Command::new(rootfs()?.join("bin/work"))
                .arg("peak")
                .arg(command.get_program())
                .args(command.get_args()),
        )?;
        table.ratio(verb, "docker cp", Some(AtMost(1.0))).judge(
            "its peak memory, in MiB",
            peak / 1024.0,
            Some(AtMost(64.0)),
        );
    }
    std::fs::remove_file(file)?;
    docker("rm --force box")?;
    delete(&ours, "box")
}
