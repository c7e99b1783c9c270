//! What a lasting sandbox keeps while it is stopped: the folder `sandboxes/NAME@HASH` in the caller's data folder,
//! where `HASH` stands for the state folder. Its supervisor holds the lock on it.
//!
//! | File | Holds |
//! |---|---|
//! | `kept.json` | Its [`Stored`]. Without that, the folder lasts only as long as its lock |
//! | `layers.json` | Its [layers](files::layers): the image's, and then those that hold its own earlier changes |
//! | `own-LAYER/` | Its changes to those, in the form of a layer. It is named after the top one |
//! | `jobs/` | Its jobs' output |
//! | `activity` | Nothing. Its time is when the sandbox was last used |
//! | `unsettled` | Nothing. It is there while its disk may hold room that is reserved on the host |
//! | `unsaved` | Nothing. It is there while a guest may hold changes that no layer has |

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::disk;
use crate::format::{self, KEPT_VERSION, Stored};
use base::error::{Cause, Context, Error, Result, ensure, unless};
use base::{input, log};
use files::image::{self, Cache};
use files::layers::{self, DISK, FILES, Layers};
use runtime::store::{Folder, Store};

/// What a state folder calls the folder of a sandbox that runs.
pub const KIND: &str = "sandbox";
const STORED: &str = "kept.json";
const ACTIVITY: &str = "activity";
pub const UNSAVED: &str = "unsaved";
pub const UNSETTLED: &str = "unsettled";
const OWN: &str = "own-";

pub struct Kept {
    pub name: String,
    kind: String,
    pub folder: Folder,
}

/// The folder of all of them, and what ends the names of those of `store`.
fn shelf(store: &Store) -> Result<(Store, String)> {
    // However the state folder is spelled.
    let hash = image::hash(store.real_path(KIND)?.as_os_str().as_encoded_bytes());
    Ok((
        Store::new(&layers::own_folder("sandboxes")?)?,
        hash[..16].into(),
    ))
}

pub fn missing(name: &str) -> Error {
    let hint = "If there was one, `stockade why` says how it ended";
    Cause::NotFound(format!("there is no sandbox {name:?}. {hint}")).into()
}

pub fn taken(name: &str) -> Error {
    Cause::NameTaken(format!("there is a sandbox called {name} already")).into()
}

pub fn is_taken(error: &Error) -> bool {
    matches!(error.cause, Cause::NameTaken(_))
}

impl Kept {
    /// Returns it locked.
    pub fn make(store: &Store, name: &str) -> Result<Self> {
        let (shelf, kind) = shelf(store)?;
        Self::expire(store, name)?;
        let folder = shelf
            .make_side_folder(name, &kind)?
            .ok_or_else(|| taken(name))?;
        Ok(Self {
            name: name.into(),
            kind,
            folder,
        })
    }

    /// One that is no sandbox, and keeps the layers that it lists until it is removed or its maker dies.
    pub fn scratch(store: &Store) -> Result<Self> {
        Self::make(store, &format!("scratch.{}", layers::new_id()?))
    }

    pub fn find(store: &Store, name: &str) -> Result<Option<Self>> {
        let (shelf, kind) = shelf(store)?;
        // The same check as for a running one, so that the error speaks of a sandbox.
        store.side_folder(name, KIND)?;
        let folder = shelf.side_folder(name, &kind)?;
        Ok(folder.map(|folder| Self {
            name: name.into(),
            kind,
            folder,
        }))
    }

    /// Each is opened only when its turn comes.
    pub fn all(store: &Store) -> Result<impl Iterator<Item = Self>> {
        let (shelf, kind) = shelf(store)?;
        let names = shelf.side_folders(&kind)?;
        Ok(names.into_iter().filter_map(move |name| {
            let (folder, kind) = (
                shelf.side_folder(&name, &kind).map_err(log::warn).ok()??,
                kind.clone(),
            );
            Some(Self { name, kind, folder })
        }))
    }

    /// Waits until no supervisor has it.
    pub fn lock(store: &Store, name: &str) -> Result<(Self, Stored)> {
        let missing = || self::missing(name);
        let kept = Self::find(store, name)?.ok_or_else(missing)?;
        let stored = kept.folder.lock()?.then(|| kept.stored()).transpose()?;
        Ok((kept, stored.flatten().ok_or_else(missing)?))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn is_stored(&self) -> bool {
        self.folder.has(STORED)
    }

    pub fn stored(&self) -> Result<Option<Stored>> {
        let parse = |bytes: Vec<u8>| {
            let version = serde_json::from_slice::<serde_json::Value>(&bytes)?["version"].take();
            ensure!(
                version == KEPT_VERSION,
                "its format, {version}, is not this Stockade's. Use the release that made it"
            );
            Ok(serde_json::from_slice(&bytes)?)
        };
        let read = self.folder.read(STORED)?.map(parse).transpose();
        read.with_context(|| format!("read the sandbox {}", self.name))
    }

    /// From now on it outlives its supervisor, and a power cut.
    pub fn store(&self, stored: &Stored) -> Result<()> {
        let is_new = !self.is_stored();
        layers::write_durably(self.path(), STORED, &serde_json::to_vec(stored)?)?;
        self.path().parent().filter(|_| is_new).map_or(Ok(()), sync)
    }

    pub fn forget(&self) -> Result<()> {
        let removed = unless(&[libc::ENOENT], fs::remove_file(self.path().join(STORED)))?;
        removed.map_or(Ok(()), |()| sync(self.path()))
    }

    pub fn rename(&mut self, store: &Store, name: &str) -> Result<()> {
        Self::expire(store, name)?;
        let _held = Layers::open()?.hold()?;
        if !self.folder.rename(&format!("{name}@{}", self.kind))? {
            return Err(taken(name));
        }
        self.name = name.into();
        Ok(())
    }

    pub fn note_use(&self) -> Result<()> {
        Ok(File::create(self.path().join(ACTIVITY))?.set_modified(SystemTime::now())?)
    }

    pub fn idle_time(&self) -> Duration {
        let used = self
            .path()
            .join(ACTIVITY)
            .metadata()
            .and_then(|it| it.modified());
        used.ok()
            .and_then(|it| it.elapsed().ok())
            .unwrap_or_default()
    }

    pub fn is(&self, mark: &str) -> bool {
        self.folder.has(mark)
    }

    pub fn mark(&self, mark: &str, is_so: bool) -> Result<()> {
        match is_so {
            _ if is_so == self.is(mark) => Ok(()),
            true => self.folder.write(mark, b"", 0o600),
            false => Ok(fs::remove_file(self.path().join(mark))?),
        }
    }

    /// Call it with the lock held, and its own files not mounted. `place` is as for [`disk::settle`]. Returns whether it
    /// has any files of its own.
    pub fn settle(&self, place: &Path) -> Result<bool> {
        let own = self.own(&self.layers()?);
        let has_files = !self.is(UNSETTLED) && disk::is_clean(&own) || disk::settle(&own, place)?;
        self.mark(UNSETTLED, false).map(|()| has_files)
    }

    /// Where its changes to these layers are, or would be.
    pub fn own(&self, layers: &[String]) -> PathBuf {
        self.path()
            .join(format!("{OWN}{}", layers.last().map_or("", |it| it)))
    }

    /// Call it with the lock held. It finishes a [`Self::seal`] that was cut short.
    pub fn layers(&self) -> Result<Vec<String>> {
        let listed = layers::listed_by(self.path())?;
        let is_old = |it: &PathBuf| {
            let is_own = it
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(OWN.as_bytes()));
            is_own && *it != self.own(&listed)
        };
        for old in input::list(self.path())?.into_iter().filter(is_old) {
            let (top, below) = listed
                .split_last()
                .context("its list of layers is missing")?;
            ensure!(
                old == self.own(below),
                "its files in {} fit none of its layers",
                old.display()
            );
            let layer = Layers::open()?.folder(top);
            for name in [DISK, FILES] {
                unless(
                    &[libc::ENOENT],
                    fs::rename(old.join(name), layer.join(name)),
                )?;
            }
            sync(&layer)?;
            layers::remove_tree(&old)?;
        }
        Ok(listed)
    }

    /// Like [`Self::settle`], and then makes its own files its top layer, with no copy. Returns its layers.
    pub fn seal(&self, place: &Path) -> Result<Vec<String>> {
        let mut listed = self.layers()?;
        if !self.settle(place)? {
            return Ok(listed);
        }
        let (layers, id) = (Layers::open()?, layers::new_id()?);
        let (draft, held) = (layers.draft()?, layers.hold()?);
        layers.publish(draft, &id)?;
        listed.push(id);
        layers.list_for(self.path(), &listed)?;
        drop(held);
        self.layers()
    }

    /// Call it with the lock held.
    pub fn remove(&self) -> Result<()> {
        self.forget()?;
        let has_layers = layers::listed_by(self.path()).map_or(true, |it| !it.is_empty());
        layers::remove_tree(self.path())?;
        match has_layers {
            true => Cache::open()?.tidy(true),
            false => Ok(()),
        }
    }

    /// Removes the one of this name, if it is stopped and its time is over.
    pub fn expire(store: &Store, name: &str) -> Result<()> {
        Self::find(store, name)?.map_or(Ok(()), |it| it.remove_if(|_| false).map(drop))
    }

    /// Removes it if it is stopped, and its time is over or `is_unwanted` says so. Returns whether `is_unwanted` did.
    pub fn remove_if(&self, is_unwanted: impl Fn(&Stored) -> bool) -> Result<bool> {
        let verdict = || {
            let Some(stored) = self.stored()? else {
                return Ok((true, false));
            };
            let is_over = stored.deadline.is_some_and(|it| it <= SystemTime::now())
                || stored.idle_timeout.is_some_and(|it| it <= self.idle_time())
                || stored.owner.is_some() && format::find(&stored.owner)?.is_none();
            Ok::<_, Error>((is_over, is_unwanted(&stored)))
        };
        // Most stay, and taking their locks would make them look as if they were starting.
        if self.folder.is_busy() || verdict()? == (false, false) || !self.folder.take()? {
            return Ok(false);
        }
        let removed = verdict().and_then(|(is_over, is_unwanted)| match is_over || is_unwanted {
            true => self.remove().map(|()| is_unwanted),
            false => Ok(false),
        });
        self.folder.unlock().and(removed)
    }
}

fn sync(folder: &Path) -> Result<()> {
    Ok(File::open(folder)?.sync_all()?)
}
