//! The containers that write volumes, whichever state folders they are in.
//!
//! Each has a [`Writer`] in its folder, and then a link to that folder in the registry. A link counts only while
//! its container lives, so a crash blocks nobody, and the next start that meets a dead link removes it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::{Folder, lock_registry};
use base::error::{Context, Result, ensure, unless};
use base::input;
use linux::host;
use policy::BackendKind;
use policy::abilities::HOST_LOCKS;

const REGISTRY: &str = "/run/stockade-volumes";
const FILE: &str = "volumes.json";
pub const VERSION: u32 = 1;

/// The two ways in which a link's name starts. Two containers on the host's kernel need not look at each other.
const IN_GUEST: &str = "guest";
const ON_HOST: &str = "host";

/// A device and an inode.
pub type Identity = (u64, u64);

/// `volumes.json`.
#[derive(Serialize, Deserialize)]
pub struct Writer {
    pub version: u32,
    pub id: String,
    pub backend: BackendKind,
    /// The state folder of the container that owns its guest, or its own.
    pub guest: PathBuf,
    /// What Kubernetes calls it, and its namespace there.
    pub pod: Option<String>,
    pub namespace: Option<String>,
    /// Its `lockless_volumes` is `"refuse"`.
    pub forbids_sharing: bool,
    pub volumes: Vec<Volume>,
}

#[derive(Serialize, Deserialize)]
pub struct Volume {
    pub path: PathBuf,
    pub places: Vec<Place>,
    /// Its user has said that no lock matters there.
    pub nolock: bool,
}

/// A file or a folder, and each folder that holds it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub own: Identity,
    pub above: Vec<Identity>,
}

impl Volume {
    pub fn is_same(&self, other: &Self) -> bool {
        let top = |it: &Self| it.places.first().map(|place| place.own);
        top(self) == top(other)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let holds = |a: &Place, b: &Place| a.own == b.own || b.above.contains(&a.own);
        let theirs = &other.places;
        let meets = |ours| theirs.iter().any(|it| holds(ours, it) || holds(it, ours));
        self.places.iter().any(meets)
    }
}

/// An ordinary user has their own, beside their usual state folder.
pub fn registry() -> PathBuf {
    let own = host::xdg_folder("XDG_RUNTIME_DIR", Some(".local/state"));
    let own = own.filter(|_| !host::is_nested_root());
    own.map_or(REGISTRY.into(), |it| it.with_file_name("stockade-volumes"))
}

/// While this is held, nobody else enters the registry.
pub struct RegistryLock(#[expect(dead_code, reason = "it holds the lock")] File);

pub fn lock() -> Result<RegistryLock> {
    let registry = registry();
    let lock = || -> Result<RegistryLock> {
        let mut builder = DirBuilder::new();
        builder.mode(0o700).recursive(true).create(&registry)?;
        lock_registry(&registry).map(RegistryLock)
    };
    lock().with_context(|| format!("lock {}", registry.display()))
}

/// The writers that may share no locks with a container on `backend`, dead or alive. With the lock, it also removes
/// the links that lead nowhere.
pub fn registered(
    backend: BackendKind,
    lock: Option<&RegistryLock>,
) -> Result<Vec<(Folder, Writer)>> {
    let registry = registry();
    let links = unless(&[libc::ENOENT], input::list(&registry));
    let links = links.with_context(|| format!("list {}", registry.display()))?;
    let mut found = Vec::new();
    for link in links.into_iter().flatten() {
        let name = link.file_name().unwrap_or_default().to_string_lossy();
        let kind = name.split('-').next().unwrap_or_default();
        if kind == ON_HOST && backend.can(&HOST_LOCKS) {
            continue;
        }
        let folder = behind(&link, kind, &registry)?;
        match (folder.as_ref().map(read).transpose()?.flatten(), folder) {
            (Some(writer), Some(folder)) => found.push((folder, writer)),
            _ if lock.is_some() => drop(fs::remove_file(&link)),
            _ => {}
        }
    }
    Ok(found)
}

/// The state folder that `link` was made for, unless it is gone. A later container may have taken its path.
fn behind(link: &Path, kind: &str, registry: &Path) -> Result<Option<Folder>> {
    let Some(path) = unless(&[libc::ENOENT], fs::read_link(link))? else {
        return Ok(None);
    };
    let folder = unless(&[libc::ENOTDIR], Folder::open(path))?.flatten();
    Ok(folder.filter(|it| link_to(it, kind, registry).is_ok_and(|it| it == link)))
}

fn read(folder: &Folder) -> Result<Option<Writer>> {
    let parse = |bytes: Vec<u8>| -> Result<Writer> {
        let writer: Writer = serde_json::from_slice(&bytes)?;
        let version = writer.version;
        ensure!(
            version == VERSION,
            "its format, {version}, is not this Stockade's"
        );
        Ok(writer)
    };
    match folder.read(FILE)?.map(parse).transpose() {
        Err(_) if !is_alive(folder) => Ok(None),
        read => read.with_context(|| format!("read {}", folder.path().join(FILE).display())),
    }
}

/// Whether it is being made, waits at its gate or runs. The lock is looked at first, since it is given up last.
pub fn is_alive(folder: &Folder) -> bool {
    let is_busy = folder.is_busy();
    match folder.init() {
        Ok(Some(init)) => !matches!(init.find(), Ok(None)),
        _ => is_busy,
    }
}

/// Whether a release with this registry made it.
pub fn is_described(folder: &Folder) -> bool {
    folder.has(FILE)
}

pub fn describe(folder: &Folder, writer: &Writer) -> Result<()> {
    folder.replace(FILE, &serde_json::to_vec(writer)?)
}

/// Call `describe` first.
pub fn enter(folder: &Folder, backend: BackendKind, _lock: &RegistryLock) -> Result<()> {
    let registry = registry();
    let kind = match backend.can(&HOST_LOCKS) {
        true => ON_HOST,
        false => IN_GUEST,
    };
    let enter = || -> Result<()> {
        let link = link_to(folder, kind, &registry)?;
        // A folder that is gone may have had the same inode.
        unless(&[libc::ENOENT], fs::remove_file(&link))?;
        Ok(symlink(folder.path(), link)?)
    };
    enter().with_context(|| format!("record its volumes in {}", registry.display()))
}

/// A link that stays leads nowhere once the folder is gone.
pub fn withdraw(folder: &Folder) {
    let registry = registry();
    for kind in [IN_GUEST, ON_HOST] {
        let _ = link_to(folder, kind, &registry).map(fs::remove_file);
    }
}

fn link_to(folder: &Folder, kind: &str, registry: &Path) -> Result<PathBuf> {
    Ok(registry.join(format!("{kind}-{}", folder.unique_name()?)))
}
