//! The containers that write volumes, whichever state folders they are in.
//!
//! Each has a [`Writer`] in its folder, and then a link to that folder in the registry. A link counts only while
//! its container lives, so a crash blocks nobody, and the next start that meets a dead link removes it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

use super::Folder;
use base::error::{Context, Result, ensure, unless};
use base::input;
use linux::host;
use policy::BackendKind;
use policy::abilities::HOST_LOCKS;

const REGISTRY: &str = "/run/stockade-volumes";
const FILE: &str = "volumes.json";
pub const VERSION: u32 = 1;

/// A link's name starts so. Two containers on the host's kernel need not look at each other.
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
    pub fn overlaps(&self, other: &Self) -> bool {
        let holds = |a: &Place, b: &Place| a.own == b.own || b.above.contains(&a.own);
        let meets = |ours| {
            other
                .places
                .iter()
                .any(|it| holds(ours, it) || holds(it, ours))
        };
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
pub struct Turn(#[expect(dead_code, reason = "it holds the lock")] File);

pub fn take_turn() -> Result<Turn> {
    let registry = registry();
    let lock = || -> Result<Turn> {
        DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&registry)?;
        let folder = File::open(&registry)?;
        rustix::io::retry_on_intr(|| rustix::fs::flock(&folder, FlockOperation::LockExclusive))?;
        Ok(Turn(folder))
    };
    lock().with_context(|| format!("lock {}", registry.display()))
}

/// Those that may share no locks with a container on `backend`, dead or alive. With a turn, it also tidies up.
pub fn registered(backend: BackendKind, turn: Option<&Turn>) -> Result<Vec<(Folder, Writer)>> {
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
        // A later container may have taken the path.
        let folder = unless(&[libc::ENOENT], fs::read_link(&link))?.map(Folder::open);
        let folder = unless(&[libc::ENOTDIR], folder.transpose())?
            .flatten()
            .flatten();
        let folder = folder.filter(|it| link_to(it, kind, &registry).is_ok_and(|it| it == link));
        match (folder.as_ref().map(read).transpose()?.flatten(), folder) {
            (Some(writer), Some(folder)) => found.push((folder, writer)),
            _ if turn.is_some() => drop(fs::remove_file(&link)),
            _ => {}
        }
    }
    Ok(found)
}

fn read(folder: &Folder) -> Result<Option<Writer>> {
    let parse = |bytes: Vec<u8>| -> Result<Writer> {
        let writer: Writer = serde_json::from_slice(&bytes)?;
        ensure!(
            writer.version == VERSION,
            "its format, {}, is not this Stockade's",
            writer.version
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
pub fn enter(folder: &Folder, backend: BackendKind, _turn: &Turn) -> Result<()> {
    let registry = registry();
    let enter = || -> Result<()> {
        let link = link_to(folder, kind_of(backend), &registry)?;
        // A folder that is gone may have had the same inode.
        unless(&[libc::ENOENT], fs::remove_file(&link))?;
        Ok(symlink(folder.path(), link)?)
    };
    enter().with_context(|| format!("record its volumes in {}", registry.display()))
}

/// A link that stays leads nowhere once the folder is gone.
pub fn withdraw(folder: &Folder) {
    let registry = registry();
    for link in [IN_GUEST, ON_HOST]
        .iter()
        .flat_map(|kind| link_to(folder, kind, &registry))
    {
        let _ = fs::remove_file(link);
    }
}

fn kind_of(backend: BackendKind) -> &'static str {
    if backend.can(&HOST_LOCKS) {
        ON_HOST
    } else {
        IN_GUEST
    }
}

fn link_to(folder: &Folder, kind: &str, registry: &Path) -> Result<PathBuf> {
    let stat = rustix::fs::fstat(folder)?;
    Ok(registry.join(format!("{kind}-{}-{}", stat.st_dev, stat.st_ino)))
}
