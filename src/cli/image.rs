//! `stockade image`.

use super::output::{self, Listing, row};
use base::error::{Context, Result};
use base::log;
use files::image::{self, Cache, Listed};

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
    /// Remove images. Sandboxes that were made from them are not harmed
    Remove {
        /// A name or a digest that `image list` shows
        #[arg(value_name = "IMAGE", required = true)]
        images: Vec<String>,
    },
    /// Remove those that no sandbox uses, and list them
    Prune(Listing),
}

pub fn run(command: Command) -> Result<u8> {
    match command {
        Command::Pull { reference } => pull(&reference),
        Command::List(args) => print(Cache::open()?.list()?, args),
        Command::Remove { images } => remove(&images),
        Command::Prune(args) => print(Cache::open()?.prune()?, args),
    }
}

fn pull(reference: &str) -> Result<u8> {
    let line = super::arguments::parse::<super::Cli>().0.ok();
    let global = line.context("read the global options")?.global;
    let policy = global.usual_runtime()?.policy()?;
    let image = image::pull(reference, policy.node.registries.as_deref())?;
    let digits = image.folder.file_name().unwrap_or_default().display();
    output::line(&format!("sha256:{digits}")).map(|()| 0)
}

/// One that fails does not keep the others.
fn remove(images: &[String]) -> Result<u8> {
    let cache = Cache::open()?;
    let failures = images.iter().filter_map(|it| cache.remove(it).err());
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
