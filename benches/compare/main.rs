//! Measures Stockade beside its peers and the kernel's floor, interleaved in one run.
//!
//!     cargo bench --bench compare -- [--quick] [--out DIR] [MEASURE...]
//!
//! docs/performance.md gives the method.

mod bundle;
mod chart;
mod egress;
mod emulated;
mod engines;
mod gvisor;
mod jobs;
mod latency;
mod microvm;
mod pulls;
mod report;
mod resources;
mod runtime;
mod sandboxes;
mod scale;
mod secrets;
mod state;
mod throwaway;

use std::path::PathBuf;
use std::{env, fs};

use report::Report;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Measure = fn(&mut Report) -> Result<()>;

const MEASURES: [(&str, Measure); 29] = [
    ("run", latency::run),
    ("lifecycle", latency::lifecycle),
    ("exec", latency::exec),
    ("untrusted", gvisor::starts),
    ("exec-untrusted", gvisor::execs),
    ("do", throwaway::native),
    ("do-untrusted", throwaway::under_gvisor),
    ("jobs", jobs::measure),
    ("microvm", microvm::start),
    ("vm", emulated::measure),
    ("peak", resources::peak),
    ("smallest", resources::smallest),
    ("monitor", resources::monitor),
    ("syscalls", resources::syscalls),
    ("workloads", resources::workloads),
    ("mounts", scale::mounts),
    ("throughput", scale::throughput),
    ("crowd", scale::crowd),
    ("list", egress::start),
    ("gateway", egress::traffic),
    ("secret", secrets::measure),
    ("contained", latency::contained),
    ("sandboxes", sandboxes::crowd),
    ("forks", state::forks),
    ("docker", engines::docker),
    ("snapshot", state::beside_docker),
    ("pod", gvisor::idle_pod),
    ("sandbox-docker", sandboxes::beside_docker),
    ("pull", pulls::beside_docker),
];

fn main() -> Result<()> {
    if env::var_os("STOCKADE_ISOLATED").is_none() {
        return Err("the benchmark changes the machine: run it with `make bench`".into());
    }
    let (mut report, mut out, mut wanted) = (Report::default(), None, Vec::new());
    let mut measures = &MEASURES[..];
    let mut arguments = env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--bench" => {}
            "--quick" => report.quick = true,
            emulated::INSIDE => measures = &[("the VM", emulated::inside)],
            "--out" => out = arguments.next().map(PathBuf::from),
            name if MEASURES.iter().any(|(known, _)| *known == name) => wanted.push(argument),
            other => {
                let known = MEASURES.map(|(name, _)| name).join(", ");
                return Err(format!("there is no measure {other}, only {known}").into());
            }
        }
    }
    fs::create_dir_all(bundle::SCRATCH)?;
    report.describe_machine()?;
    for &(name, measure) in measures {
        if wanted.is_empty() || wanted.iter().any(|asked| asked == name) {
            measure(&mut report).map_err(|error| format!("{name}: {error}"))?;
        }
    }
    if let Some(folder) = out {
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join("results.json"),
            serde_json::to_string_pretty(&report)?,
        )?;
        let chart = folder.join("start-up.svg");
        match chart::draw(&report) {
            Some(svg) => fs::write(chart, svg)?,
            // It would be of another run.
            None if chart.exists() => fs::remove_file(chart)?,
            None => {}
        }
        println!("The results are in {}", folder.display());
    }
    Ok(())
}
