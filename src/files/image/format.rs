//! `image.json` and the files in `names`. A later release reads them, so a new field needs a default.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Beneath;
use base::error::{Context, Result, ensure};
use base::input::{self, MIB};

pub const FACTS: &str = "image.json";
pub const CONFIG: &str = "config.json";
/// In version 1 an image has its files in the one folder `rootfs`, and no layers.
pub const IMAGE_VERSION: u32 = 2;
pub const NAME_VERSION: u32 = 1;

/// `image.json`.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub version: u32,
    pub digest: String,
    /// The name or the path that it first came by.
    pub name: String,
    pub size: u64,
    #[serde(default)]
    pub is_snapshot: bool,
    #[serde(default)]
    pub beneath: Option<Beneath>,
}

/// A name that a pull or a snapshot has given to an image.
#[derive(Serialize, Deserialize)]
pub struct Name {
    pub version: u32,
    /// As the user spelled it.
    pub name: String,
    /// The image's folder in the cache.
    pub image: String,
}

fn read<T: serde::de::DeserializeOwned>(
    path: &Path,
    newest: u32,
    version: fn(&T) -> u32,
) -> Result<T> {
    let read = || {
        let value = serde_json::from_str(&input::read_path(path, MIB)?)?;
        let found = version(&value);
        ensure!(
            found <= newest,
            "its format, {found}, is not this Stockade's"
        );
        Ok(value)
    };
    read().with_context(|| format!("read {}", path.display()))
}

impl Facts {
    pub fn of(image: &Path) -> Result<Self> {
        read(&image.join(FACTS), IMAGE_VERSION, |it: &Self| it.version)
    }
}

impl Name {
    pub fn at(path: &Path) -> Result<Self> {
        read(path, NAME_VERSION, |it: &Self| it.version)
    }
}
