//! `stockade pool`.

use super::Global;
use super::output::Format;
use super::report::{self, headings, plain};
use super::request::SandboxFlags;
use super::sandbox::Lasting;
use base::error::Result;
use bundle::Spec;
use linux::host;
use sandbox::Options;
use sandbox::pool::{self, Pool};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a pool or replace its options, and boot its members
    Fill(Box<Fill>),
    /// List the pools
    List {
        /// The format of the list
        #[arg(short, long, value_enum, default_value_t)]
        format: Format,
    },
    /// Remove a pool and the members that wait in it
    Drain { pool: String },
}

#[derive(clap::Args)]
pub struct Fill {
    pool: String,
    /// How many members it keeps ready
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1000))]
    size: u32,
    #[command(flatten)]
    options: SandboxFlags,
    #[command(flatten)]
    lasting: Lasting,
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    match command {
        Command::Fill(args) => {
            host::protect_binary()?;
            let runtime = global.runtime(&args.options.selection)?;
            let pool = Pool {
                name: args.pool,
                size: args.size,
                handler: runtime.handler.clone(),
                options: Options {
                    disk: args.lasting.disk,
                    ..args.options.resolve()?
                },
                idle_timeout: args.lasting.idle_timeout,
            };
            pool.fill(&runtime, &runtime.policy_for(&pool.name, &Spec::default())?)
        }
        Command::List { format } => {
            report::print(format, &pool::list(&global.store()?)?, |page, all| {
                let rows = all.iter().map(|it| {
                    let image = it.image.as_deref().unwrap_or("-");
                    vec![
                        plain(&it.name),
                        plain(it.size),
                        plain(it.ready),
                        plain(image),
                    ]
                });
                page.table(
                    [headings(&["NAME", "SIZE", "READY", "IMAGE"])]
                        .into_iter()
                        .chain(rows),
                )
            })
        }
        Command::Drain { pool } => pool::drain(&global.store()?, &pool),
    }
    .map(|()| 0)
}
