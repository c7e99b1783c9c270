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
    let split = args.words.split_first();
    let (id, options) = split.context("container id cannot be empty")?;
    let container = global.store()?.get(id)?;
    let pids = backend::of(&container.record).processes(&container)?;
    let pids: Vec<i32> = pids.into_iter().map(|pid| pid.as_raw()).collect();
    if args.format == Format::Json {
        return output::json(&pids).map(|()| 0);
    }
    let default = options.is_empty().then_some("-ef");
    let ps = Command::new("ps").args(options).args(default).output();
    let ps = ps.context("run ps")?;
    let errors = String::from_utf8_lossy(&ps.stderr);
    ensure!(ps.status.success(), "ps failed: {}", errors.trim());
    let text = String::from_utf8_lossy(&ps.stdout);
    let mut lines = text.lines();
    let heading = lines.next().unwrap_or_default();
    let column = heading.split_whitespace().position(|name| name == "PID");
    let column = column.context("the output of ps has no PID column")?;
    let pid_of = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    let ours = lines.filter(|line| pid_of(line).is_some_and(|pid| pids.contains(&pid)));
    for line in [heading].into_iter().chain(ours) {
        output::line(&base::text::printable(line))?;
    }
    Ok(0)
}
