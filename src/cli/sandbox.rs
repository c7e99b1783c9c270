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
use super::request::{self, CommandFlags, SandboxFlags, Variables};
use base::error::{Context, Result, unless};
use base::process::{Postponed, Running};
use base::{log, units};
use bundle::Spec;
use linux::host;
use runtime::store::Store;
use sandbox::earlier::Earlier;
use sandbox::{Caller, Description, Home, Invocation, Options, Port, Sandbox, Summary, pool};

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

/// What `pool fill` takes too.
#[derive(clap::Args)]
#[group(id = "lasting")]
#[command(about = None, long_about = None)]
pub struct Lasting {
    /// The size of its root filesystem [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::disk)]
    pub disk: Option<u64>,
    /// Remove it once no command has run for this long [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub idle_timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Create {
    /// [default: a new one]
    name: Option<String>,
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    lasting: Lasting,
    /// Make a port of it reachable on the host's loopback. Without HOST_PORT, at a free one
    #[arg(long, value_name = "[HOST_PORT:]PORT", value_parser = port)]
    publish: Vec<Port>,
    /// Take one that is booted already from this pool
    #[arg(long, value_name = "POOL", conflicts_with_all = request::FIXED, conflicts_with = "disk")]
    from_pool: Option<String>,
    /// Remove it when the process that runs this command ends
    #[arg(long)]
    die_with_parent: bool,
}

#[derive(clap::Args)]
#[command(after_help = STATUSES)]
pub struct Exec {
    name: String,
    #[command(flatten)]
    variables: Variables,
    /// The working folder [default: the sandbox's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    #[command(flatten)]
    user: User,
    #[command(flatten)]
    running: CommandFlags,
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

fn port(text: &str) -> Result<Port> {
    let number = |text: &str| {
        text.parse()
            .ok()
            .filter(|&it| it > 0)
            .with_context(|| format!("{text:?} is not a port from 1 to 65535"))
    };
    match text.split_once(':') {
        Some((host, sandbox)) => Ok(Port {
            host: number(host)?,
            sandbox: number(sandbox)?,
        }),
        None => Ok(Port {
            host: 0,
            sandbox: number(text)?,
        }),
    }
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
    let runtime = global.runtime(&args.options.selection)?;
    let name = args
        .name
        .map_or_else(|| sandbox::new_name("sandbox-"), Ok)?;
    let policy = runtime.policy_for(&name, &Spec::default())?;
    let options = Options {
        disk: args.lasting.disk,
        ..args.options.resolve()?
    };
    let mut description = Description {
        ports: args.publish,
        idle_timeout: args.lasting.idle_timeout,
        ..Description::new(&name)
    };
    if args.die_with_parent {
        description.tie_to(nix::unistd::getppid())?;
    }
    match args.from_pool {
        Some(pool) => pool::claim(&runtime, &policy, &pool, &options, description),
        None => {
            description
                .idle_timeout
                .get_or_insert(sandbox::USUAL_IDLE_TIMEOUT);
            sandbox::create(&runtime, &options, description)
        }
    }?;
    let delete = || Home::get(&runtime.store, &name)?.delete();
    output::line(&name).inspect_err(|_| delete().unwrap_or_else(log::warn))
}

fn exec(args: Exec, store: &Store) -> Result<u8> {
    args.running.report(args.quiet, || {
        let env = args.variables.gather(&[])?;
        let owner = args
            .die_with_parent
            .then(|| Running::open(nix::unistd::getppid()))
            .transpose()?;
        let invocation = Invocation {
            env,
            workdir: args.workdir,
            ..args.running.invocation(args.command)
        };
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
