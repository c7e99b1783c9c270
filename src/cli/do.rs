//! `stockade do`.

use std::env;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Global;
use super::global::Selection;
use crate::bundle::{Bundle, ContainerPath, Spec};
use crate::container::{self, Attach, Create, Outcome};
use crate::error::{Context, Result, ensure};
use crate::policy::{self, Joins};
use crate::sandbox::{self, Sandbox, Skeleton, Volume};
use crate::store::RunOptions;
use crate::{log, units};

/// Stockade itself failed or refused.
pub const FAILED: u8 = 125;

const ROOT: &str = "rootfs";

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
    #[arg(long, value_name = "SIZE", value_parser = memory)]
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

fn memory(text: &str) -> Result<u64> {
    let bytes = units::size(text)?;
    ensure!(
        bytes >= 64 << 10,
        "that is too little memory to run in. Is a unit missing?"
    );
    Ok(bytes)
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let runtime = &global.runtime(&args.selection)?;
    let id = &sandbox::new_id("do");
    let policy = &runtime.policy_for(id, &Spec::default())?;
    // An error here comes up again in the decision itself, which records it.
    let choice = policy::choose(
        policy,
        &runtime.handler,
        &Spec::default(),
        &Joins::default(),
    );
    let rules = choice.ok().and_then(|choice| policy.rules(choice.tier));

    container::sweep(&runtime.store, sandbox::caller_of);
    let folder = runtime.store.real_path(id)?;
    let skeleton = args.rootfs.is_none().then(Skeleton::survey);
    let root = match &args.rootfs {
        Some(root) => root
            .canonicalize()
            .with_context(|| format!("--rootfs {}", root.display()))?,
        None => folder.join(ROOT),
    };
    let inherit = |entry: String| match entry.contains('=') {
        true => Some(entry),
        false => env::var(&entry)
            .ok()
            .map(|value| format!("{entry}={value}")),
    };
    let sandbox = Sandbox {
        command: args.command,
        terminal: io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && io::stderr().is_terminal(),
        volumes: args.volume,
        env: args.env.into_iter().filter_map(inherit).collect(),
        workdir: args.workdir,
        memory: args.memory,
        pids: args.pids,
    };
    let system = skeleton
        .as_ref()
        .map(|skeleton| skeleton.mounts.clone())
        .unwrap_or_default();
    let request = Create {
        runtime,
        policy,
        id,
        bundle: Bundle {
            spec: sandbox.spec(root, system, rules)?,
            path: folder,
        },
        options: RunOptions {
            throw_away: true,
            ..RunOptions::default()
        },
        attach: Attach::default(),
        furnish: &|folder: &Path| {
            skeleton
                .as_ref()
                .map_or(Ok(()), |skeleton| skeleton.build(&folder.join(ROOT)))
        },
    };
    let outcome = container::run(request, false, args.timeout)?;
    let (time, limit) = match outcome {
        Outcome::Exited(status) => return Ok(status),
        Outcome::TimedOut => (args.timeout, "--timeout"),
        Outcome::Reclaimed => (
            rules.and_then(|rules| rules.max_lifetime),
            "the policy's max_lifetime",
        ),
    };
    let time = humantime::format_duration(time.unwrap_or_default());
    log::error(format_args!("timed out after {time} ({limit})"));
    Ok(Outcome::TimedOut.status())
}
