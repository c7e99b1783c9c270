//! Finds the image that a reference stands for.

use serde::{Deserialize, Serialize};

use super::format::Facts;
use super::source::Source;
pub use super::source::orders;
use super::source::reference::{self, Reference, Registry};
use super::source::remote::Remote;
use super::{Cache, Image, engine};
use base::error::{Cause, Context, Error, Result};

/// `--pull`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Pull {
    Never,
    #[default]
    Missing,
    Always,
}

base::as_they_are! { Pull }

/// No engine's name for an image starts with a slash or a dot, or ends as an archive's does.
pub fn is_path(reference: &str) -> bool {
    reference.starts_with(['/', '.']) || reference.ends_with(".tar")
}

fn parse(name: &str) -> Result<Reference> {
    match is_path(name) {
        true => Err(Error::new("it is a path, and not the name of an image").invalid()),
        false => Reference::parse(name),
    }
}

/// The one spelling under which the cache knows a name: Docker's, with the registry and the tag or the digest.
pub fn canonical(reference: &str) -> Result<String> {
    parse(reference).map(|it| it.to_string())
}

/// `registries` is the policy's key.
pub fn obtain(reference: &str, when: Pull, registries: Option<&[String]>) -> Result<Image> {
    let obtain = || {
        let cache = Cache::open()?;
        if is_path(reference) {
            return cache.of_source(&Source::open(reference.as_ref())?, reference);
        }
        let is_id = reference::is_id(reference);
        if when == Pull::Always && !is_id {
            return fetch(&cache, reference, registries);
        }
        if !is_id && let Some(image) = cache.named(reference)? {
            return Ok(image);
        }
        match engine::find(reference) {
            Ok(found) => cache.of_engine(&found, reference),
            Err(missing) if when == Pull::Missing && !is_id => {
                missing.allow_pull(reference)?;
                fetch(&cache, reference, registries)
            }
            Err(missing) => Err(missing.into()),
        }
    };
    obtain().with_context(|| format!("the image {reference:?}"))
}

/// `image pull`.
pub fn pull(name: &str, registries: Option<&[String]>) -> Result<Image> {
    let pulled = Cache::open().and_then(|cache| fetch(&cache, name, registries));
    pulled.with_context(|| format!("the image {name:?}"))
}

fn fetch(cache: &Cache, name: &str, registries: Option<&[String]>) -> Result<Image> {
    let reference = parse(name)?;
    registries.map_or(Ok(()), |it| admit(&reference.registry, it))?;
    // A snapshot that lost its name would be pruned, and it can't be fetched again.
    if let Some(image) = cache.named(name)?
        && Facts::of(&image.folder)?.is_snapshot
    {
        let taken = "a snapshot has that name. To pull it, remove the snapshot first";
        return Err(Cause::NameTaken(taken.into()).into());
    }
    let remote = Remote::open(&reference, cache.downloads()?)?;
    let image = cache.of_source(&Source::Registry(&remote), name);
    let image = remote.conclude(image)?;
    cache.give_name(&image, name).map(|()| image)
}

fn admit(registry: &Registry, listed: &[String]) -> Result<()> {
    let refusal = |why: String, fix: &str| Cause::Refused {
        why,
        fix: fix.into(),
    };
    let read = |entry: &String| {
        let why = format!("the policy's `registries` has {entry:?}, which is not a registry");
        let fix = "Write a host, with its port if it has one, such as \"example.com:5000\".";
        Registry::parse(entry).ok_or_else(|| refusal(why, fix))
    };
    let allowed: Vec<Registry> = listed.iter().map(read).collect::<Result<_, _>>()?;
    if allowed.contains(registry) {
        return Ok(());
    }
    let why = format!("the policy's `registries` does not list {registry}");
    Err(refusal(
        why,
        "Use an image from a registry that it lists, or add this one.",
    )
    .into())
}
