//! `stockade pool`.

use super::Global;
use super::output::Format;
use super::report::{self, headings, plain};
use base::error::Result;
use linux::host;
use sandbox::flags::Fill;
use sandbox::{environment, pool};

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

pub fn run(command: Command, global: &Global) -> Result<u8> {
    match command {
        Command::Fill(args) => {
            host::protect_binary()?;
            args.run(&|it| global.runtime(it), &environment::own())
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
