//! The folders that lie beneath a sandbox's own changes, the lowest first.

use std::fs;
use std::path::{Path, PathBuf};

use crate::disk;
use base::error::{Context, Result};
use files::layers::{self, Layers};

pub struct Stack<'a> {
    place: &'a Path,
    pub lowers: Vec<PathBuf>,
}

impl<'a> Stack<'a> {
    /// Its mounts go beneath `place`, in a mount namespace of this process's own.
    pub fn new(place: &'a Path) -> Result<Self> {
        layers::enter_own_place(place)?;
        Ok(Self {
            place,
            lowers: Vec::new(),
        })
    }

    fn next(&self, kind: &str) -> PathBuf {
        self.place.join(format!("{kind}-{}", self.lowers.len()))
    }

    /// Adds a layer, or a sandbox's own files. Returns whether there were any.
    pub fn add(&mut self, folder: &Path) -> Result<bool> {
        let files = disk::open_layer(folder, &self.next("layer"));
        let files = files.with_context(|| format!("open {}", folder.display()))?;
        Ok(files.map(|it| self.lowers.push(it)).is_some())
    }

    pub fn add_layers(&mut self, ids: &[String]) -> Result<()> {
        for id in ids {
            let folder = Layers::open()?.folder(id);
            let has_files = self.add(&folder)? || folder.join(layers::DISK).exists();
            has_files
                .then_some(())
                .with_context(|| format!("its layer {id} is missing"))?;
        }
        Ok(())
    }

    /// Adds a folder in memory, which `make` has to make.
    pub fn add_made(&mut self, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let folder = self.next("made");
        make(&folder).map(|()| self.lowers.push(folder))
    }

    /// All that it has so far, to be read. A single folder may have whiteouts, which hide nothing.
    pub fn view(&self) -> Result<PathBuf> {
        match &self.lowers[..] {
            [only] => Ok(only.clone()),
            _ => self.merged(),
        }
    }

    /// The same, with no whiteout showing.
    pub fn merged(&self) -> Result<PathBuf> {
        match self.lowers.is_empty() {
            true => Ok(fs::create_dir_all(self.next("view")).map(|()| self.next("view"))?),
            false => layers::overlay(&self.next("view"), &self.lowers, None),
        }
    }
}
