//! `stockade image`.

use std::path::PathBuf;

use super::Global;
use super::output::{self, Listing, row};
use base::error::Result;
use base::log;
use files::image::{Cache, Listed};
use runtime::store::Store;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fetch an image from its registry, and print its digest
    Pull {
        /// Its name, as Docker takes it
        #[arg(value_name = "REF")]
        reference: String,
    },
    /// List the images that are unpacked
    List(Listing),
    /// Write an image as an OCI archive, which `docker load` takes too
    Save {
        /// A name or a digest that `image list` shows
        image: String,
        file: PathBuf,
    },
    /// Remove images. Sandboxes that were made from them are not harmed
    Remove {
        /// A name or a digest that `image list` shows
        #[arg(value_name = "IMAGE", required = true)]
        images: Vec<String>,
    },
    /// Remove those that no running sandbox uses, except snapshots, and list them
    Prune(Listing),
}

pub fn run(command: Command, global: &Global) -> Result<u8> {
    match command {
        Command::Pull { reference } => {
            output::line(&sandbox::pull_image(&global.usual_runtime()?, &reference)?).map(|()| 0)
        }
        Command::Save { image, file } => sandbox::save_image(&image, &file).map(|()| 0),
        Command::List(args) => print(Cache::open()?.list()?, args),
        Command::Remove { images } => remove(&global.store()?, &images),
        Command::Prune(args) => print(Cache::open()?.prune()?, args),
    }
}

/// One that fails does not keep the others.
fn remove(store: &Store, images: &[String]) -> Result<u8> {
    let failures = images
        .iter()
        .filter_map(|it| sandbox::pool::remove_image(store, it).err());
    Ok((failures.map(log::error).count() > 0).into())
}

fn print(images: Vec<Listed>, Listing { format }: Listing) -> Result<u8> {
    let names = &["DIGEST", "SIZE", "IN USE", "NAME"];
    output::print_list(format, images, names, |it| {
        let digest = it.digest.get(7..19).unwrap_or_default();
        let size = format!("{} MiB", it.size.div_ceil(1 << 20));
        row![digest, size, if it.in_use { "yes" } else { "no" }, &it.name]
    })
    .map(|()| 0)
}
