//! The commands of `stockade sandbox` that are about a sandbox's life and its stored files.

use std::time::Duration;

use super::Global;
use super::output::{self, Cell, Listing, row};
use base::error::Result;
use base::log;
use sandbox::{Home, Port, Summary};

const COLUMNS: [&str; 7] = [
    "NAME", "TIER", "BACKEND", "PROFILE", "IMAGE", "IDLE", "PORTS",
];

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the sandboxes
    List(Listing),
    /// Remove sandboxes, with their processes and their files
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    let store = &global.store()?;
    let names = match command {
        Command::List(Listing { format }) => {
            return output::print_list(format, sandbox::list(store)?, &COLUMNS, summary).map(|()| 0);
        }
        Command::Delete { names } => names,
    };
    let deleted = names.iter().map(|name| Home::get(store, name)?.delete());
    let failures = deleted.filter_map(|it| it.map_err(log::error).err());
    Ok((failures.count() > 0).into())
}

fn summary(it: &Summary) -> Vec<Cell> {
    let route = |port: &Port| format!("127.0.0.1:{}->{}", port.host, port.sandbox);
    let ports = Vec::from_iter(it.ports.iter().map(route)).join(" ");
    let [profile, image] = [&it.profile, &it.image].map(|it| it.as_deref().unwrap_or("-"));
    let idle = humantime::format_duration(Duration::from_secs(it.idle_seconds));
    row![&it.name, it.tier, it.backend, profile, image, idle, ports]
}
