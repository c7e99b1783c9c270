//! `stockade sandbox`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Global;
use super::r#do::STATUSES;
use super::output::{self, Format};
use super::report::{self, Page, headings, plain};
use super::request::{self, Options, Running, Variables};
use base::error::{Context, Result};
use base::{log, units};
use bundle::Spec;
use linux::host;
use policy::{BackendKind, Tier};
use runtime::store::Store;
use sandbox::Request;
use sandbox::lasting::{self, Description, Home, Invocation, Port, Sandbox, pool};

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
        let mut sandbox = Sandbox::open(store, name)?;
        self.user
            .map_or(Ok(()), |it| sandbox.act_as(it))
            .map(|()| sandbox)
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
    options: Options,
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
    running: Running,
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
    let named = |path: &'_ Path| (path != Path::new("-")).then(|| path.to_owned());
    match command {
        Command::Create(args) => create(*args, global),
        Command::Exec(args) => return exec(args, store),
        Command::Put {
            name,
            host_path,
            path,
            user,
        } => user
            .open(store, &name)?
            .put(named(&host_path).as_deref(), path),
        Command::Get {
            name,
            path,
            host_path,
            file,
            user,
        } => user
            .open(store, &name)?
            .get(path, named(&host_path).as_deref(), file),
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
        Command::List { format } => {
            report::print(format, &list(store)?, |page, all| lay_out(page, all))
        }
        Command::Delete { names } => {
            let delete = |name: &String| {
                Home::find(store, name)?
                    .ok_or_else(|| Home::missing(name))?
                    .delete(true)
            };
            return Ok((names
                .iter()
                .filter_map(|name| delete(name).map_err(log::error).err())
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
    let request = Request {
        disk: Some(args.lasting.disk),
        ..args.options.request()?
    };
    let mut description = Description {
        ports: args.publish,
        idle_timeout: args.lasting.idle_timeout,
        ..Description::new(&name)
    };
    if args.die_with_parent {
        description.tie_to(nix::unistd::getppid())?;
    }
    let home = match args.from_pool {
        Some(pool) => pool::claim(&runtime, &policy, &pool, &request, description),
        None => {
            description
                .idle_timeout
                .get_or_insert(sandbox::USUAL_IDLE_TIMEOUT);
            lasting::create(&runtime, &policy, &request, description)
        }
    }?;
    output::line(&name).inspect_err(|_| home.delete(true).unwrap_or_else(log::warn))
}

fn exec(args: Exec, store: &Store) -> Result<u8> {
    args.running.report(args.quiet, || {
        let env = args.variables.gather(&[])?;
        let owner = args
            .die_with_parent
            .then(|| base::process::Running::open(nix::unistd::getppid()))
            .transpose()?;
        args.user.open(store, &args.name)?.exec(Invocation {
            env,
            workdir: args.workdir,
            owner,
            ..args.running.invocation(args.command)
        })
    })
}

#[derive(Serialize)]
struct Row {
    version: u32,
    name: String,
    id: String,
    tier: Tier,
    backend: BackendKind,
    profile: Option<String>,
    image: Option<String>,
    root: Option<String>,
    workdir: String,
    idle_seconds: u64,
    idle_timeout_seconds: Option<f64>,
    ports: Vec<Port>,
}

fn list(store: &Store) -> Result<Vec<Row>> {
    let row = |(it, used): (Description, SystemTime)| {
        let record = store
            .find(&it.id)
            .ok()?
            .filter(|_| it.pool.is_none())?
            .record;
        let workdir = it.cwd.map(|it| it.to_string_lossy().into()).or(record
            .spec()
            .process
            .as_ref()
            .map(|it| it.cwd.clone()))?;
        let choice = record.choice();
        Some(Row {
            version: 1,
            name: it.name,
            id: it.id,
            tier: choice.tier,
            backend: choice.backend,
            profile: choice.profile.clone(),
            image: it.image,
            root: it.disk,
            workdir,
            idle_seconds: used.elapsed().unwrap_or_default().as_secs(),
            idle_timeout_seconds: it.idle_timeout.map(|it| it.as_secs_f64()),
            ports: it.ports,
        })
    };
    Ok(Vec::from_iter(
        lasting::list(store)?.into_iter().filter_map(row),
    ))
}

fn lay_out(page: &mut Page, all: &[Row]) {
    let row = |it: &Row| {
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
