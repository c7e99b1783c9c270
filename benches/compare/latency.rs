//! How long one command takes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::prctl;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::Result;
use crate::bundle::{Bundle, SCRATCH, rootfs};
use crate::report::Target::AtMost;
use crate::report::{Contender, Pace, Report, contender};
use crate::runtime::{Runtime, succeed, time};

pub const HEADLINE: &str = "run, Docker-style profile, after a pause";

const PACES: [(Pace, &str); 2] = [
    (Pace::Paused, "after a pause"),
    (Pace::BackToBack, "back to back"),
];

pub fn with_peers(tier: &str) -> Result<[Runtime; 3]> {
    Ok([
        Runtime::stockade(tier)?,
        Runtime::peer("crun")?,
        Runtime::peer("runc")?,
    ])
}

fn runs<'a>(runtimes: &'a [Runtime], bundle: &'a Path) -> Vec<Contender<'a>> {
    runtimes
        .iter()
        .map(|runtime| contender(&runtime.name, || runtime.time_run(bundle)))
        .collect()
}

/// One bundle under each runtime, and the floor.
pub fn starts<'a>(runtimes: &'a [Runtime], bundle: &'a Path) -> Result<Vec<Contender<'a>>> {
    let (mut contenders, root) = (runs(runtimes, bundle), rootfs()?);
    contenders.push(contender("floor", move || {
        time(
            Command::new(root.join("bin/floor"))
                .arg(&root)
                .arg("/bin/true"),
        )
    }));
    Ok(contenders)
}

pub fn run(report: &mut Report) -> Result<()> {
    let plain = Bundle::new(&["/bin/true"])?;
    let cases = [
        (
            "standard",
            "Docker-style profile",
            Bundle(plain.0.clone()).with_profile()?.write()?,
            0.3,
        ),
        ("trusted", "no seccomp", plain.write()?, 0.32),
    ];
    for (pace, when) in PACES {
        for (tier, filter, bundle, after_pause) in &cases {
            let (mut runtimes, is_paused) = (Vec::from(with_peers(tier)?), pace == Pace::Paused);
            let (title, ours) = (format!("run, {filter}, {when}"), format!("stockade {tier}"));
            if title == HEADLINE {
                runtimes.push(Runtime::peer("youki")?);
            }
            report
                .race(&title, "ms", 200, pace, starts(&runtimes, bundle)?)?
                .ratio(
                    &ours,
                    "crun",
                    Some(AtMost(if is_paused { *after_pause } else { 0.5 })),
                )
                .ratio(&ours, "runc", None)
                .ratio(&ours, "floor", (title == HEADLINE).then_some(AtMost(1.9)));
        }
    }
    Ok(())
}

pub fn lifecycle(report: &mut Report) -> Result<()> {
    let bundle = Bundle::new(&["/bin/true"])?.with_profile()?.write()?;
    let (log, pid_file) = (bundle.join("log.json"), bundle.join("pid"));
    let mut runtimes = with_peers("standard")?;
    for runtime in &mut runtimes {
        runtime.options.extend([
            format!("--log={}", log.display()),
            "--log-format=json".into(),
        ]);
    }
    // Like a shim, it reaps the container before it deletes it.
    prctl::set_child_subreaper(true)?;
    let once = |runtime: &Runtime| -> Result<f64> {
        let (create, id) = runtime.launch("create", &bundle);
        let mut arguments: Vec<_> = create.get_args().collect();
        arguments.splice(
            arguments.len() - 1..arguments.len() - 1,
            ["--pid-file".as_ref(), pid_file.as_os_str()],
        );
        let created = time(Command::new(&runtime.program).args(arguments))?;
        let started = time(&mut runtime.command(&["start", &id]))?;
        waitpid(
            Pid::from_raw(fs::read_to_string(&pid_file)?.trim().parse()?),
            None,
        )?;
        Ok(created + started + time(&mut runtime.command(&["delete", &id]))?)
    };
    for (pace, when) in PACES {
        let contenders = runtimes
            .iter()
            .map(|runtime| contender(&runtime.name, || once(runtime)))
            .collect();
        let table = report.race(
            &format!("create, start and delete, {when}"),
            "ms",
            100,
            pace,
            contenders,
        )?;
        table.ratio("stockade standard", "crun", Some(AtMost(0.4)));
    }
    Ok(prctl::set_child_subreaper(false)?)
}

pub fn exec(report: &mut Report) -> Result<()> {
    let bundle = Bundle::new(&["/bin/sleep", "1000"])?
        .with_profile()?
        .write()?;
    let runtimes = with_peers("standard")?;
    let ids = runtimes
        .iter()
        .map(|runtime| runtime.start(&bundle))
        .collect::<Result<Vec<_>>>()?;
    for (pace, when) in PACES {
        let contenders = runtimes.iter().zip(&ids).map(|(runtime, id)| {
            contender(&runtime.name, || {
                time(&mut runtime.command(&["exec", id, "/bin/true"]))
            })
        });
        let table = report.race(
            &format!("exec, {when}"),
            "ms",
            100,
            pace,
            contenders.collect(),
        )?;
        table.ratio("stockade standard", "crun", Some(AtMost(0.5)));
    }
    runtimes
        .iter()
        .zip(&ids)
        .try_for_each(|(runtime, id)| runtime.delete(id).map(drop))
}

/// Nothing is copied or chowned, so the size of the image should not show.
pub fn contained(report: &mut Report) -> Result<()> {
    let with_files = |count: u32| -> Result<PathBuf> {
        let root = format!("{SCRATCH}/files-{count}");
        succeed(Command::new("cp").arg("-a").arg(rootfs()?).arg(&root))?;
        (0..count).try_for_each(|name| fs::write(format!("{root}/data/{name}"), ""))?;
        let mut bundle = Bundle::new(&["/bin/true"])?.with_profile()?;
        bundle.0["root"]["path"] = root.into();
        bundle.write()
    };
    let (small, large) = (with_files(1000)?, with_files(100_000)?);
    let ours = Runtime::stockade("standard")?;
    let ours = ours.under("contained", "[tiers.standard]\nroot_user = 'contain'")?;
    let crun = Runtime::peer("crun")?;
    let contenders = vec![
        contender("contained, 1,000 files", || ours.time_run(&small)),
        contender("contained, 100,000 files", || ours.time_run(&large)),
        contender("crun", || crun.time_run(&small)),
    ];
    report
        .race(
            "run with a contained root, after a pause",
            "ms",
            200,
            Pace::Paused,
            contenders,
        )?
        .ratio("contained, 1,000 files", "crun", Some(AtMost(0.35)))
        .ratio(
            "contained, 100,000 files",
            "contained, 1,000 files",
            Some(AtMost(1.05)),
        );
    Ok(())
}
