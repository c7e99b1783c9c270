//! Finds the image that a reference stands for.

use serde::{Deserialize, Serialize};

use super::source::Source;
use super::{Cache, Image, engine};
use base::error::{Context, Result};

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

/// The one spelling under which the cache knows a name.
pub fn canonical(reference: &str) -> Result<String> {
    Ok(reference.into())
}

/// `registries` is the policy's key.
pub fn obtain(reference: &str, _pull: Pull, _registries: Option<&[String]>) -> Result<Image> {
    let obtain = || match (Cache::open()?, is_path(reference)) {
        (cache, true) => cache.of_source(&Source::open(reference.as_ref())?, reference),
        (cache, false) => match cache.named(reference)? {
            Some(image) => Ok(image),
            None => cache.of_engine(&engine::find(reference)?, reference),
        },
    };
    obtain().with_context(|| format!("the image {reference:?}"))
}
