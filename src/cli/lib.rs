//! The command line: one file for each command that has options, which parses, calls and prints.
//!
//! It decides nothing. A workload's text reaches a terminal only through `text`.

mod arguments;
mod completions;
mod create;
mod r#do;
mod doctor;
mod events;
mod exec;
mod explain;
mod features;
mod global;
mod image;
mod inner;
mod jobs;
mod kill;
mod list;
mod output;
mod pool;
mod ps;
mod request;
mod result_file;
mod sandbox;
mod setup;
mod spec;
mod state;
mod update;
mod verify;
mod why;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

pub use global::Global;
pub use kill::parse as parse_signal;

use ::sandbox::earlier::Earlier;
use base::error::{Error, Result};
use base::log;
use base::process::Ending;
use evidence::doctor::canary;
use evidence::metrics;
use linux::host;
use runtime::backend::runsc;
use runtime::container;
use runtime::store::Container;

/// Engines parse the first line.
const VERSION: &str = concat!("version ", env!("CARGO_PKG_VERSION"), "\nspec: 1.3.0");

/// An OCI container runtime for code that nobody reviewed. It enforces a tier, or refuses.
#[derive(Parser)]
#[command(name = "stockade", version = VERSION, disable_version_flag = true, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    global: Global,
    /// Print the version
    #[arg(short = 'v', long, action = clap::ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that only the options of the command that was called are built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run one command in a throw-away sandbox
    Do(r#do::Args),
    /// Make and use sandboxes whose files and processes last
    Sandbox {
        #[command(subcommand)]
        command: sandbox::Command,
    },
    /// Keep sandboxes booted and ready
    Pool {
        #[command(subcommand)]
        command: pool::Command,
    },
    /// Manage the images that sandboxes have unpacked
    Image {
        #[command(subcommand)]
        command: image::Command,
    },
    /// Serve the protocol of the SDKs on standard input and output
    Api,
    /// Show how a bundle would be confined, and run nothing
    Explain(explain::Args),
    /// Compare a container with what the kernel reports now
    Verify(verify::Args),
    /// Say why a container failed or was refused, and which setting would fix it
    Why(why::Args),
    /// Prove which tiers this node can enforce
    Doctor(doctor::Args),
    /// Print counts of containers, refusals and denials, for Prometheus
    Metrics,
    /// Create a container, which then waits for `start`
    Create(create::Args),
    /// Run the program of a created container
    Start(Id),
    /// Create and start a container
    Run(create::RunArgs),
    /// Run one more process in a container
    Exec(exec::Args),
    /// Send a signal to a container
    Kill(kill::Args),
    /// Remove a container and all that it holds
    Delete {
        /// Kill it if it is running, and succeed if it does not exist
        #[arg(short, long)]
        force: bool,
        /// The container's id
        id: String,
    },
    /// Print the state of a container
    State(Id),
    /// List the containers
    List(list::Args),
    /// List the processes of a container
    Ps(ps::Args),
    /// Freeze every process of a container
    Pause(Id),
    /// Thaw a paused container
    Resume(Id),
    /// Change the resource limits of a container
    Update(update::Args),
    /// Print a container's statistics and OOM kills as they happen
    Events(events::Args),
    /// Print what this runtime implements
    Features,
    /// Write a config.json to start from
    Spec(spec::Args),
    /// Connect Docker, containerd, CRI-O or Kubernetes to Stockade, or start a policy
    Setup(setup::Args),
    /// Print shell completions, or write the manual pages
    Completions(completions::Args),
    /// Not supported
    #[command(alias = "restore")]
    Checkpoint(Rest),
    #[command(name = canary::COMMAND, hide = true)]
    Canary {
        #[arg(long)]
        memory: bool,
        #[arg(long)]
        connect: Vec<std::net::SocketAddr>,
    },
}

#[derive(clap::Args)]
struct Id {
    /// The container's id
    id: String,
}

#[derive(clap::Args)]
struct Rest {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, hide = true)]
    arguments: Vec<OsString>,
}

pub fn main() -> u8 {
    let failed = |error, status| {
        log::error(error);
        status
    };
    if let Some(status) = inner::run() {
        return status.unwrap_or_else(|error| failed(error, Ending::FAILED));
    }
    let (cli, failure) = match arguments::parse::<Cli>() {
        (Ok(cli), failure) => (cli, failure),
        (Err(error), failure) => {
            let _ = error.print();
            return if error.use_stderr() { failure } else { 0 };
        }
    };
    // This may execute the binary again, so it comes before any input is read. If it fails, the
    // command tries once more, and reports that in the log.
    if let Command::Create(_) | Command::Run(_) | Command::Exec(_) | Command::Do(_) = cli.command {
        let _ = host::protect_binary();
    }
    dispatch(cli.command, &cli.global).unwrap_or_else(|error| failed(error, failure))
}

fn dispatch(command: Command, global: &Global) -> Result<u8> {
    global.start_log()?;
    // With SIGCHLD ignored, as a caller may leave it, no child could be waited for.
    sys::process::reset_signal(libc::SIGCHLD)?;

    match command {
        Command::Do(args) => r#do::run(args, global),
        Command::Sandbox { command } => sandbox::run(command, global),
        Command::Pool { command } => pool::run(command, global),
        Command::Image { command } => image::run(command, global),
        Command::Api => api::serve(&|it| global.runtime(it)).map(|never| match never {}),
        Command::Explain(args) => explain::run(args, global),
        Command::Verify(args) => verify::run(args, global),
        Command::Why(args) => why::run(args, global),
        Command::Doctor(args) => doctor::run(args, global),
        Command::Metrics => {
            output::line(metrics::gather(&global.usual_runtime()?)?.trim_end()).map(|()| 0)
        }
        Command::Canary { memory, connect } => canary::main(memory, &connect),
        Command::Create(args) => create::create(args, global),
        Command::Start(Id { id }) => {
            start(&id, global).map_err(|error| why::hint(error, &id, global))
        }
        Command::Run(args) => create::run(args, global),
        Command::Exec(args) => exec::run(args, global),
        Command::Kill(args) => kill::run(args, global),
        Command::Delete { force, id } => {
            let store = &global.store()?;
            // To its supervisor, the end of a sandbox's container would be no more than a stop.
            match force && ::sandbox::is_running(store, &id) {
                true => ::sandbox::delete(store, &id),
                false => container::delete(store, &id, force),
            }
            .map(|()| 0)
        }
        Command::State(Id { id }) => {
            output::pretty_json(&container::State::of(&global.store()?.get(&id)?)?).map(|()| 0)
        }
        Command::List(args) => list::run(args, global),
        Command::Ps(args) => ps::run(args, global),
        Command::Pause(Id { id }) => container::pause(&global.store()?, &id).map(|()| 0),
        Command::Resume(Id { id }) => container::resume(&global.store()?, &id).map(|()| 0),
        Command::Update(args) => update::run(args, global),
        Command::Events(args) => events::run(args, global),
        Command::Features => output::pretty_json(&features::features()).map(|()| 0),
        Command::Spec(args) => spec::run(args),
        Command::Setup(args) => setup::run(args, global),
        Command::Completions(args) => completions::run(args),
        Command::Checkpoint(_) => Err(Error::new("checkpoint and restore are not supported")),
    }
}

/// The binary that has to serve a command for this container, if only an earlier release can talk to its guest.
fn earlier_release(container: &Container) -> Result<Option<Earlier>> {
    let is_earlier = runsc::is_of_earlier_release(container);
    let monitor = container.folder.running()?.filter(|_| is_earlier);
    monitor.as_ref().map(Earlier::behind).transpose()
}

fn start(id: &str, global: &Global) -> Result<u8> {
    let store = &global.store()?;
    let courier = store.folder(id)?.map(|it| container::earlier_courier(&it));
    if let Some(Ok(Some(courier))) = courier {
        return Earlier::behind(&courier)?.take_over();
    }
    container::start(store, id).map(|()| 0)
}
