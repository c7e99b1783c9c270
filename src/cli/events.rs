//! `stockade events`.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::Global;
use base::error::{Context, Result};
use base::{poll, units};
use linux::enforce::cgroup::Stats;
use runtime::backend;

#[derive(clap::Args)]
pub struct Args {
    /// How often to print statistics
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::duration)]
    interval: Duration,
    /// Print the statistics once, and exit
    #[arg(long)]
    stats: bool,
    /// The container's id
    id: String,
}

#[derive(Serialize)]
struct Event<'a> {
    r#type: &'a str,
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Stats>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let container = global.store()?.get(&args.id)?;
    let init = container.expect_running()?;
    let backend = backend::of(&container.record);
    // Unlike other output, this has to stop when its reader is gone.
    let emit = |r#type, data| -> Result<()> {
        let id = &args.id;
        let line = serde_json::to_string(&Event { r#type, id, data })?;
        writeln!(std::io::stdout(), "{line}").context("write an event")
    };
    if args.stats {
        return emit("stats", Some(backend.stats(&container)?)).map(|()| 0);
    }
    let owner = container.limiting_owner()?;
    let limited = owner.as_ref().unwrap_or(&container);
    let mut oom = limited.record.cgroup.watch_oom()?;
    let mut due = Instant::now() + args.interval;
    loop {
        let left = due.saturating_duration_since(Instant::now());
        let has_exited = poll::ready([init.as_fd(), oom.as_fd()].map(poll::input), Some(left))?[0];
        let events = oom.read()?;
        (0..events.kills).try_for_each(|_| emit("oom", None))?;
        if has_exited || events.gone {
            return Ok(0);
        }
        if Instant::now() >= due {
            due = Instant::now() + args.interval;
            match backend.stats(&container) {
                Err(_) if init.exits_within(Duration::ZERO)? => {}
                stats => emit("stats", Some(stats?))?,
            }
        }
    }
}
