//! The commands of `stockade sandbox` that are about a sandbox's life and its stored files.

use std::time::Duration;

use super::Global;
use super::output::{self, Cell, Listing, row};
use base::error::Result;
use base::{log, units, variables};
use linux::host;
use sandbox::{Port, Summary, Visit};

const COLUMNS: [&str; 8] = [
    "NAME", "STATUS", "TIER", "BACKEND", "PROFILE", "IMAGE", "IDLE", "PORTS",
];

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the sandboxes
    List(Listing),
    /// End the processes of sandboxes, and keep their files
    Stop(Names),
    /// Start sandboxes that are stopped
    Start(Names),
    /// Store a sandbox's root as an image, and print that image's digest
    Snapshot { name: String, image: String },
    /// Make new sandboxes with the options and the files of one, and print their names
    Fork {
        name: String,
        /// How many
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
    },
    /// Make a port of a sandbox reachable on the host's loopback, and print the host's port
    Publish {
        name: String,
        #[arg(value_name = "[HOST_PORT:]PORT", value_parser = sandbox::flags::port)]
        port: Port,
    },
    /// Remove sandboxes, with their processes and their files
    Delete(Names),
    /// Remove the sandboxes that are stopped, and print their names
    Prune {
        /// Only those that have not been used for this long
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        older_than: Option<Duration>,
    },
}

#[derive(clap::Args)]
pub struct Names {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Names {
    /// A failure keeps it from none of the others.
    fn each(&self, work: impl Fn(&str) -> Result<()>) -> Result<u8> {
        let failures = self
            .names
            .iter()
            .filter_map(|it| work(it).map_err(log::error).err());
        Ok((failures.count() > 0).into())
    }
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    let (runtime, callers) = (&global.usual_runtime()?, &variables::own());
    let (store, visit) = (&runtime.store, Visit::new(runtime, callers));
    let print = |names: &[String]| names.iter().try_for_each(|it| output::line(it));
    match command {
        Command::List(Listing { format }) => {
            output::print_list(format, sandbox::list(store)?, &COLUMNS, summary)
        }
        Command::Stop(names) => return names.each(|it| sandbox::stop(store, it)),
        Command::Start(names) => return names.each(|it| sandbox::start(visit, it)),
        Command::Delete(names) => return names.each(|it| sandbox::delete(store, it)),
        Command::Snapshot { name, image } => {
            output::line(&sandbox::snapshot(store, &name, &image)?)
        }
        Command::Fork { name, count } => {
            host::protect_binary()?;
            let names = sandbox::fork(visit, &name, count)?;
            // Nobody would know of them.
            let delete = |it: &String| sandbox::delete(store, it).unwrap_or_else(log::warn);
            print(&names).inspect_err(|_| names.iter().for_each(delete))
        }
        Command::Publish { name, port } => {
            output::line(&sandbox::publish(visit, &name, port)?.host.to_string())
        }
        Command::Prune { older_than } => {
            print(&sandbox::prune(store, older_than.unwrap_or_default())?)
        }
    }
    .map(|()| 0)
}

fn summary(it: &Summary) -> Vec<Cell> {
    let route = |port: &Port| format!("127.0.0.1:{}->{}", port.host, port.sandbox);
    let ports = Vec::from_iter(it.ports.iter().map(route)).join(" ");
    let [profile, image] = [&it.profile, &it.image].map(|it| it.as_deref().unwrap_or("-"));
    let idle = humantime::format_duration(Duration::from_secs(it.idle_seconds));
    row![
        &it.name, it.status, it.tier, it.backend, profile, image, idle, ports
    ]
}
