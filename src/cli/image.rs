//! `stockade image`.

use super::output::{self, Listing, row};
use base::error::Result;
use files::image::Cache;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images that are unpacked
    List(Listing),
    /// Remove those that no sandbox uses, and list them
    Prune(Listing),
}

pub fn run(command: Command) -> Result<u8> {
    let (images, Listing { format }) = match command {
        Command::List(args) => (Cache::open()?.list()?, args),
        Command::Prune(args) => (Cache::open()?.prune()?, args),
    };
    let names = &["DIGEST", "SIZE", "IN USE", "NAME"];
    output::print_list(format, images, names, |it| {
        let digest = it.digest.get(7..19).unwrap_or_default();
        let size = format!("{} MiB", it.size.div_ceil(1 << 20));
        row![digest, size, if it.in_use { "yes" } else { "no" }, &it.name]
    })
    .map(|()| 0)
}
