//! The state store: a folder for each container, which holds facts and never a status.
//!
//! | File | Written | Holds |
//! |---|---|---|
//! | `state.json` | before anything else is made | the [`Record`] |
//! | `init.json` | as soon as there is a process | its pid and start time |
//! | `start.fifo`, `report.fifo` | by `create` | the gate |
//! | `exit-status` | by a monitor, or by `run --keep` | the first process's exit status |
//! | `egress.json`, `egress.rules`, `keeper.json`, `hop.json` | with an egress list, or for a guest behind the hop | its place in its network, the filter as it was, the gateway's keeper, and what to give back |
//! | `volumes.json` | before it writes a volume | its [volumes](writers::Writer), for others that would write them |
//! | `lease` | before its ids are leased | the first of them |
//! | `reclaimer.json`, `stand-in.json`, `reclaimed` | with a `max_lifetime` or secrets | its guards, and whether they have ended it |
//! | `link.sock` | for a sandbox | where its init takes sessions |
//! | `spare` | if it has taken a [spare guest](spares) | a link to that one's state folder |
//! | `pod-layers` | before a pod's layers go to its log folder | a link to their file |
//!
//! Changes are made under a lock on the folder. Reading needs none.

mod container;
mod folder;
pub mod format;
pub mod lease;
mod record;
pub mod roots;
pub mod spares;
#[cfg(test)]
#[path = "../../../tests/support/stored.rs"]
mod stored;
pub mod writers;

use std::ffi::OsString;
use std::fs::{self, DirBuilder, DirEntry};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub use container::Container;
pub use folder::Folder;
pub use format::{Kind, Layer, Packed};
pub use record::{Record, RunOptions};

use base::error::{Cause, Context, Error, Result, ensure, unless};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(from = "OsString", into = "OsString")]
pub struct Store {
    root: PathBuf,
}

/// A path need not be text, and a helper is told it all the same.
impl From<OsString> for Store {
    fn from(root: OsString) -> Self {
        Self { root: root.into() }
    }
}

impl From<Store> for OsString {
    fn from(store: Store) -> Self {
        store.root.into()
    }
}

impl Store {
    pub fn new(root: &Path) -> Result<Self> {
        let root =
            std::path::absolute(root).with_context(|| format!("find the state folder {root:?}"))?;
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where the container's folder is, or would be.
    pub fn path(&self, id: &str) -> Result<PathBuf> {
        ensure!(!id.is_empty(), "container id cannot be empty");
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        ensure!(
            id.len() <= 255 && id.chars().all(is_allowed) && id != "." && id != "..",
            "invalid container ID format: {id:?} must be at most 255 letters, digits or _+-."
        );
        Ok(self.root.join(id))
    }

    /// Like `path`, with no symbolic link in it.
    pub fn real_path(&self, id: &str) -> Result<PathBuf> {
        let path = self.path(id)?;
        let resolve = |known: &Path| {
            let rest = path.strip_prefix(known).ok()?;
            Some(known.canonicalize().ok()?.join(rest))
        };
        let real = self.root.ancestors().find_map(resolve);
        real.with_context(|| format!("find the state folder {}", self.root.display()))
    }

    /// Claims an id, and returns its folder locked.
    pub fn reserve(&self, id: &str) -> Result<Folder> {
        let path = self.path(id)?;
        let made = make_folder(&path, false).or_else(|error| match error.kind() {
            ErrorKind::NotFound => {
                make_folder(&self.root, true).and_then(|()| make_folder(&path, false))
            }
            _ => Err(error),
        });
        match made {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(Cause::IdTaken(id.into()).into());
            }
            made => made.with_context(|| format!("make the state folder {}", path.display()))?,
        }
        let lost = || format!("container {id} was deleted while it was being created");
        let folder = Folder::open(path)?.with_context(lost)?;
        // A delete, and then another create, may have got in since the folder was made.
        let is_ours = folder.lock()? && !folder.has(container::RECORD);
        is_ours.then_some(folder).with_context(lost)
    }

    /// A sandbox that was claimed from a pool has a link from its name to its id.
    pub fn folder(&self, id: &str) -> Result<Option<Folder>> {
        match Folder::open(self.path(id)?) {
            Err(error) if error.errno() == Some(libc::ENOTDIR) => match self.id_behind(id) {
                Some(id) => Folder::open(self.path(&id)?),
                None => Err(error),
            },
            opened => opened,
        }
    }

    pub fn id_behind(&self, name: &str) -> Option<String> {
        let target = fs::read_link(self.path(name).ok()?).ok()?;
        target.into_os_string().into_string().ok()
    }

    /// The folder `NAME@KIND`, for a sandbox or a pool. No container can have such an id.
    pub fn side_folder(&self, name: &str, kind: &str) -> Result<Option<Folder>> {
        Folder::open(self.side_path(name, kind)?)
    }

    fn side_path(&self, name: &str, kind: &str) -> Result<PathBuf> {
        if name.len() > 200 || self.path(name).is_err() {
            let rule = "which takes up to 200 letters, digits or _+-.";
            return Err(Error::new(format!("{name:?} is no name for a {kind}, {rule}")).invalid());
        }
        Ok(self.root.join(format!("{name}@{kind}")))
    }

    /// Returns the new folder locked, or `None` if it exists already.
    pub fn make_side_folder(&self, name: &str, kind: &str) -> Result<Option<Folder>> {
        let path = self.side_path(name, kind)?;
        loop {
            let made = make_folder(&self.root, true)
                .and_then(|()| DirBuilder::new().mode(0o700).create(&path));
            let made = unless(&[libc::EEXIST], made)
                .with_context(|| format!("make {}", path.display()))?;
            if made.is_none() {
                return Ok(None);
            }
            // Until it is locked, another command may take it for abandoned, and a third make it anew.
            if let Some(folder) = Folder::open(path.clone())?
                && folder.take()?
                && fs::read_dir(&path)?.next().is_none()
            {
                return Ok(Some(folder));
            }
        }
    }

    /// The names of the side folders of one kind, in order.
    pub fn side_folders(&self, kind: &str) -> Result<Vec<String>> {
        let suffix = format!("@{kind}");
        let name = |folder: &String| folder.strip_suffix(&suffix).map(Into::into);
        Ok(self.folders()?.iter().filter_map(name).collect())
    }

    pub fn find(&self, id: &str) -> Result<Option<Container>> {
        Ok(self.folder(id)?.map(Container::load).transpose()?.flatten())
    }

    pub fn get(&self, id: &str) -> Result<Container> {
        self.find(id)?
            .ok_or_else(|| Cause::NoSuchContainer(id.into()).into())
    }

    /// Like `get`, with the lock held, and the record as it is under the lock.
    pub fn lock(&self, id: &str) -> Result<Container> {
        let locked = match self.folder(id)? {
            Some(folder) if folder.lock()? => Container::load(folder)?,
            _ => None,
        };
        locked.ok_or_else(|| Cause::NoSuchContainer(id.into()).into())
    }

    /// The containers whose records can be read now.
    pub fn containers(&self) -> Result<impl Iterator<Item = Container>> {
        let ids = self.ids()?.into_iter();
        Ok(ids.filter_map(|id| self.find(&id).ok()?))
    }

    /// In order. A root that does not exist has no containers.
    pub fn ids(&self) -> Result<Vec<String>> {
        let mut ids = self.folders()?;
        ids.retain(|id| self.path(id).is_ok());
        Ok(ids)
    }

    fn folders(&self) -> Result<Vec<String>> {
        let entries = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("read {}", self.root.display()))?,
        };
        let is_folder = |entry: &DirEntry| entry.file_type().is_ok_and(|it| it.is_dir());
        let name = |entry: DirEntry| entry.file_name().into_string().ok();
        let mut ids = Vec::from_iter(entries.flatten().filter(is_folder).filter_map(name));
        ids.sort();
        Ok(ids)
    }
}

/// Others may pass through: a user namespace has to reach the files that are mounted from here.
fn make_folder(path: &Path, with_parents: bool) -> std::io::Result<()> {
    DirBuilder::new()
        .mode(0o711)
        .recursive(with_parents)
        .create(path)
}
