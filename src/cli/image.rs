//! `stockade image`.

use super::output::Format;
use super::report::{self, headings, plain};
use base::error::Result;
use files::image::Cache;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images that are unpacked
    List(Args),
    /// Remove those that no sandbox uses, and list them
    Prune(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The format of the list
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(command: Command) -> Result<u8> {
    let (images, Args { format }) = match command {
        Command::List(args) => (Cache::open()?.list()?, args),
        Command::Prune(args) => (Cache::open()?.prune()?, args),
    };
    report::print(format, &images, |page, all| {
        let rows = all.iter().map(|it| {
            let digest = it.digest.get(7..19).unwrap_or_default();
            vec![
                plain(digest),
                plain(format_args!("{} MiB", it.size.div_ceil(1 << 20))),
                plain(if it.in_use { "yes" } else { "no" }),
                plain(&it.name),
            ]
        });
        page.table(
            [headings(&["DIGEST", "SIZE", "IN USE", "NAME"])]
                .into_iter()
                .chain(rows),
        )
    })
    .map(|()| 0)
}
