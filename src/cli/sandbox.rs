//! `stockade sandbox`.

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;

use rustix::stdio::{stderr, stdin, stdout};

use super::Global;
use super::r#do::STATUSES;
use super::output::{self, Listing, row};
use super::request::Reporting;
use base::error::Result;
use base::log;
use base::process::Running;
use base::variables;
use linux::host;
use sandbox::earlier::Earlier;
use sandbox::flags::{self, Create};
use sandbox::{Caller, Sandbox, Visit};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a sandbox, and print its name
    Create(Box<Create>),
    /// Run a command in a sandbox
    Exec(Exec),
    /// Copy a file or a folder into a sandbox
    Put(Put),
    /// Copy a file or a folder out of a sandbox
    Get(Get),
    /// List a folder in a sandbox
    Ls(Ls),
    #[command(flatten)]
    Jobs(super::jobs::Command),
    #[command(flatten)]
    State(super::state::Command),
}

#[derive(clap::Args)]
struct User {
    /// Act as this user, by name or number. It takes a contained root
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

#[derive(clap::Args)]
pub struct Put {
    name: String,
    /// - is standard input
    host_path: PathBuf,
    path: OsString,
    #[command(flatten)]
    acting: User,
}

#[derive(clap::Args)]
pub struct Get {
    name: String,
    path: OsString,
    /// - is standard output, which gets a folder as a tar archive
    host_path: PathBuf,
    /// Fail if it is a folder
    #[arg(long)]
    file: bool,
    #[command(flatten)]
    acting: User,
}

#[derive(clap::Args)]
pub struct Ls {
    name: String,
    #[arg(default_value = ".")]
    path: OsString,
    #[command(flatten)]
    acting: User,
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Exec {
    name: String,
    #[command(flatten)]
    flags: flags::Exec,
    #[command(flatten)]
    acting: User,
    #[command(flatten)]
    reporting: Reporting,
    /// Leave standard error to the command, and say what happened only in the result
    #[arg(short, long, requires = "result")]
    quiet: bool,
    /// End it as at a timeout when the process that runs this command ends
    #[arg(long)]
    die_with_parent: bool,
    /// Start it as a job that outlives this command, and print the job's id
    #[arg(long, conflicts_with_all = ["shell", "result", "die_with_parent"])]
    background: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    let (runtime, callers) = (&global.usual_runtime()?, &variables::own());
    let (store, visit) = (&runtime.store, Visit::new(runtime, callers));
    if let Command::Exec(Exec { name, .. })
    | Command::Put(Put { name, .. })
    | Command::Get(Get { name, .. })
    | Command::Ls(Ls { name, .. }) = &command
        && let Ok(Some(earlier)) = Earlier::of_sandbox(store, name)
    {
        return earlier.take_over();
    }
    match command {
        Command::Create(args) => create(*args, global),
        Command::Exec(args) if args.background => spawn(args, visit),
        Command::Exec(args) => return exec(args, visit),
        Command::Put(args) => put(args, visit),
        Command::Get(args) => get(args, visit.to_read()),
        Command::Ls(args) => {
            let all =
                Sandbox::open(visit.to_read(), &args.name, args.acting.user)?.list(args.path)?;
            let names = &["KIND", "SIZE", "NAME"];
            output::print_list(args.listing.format, all, names, |it| {
                row![&it.kind, it.size, &it.name]
            })
        }
        Command::Jobs(command) => return super::jobs::run(command, store),
        Command::State(command) => return super::state::run(command, global),
    }
    .map(|()| 0)
}

fn create(args: Create, global: &Global) -> Result<()> {
    host::protect_binary()?;
    let parent = nix::unistd::getppid();
    let name = args.run(&|it| global.runtime(it), &variables::own(), parent)?;
    let delete = || sandbox::delete(&global.store()?, &name);
    output::line(&name).inspect_err(|_| delete().unwrap_or_else(log::warn))
}

fn exec(args: Exec, visit: Visit) -> Result<u8> {
    let (reporting, timeout) = (args.reporting, args.flags.time.timeout);
    reporting.report(timeout, args.quiet, || {
        let mut invocation = args.flags.invocation(args.command, &variables::own())?;
        invocation.counts_denials = reporting.result.is_some();
        let parent = || Running::open(nix::unistd::getppid());
        let owner = args.die_with_parent.then(parent).transpose()?;
        let sandbox = Sandbox::open(visit, &args.name, args.acting.user)?;
        let report = sandbox.exec(invocation, Caller::this_process(owner)?)?;
        // A program that reads the command's errors must not find this among them.
        if let Some(job) = report
            .job
            .as_ref()
            .filter(|_| !args.quiet && stderr().is_terminal())
        {
            let logs = format!("stockade sandbox logs {} {job}", args.name);
            log::error(format_args!(
                "the command has left processes running. `{logs}` shows their output"
            ));
        }
        Ok(report)
    })
}

fn spawn(args: Exec, visit: Visit) -> Result<()> {
    let invocation = args.flags.invocation(args.command, visit.callers)?;
    output::line(&Sandbox::open(visit, &args.name, args.acting.user)?.spawn(invocation)?)
}

fn put(args: Put, visit: Visit) -> Result<()> {
    let sandbox = Sandbox::open(visit, &args.name, args.acting.user)?;
    // A skipped entry fails the command.
    log::divert_warnings(log::error);
    match args.host_path.as_path() == "-" {
        true => sandbox.put_from(&mut File::from(stdin().try_clone_to_owned()?), args.path),
        false => sandbox.put(&args.host_path, args.path),
    }
}

fn get(args: Get, visit: Visit) -> Result<()> {
    let sandbox = Sandbox::open(visit, &args.name, args.acting.user)?;
    log::divert_warnings(log::error);
    if args.host_path.as_path() != "-" {
        return sandbox.get(args.path, &args.host_path, args.file, true);
    }
    let output = &mut File::from(stdout().try_clone_to_owned()?);
    sandbox.get_into(args.path, output, args.file)
}
