//! `stockade ps`.

use std::process::Command;

use super::Global;
use super::output::{self, Format};
use base::error::{Context, Result, ensure};
use runtime::backend;

#[derive(clap::Args)]
pub struct Args {
    /// A table from ps, or the pids as JSON
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// The container's id, and then options for ps [default: -ef]
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [OPTIONS]")]
    words: Vec<String>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let (id, options) = args
        .words
        .split_first()
        .context("container id cannot be empty")?;
    let container = global.store()?.get(id)?;
    let pids = backend::of(&container.record).processes(&container)?;
    let pids: Vec<i32> = pids.into_iter().map(|pid| pid.as_raw()).collect();
    if args.format == Format::Json {
        return output::json(&pids).map(|()| 0);
    }
    let default = ["-ef".to_owned()];
    let ps = Command::new("ps")
        .args(if options.is_empty() {
            &default
        } else {
            options
        })
        .output()
        .context("run ps")?;
    ensure!(
        ps.status.success(),
        "ps failed: {}",
        String::from_utf8_lossy(&ps.stderr).trim()
    );
    let text = String::from_utf8_lossy(&ps.stdout);
    let mut lines = text.lines();
    let heading = lines.next().unwrap_or_default();
    let column = heading
        .split_whitespace()
        .position(|name| name == "PID")
        .context("the output of ps has no PID column")?;
    let pid_of = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    let ours = lines.filter(|line| pid_of(line).is_some_and(|pid| pids.contains(&pid)));
    [heading]
        .into_iter()
        .chain(ours)
        .try_for_each(|line| output::line(&base::text::printable(line)))
        .map(|()| 0)
}
