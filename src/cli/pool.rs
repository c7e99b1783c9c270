//! `stockade pool`.

use super::Global;
use super::output::{self, Listing, row};
use base::error::Result;
use base::variables;
use linux::host;
use runtime::container::spares;
use sandbox::flags::{Fill, Selection};
use sandbox::pool;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a pool or replace its options, and boot its members
    Fill(Box<Fill>),
    /// List the pools
    List(Listing),
    /// Remove a pool and the members that wait in it
    Drain { pool: String },
    /// Boot the spare guests that the policy asks for, and throw away those that are outdated
    Spare(Selection),
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    match command {
        Command::Fill(args) => {
            host::protect_binary()?;
            args.run(&|it| global.runtime(it), &variables::own())
        }
        Command::List(Listing { format }) => {
            let names = &["NAME", "SIZE", "READY", "IMAGE"];
            output::print_list(format, pool::list(&global.store()?)?, names, |it| {
                let image = it.image.as_deref().unwrap_or("-");
                row![&it.name, it.size, it.ready, image]
            })
        }
        Command::Drain { pool } => pool::drain(&global.store()?, &pool),
        Command::Spare(selection) => {
            host::protect_binary()?;
            spares::top_up_all(&global.runtime(&selection)?)
        }
    }
    .map(|()| 0)
}
