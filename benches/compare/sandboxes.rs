//! Commands and files in sandboxes that last.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH, rootfs};
use crate::engines::{self, DOCKER};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::resources::printed;
use crate::runtime::{Runtime, succeed, time};

/// With the files that the peers' bundles have.
fn create(runtime: &Runtime, name: &str) -> Result<f64> {
    time(
        runtime
            .command(&["sandbox", "create", name, "--rootfs"])
            .arg(rootfs()?),
    )
}

fn exec(runtime: &Runtime, name: &str) -> Result<f64> {
    time(&mut runtime.command(&["sandbox", "exec", name, "--", "/bin/true"]))
}

pub fn delete(runtime: &Runtime, name: &str) -> Result<()> {
    time(&mut runtime.command(&["sandbox", "delete", name])).map(drop)
}

pub fn under_gvisor(report: &mut Report) -> Result<()> {
    let (ours, runsc) = (Runtime::stockade("untrusted")?, Runtime::peer("runsc")?);
    let bundle = Bundle::new(&["/bin/true"])?.with_profile()?.write()?;
    let idle = runsc.start(
        &Bundle::new(&["/bin/sleep", "1000"])?
            .with_profile()?
            .write()?,
    )?;
    create(&ours, "box")?;
    time(
        ours.command(&["pool", "fill", "warm", "--size=2", "--rootfs"])
            .arg(rootfs()?),
    )?;
    // The replacement must not boot during anybody's sample.
    let claim = || {
        let taken = time(&mut ours.command(&["do", "--from-pool=warm", "--", "/bin/true"]))?;
        let list = || succeed(&mut ours.command(&["pool", "list", "--format=json"]));
        while list()?.parse::<Value>()?[0]["ready"] != 2 {
            sleep(Duration::from_millis(100));
        }
        Ok(taken)
    };
    let contenders = vec![
        contender("sandbox exec", || exec(&ours, "box")),
        contender("do --from-pool", claim),
        contender("runsc run", || runsc.time_run(&bundle)),
        contender("runsc exec", || {
            time(&mut runsc.command(&["exec", &idle, "/bin/true"]))
        }),
    ];
    report
        .race(
            "true under gVisor, after a pause",
            "ms",
            40,
            Pace::Paused,
            contenders,
        )?
        .ratio("sandbox exec", "runsc run", Some(AtMost(0.1)))
        .ratio("sandbox exec", "runsc exec", Some(AtMost(1.0)))
        .ratio("do --from-pool", "runsc run", Some(AtMost(0.15)));
    time(&mut ours.command(&["pool", "drain", "warm"]))?;

    let policy = format!("{SCRATCH}/held.toml");
    std::fs::write(&policy, "[runsc]\nholds_root = true")?;
    time(
        ours.command(&["--policy", &policy, "sandbox", "create", "held", "--rootfs"])
            .arg(rootfs()?),
    )?;
    let (host, work) = (
        Runtime::stockade("trusted")?,
        Bundle::new(&["/bin/work", "files"])?.write()?,
    );
    let contenders = vec![
        contender("gVisor sandbox", || {
            printed(&mut ours.command(&["sandbox", "exec", "box", "--", "/bin/work", "files"]))
        }),
        contender("with holds_root", || {
            printed(&mut ours.command(&["sandbox", "exec", "held", "--", "/bin/work", "files"]))
        }),
        contender("host", || printed(&mut host.launch("run", &work).0)),
    ];
    report
        .race("2,000 files in the root", "ms", 9, Pace::Paused, contenders)?
        .ratio("gVisor sandbox", "host", Some(AtMost(4.0)))
        .ratio("with holds_root", "host", Some(AtMost(4.0)));
    delete(&ours, "held")?;
    runsc.delete(&idle)?;
    delete(&ours, "box")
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
    let contenders = vec![
        contender("sandbox exec", || exec(&ours, "box")),
        contender("docker exec", || docker("exec box true")),
    ];
    report
        .race(
            "true in standard, after a pause",
            "ms",
            60,
            Pace::Paused,
            contenders,
        )?
        .ratio("sandbox exec", "docker exec", Some(AtMost(0.1)));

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
