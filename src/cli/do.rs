//! `stockade do`.

use std::env;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use super::Global;
use super::global::Selection;
use crate::bundle::{ContainerPath, Spec};
use crate::container::Outcome;
use crate::error::{Result, ensure};
use crate::sandbox::{self, Base, Request, Volume};
use crate::{log, units};

/// Stockade itself failed or refused.
pub const FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's status, or 124 (timed out), 125 (Stockade failed or refused), \
                        126 (not executable) or 127 (not found)."
)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Use this folder, read-only, in place of the host's programs
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Show a file or folder of the host
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    volume: Vec<Volume>,
    /// Set an environment variable. With no value, pass the caller's on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The working folder [default: /work, empty]
    #[arg(short, long, value_name = "DIR", value_parser = folder)]
    workdir: Option<ContainerPath>,
    /// The memory limit, such as 512m [default: the tier's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| units::memory(text, "that"))]
    memory: Option<u64>,
    /// The most processes and threads, one of them the sandbox's init [default: the tier's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=4 << 20))]
    pids: Option<u32>,
    /// Kill everything after this long, such as 90s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

fn folder(text: &str) -> Result<ContainerPath> {
    ensure!(text.starts_with('/'), "it is not an absolute path");
    Ok(ContainerPath::new(text))
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let runtime = &global.runtime(&args.selection)?;
    let id = &sandbox::new_id("do");
    let policy = &runtime.policy_for(id, &Spec::default())?;

    let inherit = |entry: String| match entry.contains('=') {
        true => Some(entry),
        false => env::var(&entry)
            .ok()
            .map(|value| format!("{entry}={value}")),
    };
    let request = Request {
        base: args.rootfs.map_or(Base::HostPrograms, Base::Folder),
        command: args.command,
        terminal: io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && io::stderr().is_terminal(),
        volumes: args.volume,
        env: args.env.into_iter().filter_map(inherit).collect(),
        workdir: args.workdir,
        memory: args.memory,
        pids: args.pids,
        timeout: args.timeout,
    };
    let (time, limit) = match request.run(runtime, policy, id, |_| ())? {
        Outcome::Exited(status) => return Ok(status),
        Outcome::TimedOut => (args.timeout.unwrap_or_default(), "--timeout"),
        Outcome::Reclaimed(lifetime) => (lifetime, "the policy's max_lifetime"),
    };
    let time = humantime::format_duration(time);
    log::error(format_args!("timed out after {time} ({limit})"));
    Ok(Outcome::TimedOut.status())
}
