//! `stockade pool`.

use serde::Serialize;

use super::Global;
use super::output::Format;
use super::report::{self, headings, plain};
use super::request::Options;
use super::sandbox::Lasting;
use base::error::{Result, ensure};
use bundle::Spec;
use linux::host;
use sandbox::lasting::pool::{self, Pool};
use sandbox::{Base, Request};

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
    options: Options,
    #[command(flatten)]
    lasting: Lasting,
}

#[derive(Serialize)]
struct Row {
    version: u32,
    name: String,
    size: u32,
    ready: usize,
    image: Option<String>,
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    match command {
        Command::Fill(args) => {
            host::protect_binary()?;
            let runtime = global.runtime(&args.options.selection)?;
            let request = Request {
                disk: Some(args.lasting.disk),
                ..args.options.request()?
            };
            ensure!(
                request.workspace.is_none(),
                "a pool's members share no workspace. Give --workspace to each claim"
            );
            let policy = runtime.policy_for(&args.pool, &Spec::default())?;
            runtime.handler.choose(&policy)?;
            Pool::new(
                &args.pool,
                args.size,
                runtime.handler.clone(),
                request,
                args.lasting.idle_timeout,
            )
            .fill(&runtime, &policy)
        }
        Command::List { format } => {
            let row = |(pool, ready): (Pool, usize)| Row {
                version: 1,
                name: pool.name,
                size: pool.size,
                ready,
                image: match pool.request.base {
                    Base::Image(name) => Some(name),
                    _ => None,
                },
            };
            report::print(
                format,
                &Vec::from_iter(pool::list(&global.store()?)?.into_iter().map(row)),
                |page, all| {
                    let rows = all.iter().map(|it| {
                        vec![
                            plain(&it.name),
                            plain(it.size),
                            plain(it.ready),
                            plain(it.image.as_deref().unwrap_or("-")),
                        ]
                    });
                    page.table(
                        [headings(&["NAME", "SIZE", "READY", "IMAGE"])]
                            .into_iter()
                            .chain(rows),
                    )
                },
            )
        }
        Command::Drain { pool } => pool::drain(&global.store()?, &pool),
    }
    .map(|()| 0)
}
