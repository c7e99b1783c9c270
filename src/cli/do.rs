//! `stockade do`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use super::Global;
use super::global::Selection;
use crate::bundle::{ContainerPath, Spec};
use crate::container::{Job, Outcome};
use crate::egress::{self, Rule};
use crate::error::{Context, Result, ensure};
use crate::sandbox::{self, Base, Request, Volume};
use crate::{log, units};

/// Stockade itself failed or refused.
pub const FAILED: u8 = 125;
/// As timeout(1) has it.
const TIMED_OUT: u8 = 124;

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
    /// Put this folder at /work, as the command's own. What it makes there belongs to the folder's owner
    #[arg(long, value_name = "DIR[:ro]", value_parser = Volume::workspace)]
    workspace: Option<Volume>,
    /// Set an environment variable. With no value, pass the caller's on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables that this file has, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Let it reach this host, such as example.com, *.example.com, db:5432 or public. `none` seals it
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// The working folder [default: /work, empty]
    #[arg(short, long, value_name = "DIR", value_parser = folder)]
    workdir: Option<ContainerPath>,
    /// The memory limit, such as 512m [default: the tier's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| units::memory(text, "that"))]
    memory: Option<u64>,
    /// The most processes and threads, one of them the sandbox's init [default: the tier's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=4 << 20))]
    pids: Option<u32>,
    /// The most CPU time, in CPUs, such as 1.5 [default: the tier's]
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
    /// Kill everything after this long, such as 90s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// At the timeout send SIGTERM, and kill only this much later
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = grace, requires = "timeout")]
    grace: Duration,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn folder(text: &str) -> Result<ContainerPath> {
    ensure!(text.starts_with('/'), "it is not an absolute path");
    Ok(ContainerPath::new(text))
}

fn allowed(texts: &[String]) -> Result<Option<Vec<Rule>>> {
    match texts {
        [] => Ok(None),
        [only] if only == "none" => Ok(Some(Vec::new())),
        _ => egress::list(texts.iter().flat_map(|it| it.split(','))).map(Some),
    }
}

fn grace(text: &str) -> Result<Duration> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ if text == "0" => Ok(Duration::ZERO),
        _ => units::duration(text),
    }
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let runtime = &global.runtime(&args.selection)?;
    let id = &sandbox::new_id("do");
    let policy = &runtime.policy_for(id, &Spec::default())?;

    let request = Request {
        base: args.rootfs.map_or(Base::HostPrograms, Base::Folder),
        command: args.command,
        terminal: io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && io::stderr().is_terminal(),
        volumes: args.volume,
        workspace: args.workspace,
        env: sandbox::environment::gather(&args.env_file, args.env)?,
        workdir: args.workdir,
        memory: args.memory,
        pids: args.pids,
        cpus: args.cpus,
        allow: allowed(&args.allow).context("--allow")?,
        job: Job {
            timeout: args.timeout,
            grace: args.grace,
            suspends: true,
        },
    };
    let (time, limit) = match request.run(runtime, policy, id, |_| ())? {
        Outcome::Exited(status) => return Ok(status),
        Outcome::OutputLost(_) => return Ok(FAILED),
        Outcome::OutOfMemory(status, limit) => {
            let limit =
                limit.map(|it| format!(" at the limit of {} (--memory)", units::show_size(it)));
            log::error(format_args!(
                "out of memory: a process was killed{}",
                limit.unwrap_or_default()
            ));
            return Ok(status);
        }
        Outcome::TimedOut(_) => (args.timeout.unwrap_or_default(), "--timeout"),
        Outcome::Reclaimed(lifetime) => (lifetime, "the policy's max_lifetime"),
    };
    let time = humantime::format_duration(time);
    log::error(format_args!("timed out after {time} ({limit})"));
    Ok(TIMED_OUT)
}
