//! How the cost grows with concurrency, with neighbours and with mounts.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use serde_json::json;

use crate::Result;
use crate::bundle::{Bundle, rootfs};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, time};

/// Does `job` `count` times, 16 at a time.
fn in_parallel<T: Send>(count: usize, job: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    let taken = AtomicUsize::new(0);
    let worker = || {
        std::iter::from_fn(|| (taken.fetch_add(1, Ordering::Relaxed) < count).then(&job))
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..16).map(|_| scope.spawn(worker)).collect();
        let lost = |_| vec![Err("a worker panicked".into())];
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(lost))
            .collect()
    })
}

pub fn throughput(report: &mut Report) -> Result<()> {
    let (bundle, runs) = (
        Bundle::new(&["/bin/true"])?.with_profile()?.write()?,
        report.count(1000),
    );
    let rate = |runtime: &Runtime| {
        let started = Instant::now();
        in_parallel(runs, || runtime.time_run(&bundle))?;
        Ok(runs as f64 / started.elapsed().as_secs_f64())
    };
    let runtimes = [Runtime::stockade("standard")?, Runtime::peer("crun")?];
    let contenders = runtimes
        .iter()
        .map(|runtime| contender(&runtime.name, || rate(runtime)))
        .collect();
    let table = report.race(
        &format!("{runs} runs, 16 at a time"),
        "/s",
        3,
        Pace::Paused,
        contenders,
    )?;
    table.ratio("stockade standard", "crun", Some(AtLeast(2.0)));
    Ok(())
}

pub fn crowd(report: &mut Report) -> Result<()> {
    let bundle = Bundle::new(&["/bin/sleep", "1000"])?
        .with_profile()?
        .write()?;
    let (few, many) = (report.count(100), report.count(1000));
    let mut rows = Vec::new();
    // Each runtime lives beside containers of its own, so the two can't take turns.
    for runtime in [Runtime::stockade("standard")?, Runtime::peer("crun")?] {
        let mut live = Vec::new();
        for size in [few, many] {
            live.extend(in_parallel(size - live.len(), || runtime.start(&bundle))?);
            let create = |_| {
                thread::sleep(std::time::Duration::from_millis(30));
                let (mut create, id) = runtime.launch("create", &bundle);
                time(&mut create).and_then(|elapsed| runtime.delete(&id).map(|_| elapsed))
            };
            let samples = (0..report.count(100)).map(create).collect::<Result<_>>()?;
            rows.push((format!("{} beside {size}", runtime.name), samples));
        }
        let next = AtomicUsize::new(0);
        in_parallel(live.len(), || {
            runtime.delete(&live[next.fetch_add(1, Ordering::Relaxed)])
        })?;
    }
    let table = report.table("create beside live containers", "ms", rows);
    let [ours, theirs] = ["stockade standard", "crun"]
        .map(|name| [few, many].map(|size| table.median(&format!("{name} beside {size}"))));
    table
        .judge("crun grows by, in ms", theirs[1] - theirs[0], None)
        .judge(
            "stockade grows by, in ms",
            ours[1] - ours[0],
            Some(AtMost(theirs[1] - theirs[0])),
        )
        .judge("crun grows by, as a factor", theirs[1] / theirs[0], None)
        .judge(
            "stockade grows by, as a factor",
            ours[1] / ours[0],
            Some(AtMost(theirs[1] / theirs[0])),
        );
    Ok(())
}

pub fn mounts(report: &mut Report) -> Result<()> {
    let with_binds = |count: usize| {
        let mut bundle = Bundle::new(&["/bin/true"])?.with_profile()?;
        let source = rootfs()?.join("data");
        let bind = |index| json!({"destination": format!("/mnt/{index}"), "type": "bind", "source": source, "options": ["rbind", "ro"]});
        bundle.0["mounts"]
            .as_array_mut()
            .ok_or("no mounts")?
            .extend((0..count).map(bind));
        bundle.write()
    };
    let (few, many) = (with_binds(50)?, with_binds(500)?);
    let runtimes = [Runtime::stockade("standard")?, Runtime::peer("crun")?];
    let bundles: [(&str, &Path); 2] = [("50", &few), ("500", &many)];
    let contenders = runtimes.iter().flat_map(|runtime| {
        bundles.map(|(count, bundle)| {
            contender(&format!("{}, {count}", runtime.name), || {
                runtime.time_run(bundle)
            })
        })
    });
    report
        .race(
            "run with many mounts",
            "ms",
            30,
            Pace::Paused,
            contenders.collect(),
        )?
        .ratio(
            "stockade standard, 500",
            "stockade standard, 50",
            Some(AtMost(10.0)),
        )
        .ratio("crun, 500", "crun, 50", None);
    Ok(())
}
