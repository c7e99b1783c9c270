//! The images that a user has.
//!
//! | In `images` | |
//! |---|---|
//! | `DIGEST/` | An image. Whoever uses it holds a shared lock on this folder |
//! | `DIGEST/config.json`, `image.json`, `layers.json` | Its configuration, its [`Facts`] and its [layers](crate::layers) |
//! | `DIGEST/rootfs.erofs` | All its files in one, once gVisor has needed that. It is made under a lock on `image.json` |
//! | `names/HASH` | A [`Name`] |
//! | `engine-ID` | A link to the image that an engine knows by that id |
//! | `draft-*` | One that is being made, or that was removed. It goes once nobody holds a lock on it |
//! | `downloads/` | What a pull has fetched and not yet unpacked |

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::format::{CONFIG, FACTS, Facts, IMAGE_VERSION, NAME_VERSION, Name};
use super::{Contents, Image, canonical, earlier, hex};
use crate::layers::{self, Layers};
use base::error::{Cause, Context, Result, ensure, unless};
use base::input::{self, MIB};
use base::log;
use linux::host;

const DRAFT: &str = "draft-";
const NAMES: &str = "names";
const DOWNLOADS: &str = "downloads";
const PACKED: &str = "rootfs.erofs";
/// The fewest digits of a digest that stand for an image.
const SHORT: usize = 12;

/// A row of `image list`, under the names that its JSON has.
#[derive(Clone, Serialize)]
pub struct Listed {
    version: u32,
    pub digest: String,
    pub name: String,
    pub size: u64,
    pub in_use: bool,
    pub snapshot: bool,
}

impl Image {
    /// Where it is as one file, or would be.
    pub fn packed(&self) -> PathBuf {
        self.folder.join(PACKED)
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", name_of(&self.folder))
    }

    pub fn size(&self) -> Result<u64> {
        Facts::of(&self.folder).map(|it| it.size)
    }

    /// Has `make` fill a file with it, unless that has been done or would take more than half of the disk's room.
    /// `make` gets the file's path, and the most that it may write.
    pub fn pack(&self, make: impl FnOnce(&Path, u64) -> Result<()>) -> Result<()> {
        let (packed, draft) = (self.packed(), self.packed().with_extension("new"));
        if packed.exists() {
            return Ok(());
        }
        let turn = File::open(self.folder.join(FACTS))?;
        retry_on_intr(|| flock(&turn, FlockOperation::LockExclusive))?;
        let most = host::room(&turn)? / 2;
        if packed.exists() || self.size()? > most {
            return Ok(());
        }
        let file = File::create(&draft)?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        let made = make(&draft, most).and_then(|()| Ok(file.sync_all()?));
        made.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(fs::rename(draft, packed)?)
    }
}

pub struct Cache {
    pub(super) folder: PathBuf,
    pub(super) layers: Layers,
}

/// An image that is being made. It keeps the layers that it lists.
pub(super) struct Draft {
    pub folder: PathBuf,
    lock: File,
}

fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|it| it.to_str())
        .unwrap_or_default()
}

/// `None` if somebody uses the folder, or it is gone.
fn lock_alone(folder: &Path) -> Option<File> {
    let lock = File::open(folder).ok()?;
    flock(&lock, FlockOperation::NonBlockingLockExclusive)
        .ok()
        .map(|()| lock)
}

impl Cache {
    pub fn open() -> Result<Self> {
        let (folder, layers) = (layers::own_folder("images")?, Layers::open()?);
        earlier::move_users_images(&folder);
        Ok(Self { folder, layers })
    }

    /// Where a pull keeps what it may need again. `prune` removes each entry on which nobody holds a lock.
    pub fn downloads(&self) -> Result<PathBuf> {
        layers::own_folder(&format!("images/{DOWNLOADS}"))
    }

    /// `entry` is a digest or a link.
    pub(super) fn find(&self, entry: &str) -> Result<Option<Image>> {
        let Some(folder) = unless(&[libc::ENOENT], self.folder.join(entry).canonicalize())? else {
            return Ok(None);
        };
        let Some(lock) = unless(&[libc::ENOENT], File::open(&folder))? else {
            return Ok(None);
        };
        retry_on_intr(|| flock(&lock, FlockOperation::LockShared))?;
        // It may have been removed meanwhile, and even unpacked again.
        let _held = self.layers.hold()?;
        let now = rustix::fs::stat(&folder).map(|it| it.st_ino);
        if now != Ok(rustix::fs::fstat(&lock)?.st_ino) {
            return Ok(None);
        }
        let facts = Facts::of(&folder)?;
        if facts.version < IMAGE_VERSION {
            earlier::make_layer(&folder, &self.layers)
                .context("move it to this release's format")?;
        }
        let config = unless(
            &[libc::ENOENT],
            input::read_path(&folder.join(CONFIG), 4 * MIB),
        )?;
        let contents = Contents {
            layers: layers::listed_by(&folder)?,
            config,
            beneath: facts.beneath,
        };
        Ok(Some(Image {
            contents,
            folder,
            lock,
        }))
    }

    fn name_file(&self, name: &str) -> Result<PathBuf> {
        let hash = hex(Sha256::new_with_prefix(canonical(name)?));
        Ok(self.folder.join(NAMES).join(hash))
    }

    /// The image that a pull or a snapshot has given this name.
    pub fn named(&self, name: &str) -> Result<Option<Image>> {
        let found = unless(&[libc::ENOENT], Name::at(&self.name_file(name)?))?;
        found.map_or(Ok(None), |it| self.find(&it.image))
    }

    /// Whoever gives a name, or removes something for the lack of one, holds this. Also returns the folder.
    fn lock_names() -> Result<(PathBuf, File)> {
        let names = layers::own_folder(&format!("images/{NAMES}"))?;
        let lock = File::open(&names)?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        Ok((names, lock))
    }

    /// An image that had the name before keeps its files until it is pruned.
    pub fn give_name(&self, image: &Image, name: &str) -> Result<()> {
        let (file, (names, _turn)) = (self.name_file(name)?, Self::lock_names()?);
        let stored = Name {
            version: NAME_VERSION,
            name: name.into(),
            image: name_of(&image.folder).into(),
        };
        layers::write_durably(&names, name_of(&file), &serde_json::to_vec(&stored)?)
    }

    pub(super) fn link(&self, image: &Image, link: &str) -> Result<()> {
        let linked = symlink(name_of(&image.folder), self.folder.join(link));
        unless(&[libc::EEXIST], linked).map(drop)
    }

    fn new_draft(&self) -> Result<PathBuf> {
        Ok(self.folder.join(format!("{DRAFT}{}", layers::new_id()?)))
    }

    pub(super) fn draft(&self) -> Result<Draft> {
        loop {
            let folder = self.new_draft()?;
            fs::create_dir(&folder).with_context(|| format!("make {}", folder.display()))?;
            // Until it is locked, another command may take it for abandoned.
            if let Some(lock) = lock_alone(&folder).filter(|_| folder.exists()) {
                return Ok(Draft { folder, lock });
            }
        }
    }

    /// Call it once the draft lists its layers. If the cache has that digest already, the draft is dropped.
    pub(super) fn publish(
        &self,
        draft: Draft,
        facts: &Facts,
        config: Option<&[u8]>,
    ) -> Result<Image> {
        config.map_or(Ok(()), |it| {
            layers::write_durably(&draft.folder, CONFIG, it)
        })?;
        layers::write_durably(&draft.folder, FACTS, &serde_json::to_vec(facts)?)?;
        let (held, digest) = (
            self.layers.hold()?,
            facts.digest.trim_start_matches("sha256:"),
        );
        let renamed = fs::rename(&draft.folder, self.folder.join(digest));
        if unless(&[libc::ENOTEMPTY, libc::EEXIST], renamed)?.is_none() {
            fs::remove_dir_all(&draft.folder)?;
        }
        flock(&draft.lock, FlockOperation::LockShared)?;
        drop(held);
        File::open(&self.folder)?.sync_all()?;
        self.find(digest)?.context("it was removed at once")
    }

    /// Stores a snapshot, whose layers exist and have an owner meanwhile.
    pub fn add(&self, name: &str, contents: &Contents, size: u64) -> Result<Image> {
        let draft = self.draft()?;
        self.layers.list_for(&draft.folder, &contents.layers)?;
        let digest = hex(Sha256::new_with_prefix(serde_json::to_vec(&(
            contents, name,
        ))?));
        let facts = Facts {
            version: IMAGE_VERSION,
            digest: format!("sha256:{digest}"),
            name: name.into(),
            size,
            is_snapshot: true,
            beneath: contents.beneath.clone(),
        };
        let image = self.publish(draft, &facts, contents.config.as_deref().map(str::as_bytes))?;
        self.give_name(&image, name).map(|()| image)
    }

    fn names(&self) -> Result<Vec<(PathBuf, Name)>> {
        let files = unless(&[libc::ENOENT], input::list(self.folder.join(NAMES)))?;
        let files = files
            .into_iter()
            .flatten()
            .filter(|it| it.extension().is_none());
        let read = |file: PathBuf| {
            unless(&[libc::ENOENT], Name::at(&file)).map(|it| it.map(|it| (file, it)))
        };
        files.map(read).filter_map(Result::transpose).collect()
    }

    /// A row for each name of each image. One that has no name of its own shows the one that it came by.
    fn rows(&self) -> Result<Vec<(PathBuf, Listed, bool)>> {
        let (mut folders, names) = (input::list(&self.folder)?, self.names()?);
        folders.retain(|it| name_of(it).len() == 64);
        folders.sort();
        let mut rows = Vec::new();
        for folder in folders {
            let facts = unless(&[libc::ENOENT], Facts::of(&folder)).map_err(log::warn);
            let Ok(Some(facts)) = facts else { continue };
            let listed = Listed {
                version: 1,
                digest: facts.digest,
                name: facts.name,
                size: facts.size + folder.join(PACKED).metadata().map_or(0, |it| it.len()),
                in_use: lock_alone(&folder).is_none(),
                snapshot: facts.is_snapshot,
            };
            let before = rows.len();
            for (_, it) in names.iter().filter(|(_, it)| it.image == name_of(&folder)) {
                let name = it.name.clone();
                rows.push((
                    folder.clone(),
                    Listed {
                        name,
                        ..listed.clone()
                    },
                    true,
                ));
            }
            if rows.len() == before {
                let has_lost_name =
                    listed.snapshot || names.iter().any(|(_, it)| it.name == listed.name);
                let name = if has_lost_name {
                    "-".into()
                } else {
                    listed.name.clone()
                };
                rows.push((folder, Listed { name, ..listed }, false));
            }
        }
        Ok(rows)
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        self.tidy(false).unwrap_or_else(log::warn);
        Ok(self.rows()?.into_iter().map(|it| it.1).collect())
    }

    /// The folder of the one image that `image list` shows with this name, or with a digest that starts so.
    fn folder_of(&self, reference: &str) -> Result<PathBuf> {
        let digits = reference.trim_start_matches("sha256:");
        let fits = |(folder, it, _): &(PathBuf, Listed, bool)| {
            it.name == reference || digits.len() >= SHORT && name_of(folder).starts_with(digits)
        };
        let mut found = Vec::from_iter(self.rows()?.into_iter().filter(fits).map(|it| it.0));
        found.dedup();
        ensure!(
            found.len() < 2,
            "{} images are called {reference:?}. Give a digest",
            found.len()
        );
        let missing = format!("there is no image {reference:?}. `stockade image list` shows them");
        Ok(found.pop().ok_or(Cause::NotFound(missing))?)
    }

    /// An image that is in the cache, by a name or a digest.
    pub fn get(&self, reference: &str) -> Result<Image> {
        if let Ok(Some(image)) = self.named(reference) {
            return Ok(image);
        }
        let found = self.find(name_of(&self.folder_of(reference)?))?;
        found.context("it has just been removed")
    }

    /// Removes a name, and with its last name an image. A digest removes the image under all of its names.
    pub fn remove(&self, reference: &str) -> Result<()> {
        let (names, file) = (self.names()?, self.name_file(reference).ok());
        let folder = match names.iter().find(|it| Some(&it.0) == file.as_ref()) {
            Some((file, own)) if names.iter().filter(|it| it.1.image == own.image).count() > 1 => {
                return Ok(fs::remove_file(file)?);
            }
            Some((_, own)) => self.folder.join(&own.image),
            None => self.folder_of(reference)?,
        };
        self.discard(&folder).and_then(|()| self.tidy(true))
    }

    fn discard(&self, image: &Path) -> Result<()> {
        // Whoever is reading the image, or collecting layers, sees it whole under one of its two names.
        let _alone = self.layers.hold_alone()?;
        unless(&[libc::ENOENT], fs::rename(image, self.new_draft()?))?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }

    /// Removes those that are not in use, and returns them. A snapshot is somebody's work, and stays while it has a name.
    pub fn prune(&self) -> Result<Vec<Listed>> {
        let (mut removed, turn) = (Vec::new(), Self::lock_names()?);
        for (folder, listed, has_name) in self.rows()? {
            if !(listed.in_use || listed.snapshot && has_name) {
                self.discard(&folder)?;
                removed.push(listed);
            }
        }
        drop(turn);
        for entry in input::list(self.downloads()?)? {
            if let Some(_lock) = lock_alone(&entry) {
                fs::remove_file(&entry).or_else(|_| fs::remove_dir_all(&entry))?;
            }
        }
        self.tidy(true).map(|()| removed)
    }

    /// Removes what was removed or abandoned and is no longer in use. `has_changed` is whether this command has left any.
    pub fn tidy(&self, mut has_changed: bool) -> Result<()> {
        for entry in input::list(&self.folder)? {
            // Release 0.1 unpacked in `partial`, under a lock on the cache.
            let guard = if name_of(&entry) == "partial" {
                &self.folder
            } else {
                &entry
            };
            if name_of(&entry).starts_with(DRAFT) || *guard != entry {
                let Some(_lock) = lock_alone(guard) else {
                    continue;
                };
                layers::remove_tree(&entry)?;
                has_changed = true;
            } else if has_changed && entry.is_symlink() && !entry.exists() {
                unless(&[libc::ENOENT], fs::remove_file(entry))?;
            }
        }
        if !has_changed {
            return Ok(());
        }
        let turn = Self::lock_names()?;
        for (file, name) in self.names()? {
            if !self.folder.join(name.image).exists() {
                unless(&[libc::ENOENT], fs::remove_file(file))?;
            }
        }
        drop(turn);
        self.layers.collect()
    }
}
