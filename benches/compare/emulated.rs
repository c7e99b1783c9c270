//! A start on cgroup v2, with each driver. This program runs itself in the test VM for it.

use std::env;
use std::process::Command;

use serde::Deserialize;

use crate::Result;
use crate::bundle::Bundle;
use crate::latency::{starts, with_peers};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, Table, contender};
use crate::runtime::{Runtime, succeed};

/// The option that selects [`inside`].
pub const INSIDE: &str = "--in-vm";
pub const SYSTEMD: &str = "run on cgroup v2, systemd driver, emulated";
const CGROUPFS: &str = "run on cgroup v2, cgroupfs driver, emulated";

#[derive(Deserialize)]
struct Results {
    machine: Vec<String>,
    tables: Vec<Table>,
}

pub fn measure(report: &mut Report) -> Result<()> {
    for manager in [None, Some("--systemd")] {
        let printed = succeed(
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/vm"))
                .args(manager)
                .args([
                    "sh",
                    "-c",
                    r#""$@" --out /tmp/out && cat /tmp/out/results.json"#,
                    "sh",
                ])
                .arg(env::current_exe()?)
                .arg(INSIDE)
                .args(report.quick.then_some("--quick")),
        )?;
        let (text, json) = printed.split_at(printed.find('{').ok_or("the VM gave no results")?);
        print!("\n{text}");
        let Results { machine, tables } = serde_json::from_str(json)?;
        report
            .machine
            .extend(manager.map(|_| format!("emulated: {}", machine.join(", "))));
        report.tables.extend(tables);
    }
    Ok(())
}

pub fn inside(report: &mut Report) -> Result<()> {
    let (title, target) = match env::var_os("STOCKADE_TEST_SYSTEMD") {
        Some(_) => (SYSTEMD, 0.45),
        None => (CGROUPFS, 0.28),
    };
    let (runtimes, bundle) = (
        with_peers("standard")?,
        Bundle::new(&["/bin/true"])?.with_profile()?.write()?,
    );
    report
        .race(title, "ms", 30, Pace::Paused, starts(&runtimes, &bundle)?)?
        .ratio("stockade standard", "crun", Some(AtMost(target)));
    // What a run leaves to systemd or to the kernel falls on the next one here.
    let in_a_row = |runtime: &Runtime| (0..5).map(|_| Ok(runtime.time_run(&bundle)? / 5.0)).sum();
    let contenders = runtimes[..2]
        .iter()
        .map(|it| contender(&it.name, || in_a_row(it)))
        .collect();
    report
        .race(
            &format!("{title}, five in a row"),
            "ms",
            5,
            Pace::Paused,
            contenders,
        )?
        .ratio("stockade standard", "crun", None);
    Ok(())
}
