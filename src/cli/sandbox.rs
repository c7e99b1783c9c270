//! `stockade sandbox`.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::stdio::{stdin, stdout};

use super::Global;
use super::r#do::STATUSES;
use super::output::{self, Format};
use super::report::{self, Page, headings, plain};
use super::request::Reporting;
use base::error::{Result, unless};
use base::log;
use base::process::{Postponed, Running};
use linux::host;
use runtime::store::Store;
use sandbox::earlier::Earlier;
use sandbox::flags::{self, Create};
use sandbox::{Caller, Home, Invocation, Sandbox, Summary, environment};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a sandbox, and print its name
    Create(Box<Create>),
    /// Run a command in a sandbox
    Exec(Exec),
    /// Copy a file or a folder into a sandbox
    Put {
        name: String,
        /// - is standard input
        host_path: PathBuf,
        path: OsString,
        #[command(flatten)]
        user: User,
    },
    /// Copy a file or a folder out of a sandbox
    Get {
        name: String,
        path: OsString,
        /// - is standard output, which gets a folder as a tar archive
        host_path: PathBuf,
        /// Fail if it is a folder
        #[arg(long)]
        file: bool,
        #[command(flatten)]
        user: User,
    },
    /// List a folder in a sandbox
    Ls {
        name: String,
        #[arg(default_value = ".")]
        path: OsString,
        #[command(flatten)]
        user: User,
        /// The format of the list
        #[arg(short, long, value_enum, default_value_t)]
        format: Format,
    },
    /// List the sandboxes
    List {
        /// The format of the list
        #[arg(short, long, value_enum, default_value_t)]
        format: Format,
    },
    /// Remove sandboxes, with their processes and their files
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
#[group(id = "identity")]
#[command(about = None, long_about = None)]
pub struct User {
    /// Act as this user, by name or number. It takes a contained root
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl User {
    fn open(self, store: &Store, name: &str) -> Result<Sandbox> {
        Sandbox::open(store, name, self.user)
    }
}

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Exec {
    name: String,
    #[command(flatten)]
    flags: flags::Exec,
    #[command(flatten)]
    user: User,
    #[command(flatten)]
    reporting: Reporting,
    /// Leave standard error to the command, and say what happened only in the result
    #[arg(short, long, requires = "result")]
    quiet: bool,
    /// End it as at a timeout when the process that runs this command ends
    #[arg(long)]
    die_with_parent: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    let store = &global.store()?;
    if let Command::Exec(Exec { name, .. })
    | Command::Put { name, .. }
    | Command::Get { name, .. }
    | Command::Ls { name, .. } = &command
        && let Ok(Some(earlier)) = Earlier::of_sandbox(store, name)
    {
        return earlier.take_over();
    }
    match command {
        Command::Create(args) => create(*args, global),
        Command::Exec(args) => return exec(args, store),
        Command::Put {
            name,
            host_path,
            path,
            user,
        } => put(&user.open(store, &name)?, &host_path, path),
        Command::Get {
            name,
            path,
            host_path,
            file,
            user,
        } => get(&user.open(store, &name)?, path, &host_path, file),
        Command::Ls {
            name,
            path,
            format,
            user,
        } => report::print(
            format,
            &user.open(store, &name)?.list(path)?,
            |page, all| {
                let rows = all
                    .iter()
                    .map(|it| vec![plain(&it.kind), plain(it.size), plain(&it.name)]);
                page.table(
                    [headings(&["KIND", "SIZE", "NAME"])]
                        .into_iter()
                        .chain(rows),
                )
            },
        ),
        Command::List { format } => report::print(format, &sandbox::list(store)?, |page, all| {
            lay_out(page, all)
        }),
        Command::Delete { names } => {
            let deleted = names.iter().map(|name| Home::get(store, name)?.delete());
            return Ok((deleted
                .filter_map(|it| it.map_err(log::error).err())
                .count()
                > 0)
            .into());
        }
    }
    .map(|()| 0)
}

fn create(args: Create, global: &Global) -> Result<()> {
    host::protect_binary()?;
    let parent = nix::unistd::getppid();
    let name = args.run(&|it| global.runtime(it), &environment::own(), parent)?;
    let delete = || Home::get(&global.store()?, &name)?.delete();
    output::line(&name).inspect_err(|_| delete().unwrap_or_else(log::warn))
}

fn exec(args: Exec, store: &Store) -> Result<u8> {
    args.reporting
        .report(args.flags.time.timeout, args.quiet, || {
            let invocation = Invocation {
                counts_denials: args.reporting.result.is_some(),
                ..args.flags.invocation(args.command, &environment::own())?
            };
            let owner = args
                .die_with_parent
                .then(|| Running::open(nix::unistd::getppid()))
                .transpose()?;
            args.user
                .open(store, &args.name)?
                .exec(invocation, Caller::this_process(owner)?)
        })
}

fn put(sandbox: &Sandbox, source: &Path, path: OsString) -> Result<()> {
    // A skipped entry fails the command.
    log::divert_warnings(log::error);
    match source == "-" {
        true => sandbox.put_from(&mut File::from(stdin().try_clone_to_owned()?), path),
        false => sandbox.put(source, path),
    }
}

fn get(sandbox: &Sandbox, path: OsString, target: &Path, only_file: bool) -> Result<()> {
    log::divert_warnings(log::error);
    if target != "-" {
        return sandbox.get_guarded(path, target, only_file, || Postponed::begin().map(Some));
    }
    let output = &mut File::from(stdout().try_clone_to_owned()?);
    unless(&[libc::EPIPE], sandbox.get_into(path, output, only_file)).map(drop)
}

fn lay_out(page: &mut Page, all: &[Summary]) {
    let row = |it: &Summary| {
        let ports = Vec::from_iter(
            it.ports
                .iter()
                .map(|port| format!("127.0.0.1:{}->{}", port.host, port.sandbox)),
        );
        let [profile, image] =
            [&it.profile, &it.image].map(|it| plain(it.as_deref().unwrap_or("-")));
        let idle = humantime::format_duration(Duration::from_secs(it.idle_seconds));
        vec![
            plain(&it.name),
            plain(it.tier),
            plain(it.backend),
            profile,
            image,
            plain(idle),
            plain(ports.join(" ")),
        ]
    };
    page.table(
        [headings(&[
            "NAME", "TIER", "BACKEND", "PROFILE", "IMAGE", "IDLE", "PORTS",
        ])]
        .into_iter()
        .chain(all.iter().map(row)),
    );
}
