//! The untrusted tier beside stock gVisor, which is runsc with its own defaults.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH, image_of, rootfs};
use crate::egress::with_list;
use crate::engines::{self, DOCKER};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::resources::kib;
use crate::runtime::{Runtime, succeed, time};
use crate::sandboxes;

pub const HEADLINE: &str = "run under gVisor, after a pause";
pub const WARM: &str = "stockade, spare guest";
pub const STOCK: &str = "stock runsc";

pub const ONE_SPARE: &str = "[tiers.untrusted]\nspare_guests = 1";

fn bundle(command: &[&str]) -> Result<Bundle> {
    Bundle::new(command)?.with_profile()
}

/// Takes a sample that uses up a spare guest, whose replacement must not boot during anybody's sample.
pub fn and_top_up(runtime: &Runtime, taken: Result<f64>) -> Result<f64> {
    runtime.time("pool spare")?;
    // The start's own top-up has yet to find that there is nothing to do.
    sleep(Duration::from_millis(120));
    taken
}

pub fn starts(report: &mut Report) -> Result<()> {
    let (cold, runsc) = (Runtime::stockade("untrusted")?, Runtime::peer("runsc")?);
    let (warm, plain) = (
        cold.under("spare", ONE_SPARE)?,
        bundle(&["/bin/true"])?.write()?,
    );
    let contenders = vec![
        contender(WARM, || and_top_up(&warm, warm.time_run(&plain))),
        contender("stockade, cold", || cold.time_run(&plain)),
        contender(STOCK, || runsc.time_run(&plain)),
    ];
    report
        .race(HEADLINE, "ms", 40, Pace::Paused, contenders)?
        .ratio(WARM, STOCK, Some(AtMost(0.2)))
        .ratio("stockade, cold", STOCK, None);

    let image = image_of(&rootfs()?)?;
    let pod = cold.start(&bundle(&["/bin/sleep", "1000"])?.in_pod(None)?.write()?)?;
    let member = bundle(&["/bin/true"])?
        .in_pod(Some((&pod, &cold.pid_of(&pod)?)))?
        .write()?;
    let workspace = format!("{SCRATCH}/workspace");
    fs::create_dir_all(&workspace)?;
    std::os::unix::fs::chown(&workspace, Some(1000), Some(1000))?;
    let fill =
        format!("pool fill warm --size=1 --image={image} --allow=a.example.com,b.example.com");
    let claim = |more: &str| {
        let mut command = cold.command(&["do", "--from-pool=warm"]);
        command
            .args(more.split_whitespace())
            .args(["--", "/bin/true"]);
        let taken = time(command.env("KEY", "a-value-to-hide"))?;
        cold.time(&fill)?;
        sleep(Duration::from_millis(120));
        Ok(taken)
    };
    cold.time(&fill)?;
    let more = format!("--workspace={workspace} --allow=a.example.com --secret=KEY@a.example.com");
    let once = format!("do --image={image} /bin/true");
    let rows = [
        (
            "do --image, cold",
            Some(1.0),
            &(|| cold.time(&once)) as &dyn Fn() -> _,
        ),
        ("do --image, spare guest", None, &|| {
            and_top_up(&warm, warm.time(&once))
        }),
        ("a claim", None, &|| claim("")),
        (
            "a claim with a workspace, a list and a secret",
            Some(0.25),
            &|| claim(&more),
        ),
        ("another container in a pod", Some(0.25), &|| {
            cold.time_run(&member)
        }),
    ];
    let mut contenders = Vec::from(rows.map(|(name, _, sample)| contender(name, sample)));
    contenders.push(contender(STOCK, || runsc.time_run(&plain)));
    let table = report.race(
        "other starts under gVisor, after a pause",
        "ms",
        30,
        Pace::Paused,
        contenders,
    )?;
    for (name, target, _) in rows {
        table.ratio(name, STOCK, target.map(AtMost));
    }
    cold.time("pool drain warm")?;
    cold.under("spare", "")?.time("pool spare")?;
    cold.delete(&pod).map(drop)
}

pub fn execs(report: &mut Report) -> Result<()> {
    let (ours, runsc) = (Runtime::stockade("untrusted")?, Runtime::peer("runsc")?);
    let idle = bundle(&["/bin/sleep", "1000"])?.write()?;
    let (own, theirs) = (ours.start(&idle)?, runsc.start(&idle)?);
    sandboxes::create(&ours, "box")?;
    let contenders = vec![
        contender("exec", || ours.time(&format!("exec {own} /bin/true"))),
        contender("sandbox exec", || sandboxes::exec(&ours, "box")),
        contender("runsc exec", || {
            runsc.time(&format!("exec {theirs} /bin/true"))
        }),
    ];
    report
        .race(
            "exec under gVisor, after a pause",
            "ms",
            40,
            Pace::Paused,
            contenders,
        )?
        .ratio("exec", "runsc exec", Some(AtMost(0.4)))
        .ratio("sandbox exec", "runsc exec", Some(AtMost(0.4)));
    ours.delete(&own)?;
    runsc.delete(&theirs)?;
    sandboxes::delete(&ours, "box")
}

fn processes() -> Result<BTreeSet<String>> {
    let names = fs::read_dir("/proc")?
        .flatten()
        .flat_map(|it| it.file_name().into_string());
    Ok(names.filter(|it| it.parse::<u32>().is_ok()).collect())
}

/// The proportional set sizes of those that are still there, in MiB.
fn sizes<'a>(pids: impl IntoIterator<Item = &'a String>) -> Vec<f64> {
    let all = pids.into_iter().flat_map(|pid| kib(pid, "Pss:"));
    all.map(|it| it / 1024.0).collect()
}

/// Each of several, since a node's pods share the pages of runsc and of the shim. A pod has one shim, however many
/// containers it has. Docker's containerd starts the same program.
pub fn idle_pod(report: &mut Report) -> Result<()> {
    const PODS: usize = 10;
    engines::start_docker()?;
    let docker = |line: String| time(Command::new(DOCKER).args(line.split(' ')));
    for number in 0..PODS {
        let options = "--network=none --runtime=peer-runc";
        docker(format!(
            "run -d --name=idle{number} {options} localhost/busybox sleep 10000"
        ))?;
    }
    let (ours, before, mut ids) = (Runtime::stockade("untrusted")?, processes()?, Vec::new());
    let idle = || bundle(&["/bin/sleep", "1000"]).map(with_list);
    for _ in 0..PODS {
        let pod = ours.start(&idle()?.in_pod(None)?.write()?)?;
        let member = idle()?.in_pod(Some((&pod, &ours.pid_of(&pod)?)))?.write()?;
        ids.extend([ours.start(&member)?, ours.start(&member)?, pod]);
    }
    sleep(Duration::from_secs(10));

    let own = sizes(processes()?.difference(&before));
    let shims = succeed(Command::new("pgrep").arg("containerd-shim"))?;
    let shims = sizes(&Vec::from_iter(shims.lines().map(String::from)));
    let [without, shim] = [&own, &shims].map(|it| it.iter().sum::<f64>() / PODS as f64);
    let rows = [("without its shim", without), ("its shim", shim)];
    let rows = rows.map(|(name, size)| (name.into(), vec![size]));
    report
        .table(
            "each of ten idle pods of two containers with a list",
            "MiB",
            rows.into(),
        )
        .judge(
            "proportional set size, in MiB",
            without + shim,
            Some(AtMost(36.0)),
        )
        .judge(
            "processes",
            (own.len() + shims.len()) as f64 / PODS as f64,
            None,
        );
    ids.iter().try_for_each(|id| ours.delete(id).map(drop))?;
    (0..PODS).try_for_each(|number| docker(format!("rm --force idle{number}")).map(drop))
}
