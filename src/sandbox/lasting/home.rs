//! A lasting sandbox's folder, `ID@sandbox`, beside its container's. Its watcher holds the lock on it.
//!
//! | File | Holds |
//! |---|---|
//! | `sandbox.json` | Its [`Description`], once it is ready |
//! | `link.sock` | The relay's socket |
//! | `disk.sock` | The socket of its disk's reserver |
//! | `activity` | A line for each [`Fate`]. A command holds a shared lock on it, and sets its time |
//! | `status` | The status of its one command, for the audit log |
//! | `mounts/` | Its root, in the watcher's mount namespace |

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use base::error::{Context, Error, Result, ensure, unless};
use base::log;
use base::mirror::Mirror;
use base::process::{ProcessId, Running};
use bundle::User;
use runtime::container;
use runtime::store::{Folder, Store, format};

pub const KIND: &str = "sandbox";
pub const LINK: &str = "link.sock";
pub const MOUNTS: &str = "mounts";
pub const STATUS: &str = "status";
const DESCRIPTION: &str = "sandbox.json";

/// Of `sandbox.json`, and of the protocol that its init speaks.
const VERSION: u32 = 1;

/// More than a gateway and a guest take to end.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Port {
    pub host: u16,
    pub sandbox: u16,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub version: u32,
    pub id: String,
    /// Its id, unless a claim has given it another.
    pub name: String,
    pub image: Option<String>,
    pub disk: Option<String>,
    pub idle_timeout: Option<Duration>,
    pub ports: Vec<Port>,
    /// Until it is claimed: its pool, and a digest of the policy that it was made under.
    pub pool: Option<(String, u64)>,
    pub watcher: Option<format::ProcessId>,
    /// It ends with this process.
    pub owner: Option<format::ProcessId>,
    /// What commands get.
    pub user: (u32, u32),
    pub groups: Vec<u32>,
    pub env: Vec<OsString>,
    pub cwd: Option<OsString>,
    /// Whether its init knows the errands `CopyIn` and `CopyOut`. That of 0.1 does not.
    pub streams_copies: bool,
}

impl Description {
    pub fn new(id: &str) -> Self {
        Self {
            version: VERSION,
            id: id.into(),
            name: id.into(),
            streams_copies: true,
            ..Self::default()
        }
    }

    pub(super) fn user(&self) -> User {
        User {
            uid: self.user.0,
            gid: self.user.1,
            additional_gids: self.groups.clone(),
            ..User::default()
        }
    }

    pub fn tie_to(&mut self, owner: nix::unistd::Pid) -> Result<()> {
        self.owner = Some(Mirror::of(&ProcessId::of(owner)?));
        Ok(())
    }
}

pub fn find(process: &Option<format::ProcessId>) -> Result<Option<Running>> {
    let identity = |it: &format::ProcessId| ProcessId {
        pid: it.pid,
        start_time: it.start_time,
        boot: it.boot.clone(),
    };
    process.as_ref().map_or(Ok(None), |it| identity(it).find())
}

/// Why its container ended. After `OutOfMemory` and `Unresponsive` it gets a new one, on the same files.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Deleted,
    Idle,
    Lifetime,
    OutOfMemory,
    Unresponsive,
    /// For one of those two, where its guest held its files.
    Lost,
    Died,
}

pub struct Home {
    pub store: Store,
    pub id: String,
    pub folder: Folder,
}

impl Home {
    /// Returns it locked.
    pub fn make(store: &Store, id: &str) -> Result<Self> {
        let folder = store
            .make_annex(id, KIND)?
            .with_context(|| format!("there is a sandbox called {id} already"))?;
        Ok(Self {
            store: store.clone(),
            id: id.into(),
            folder,
        })
    }

    pub fn find(store: &Store, name: &str) -> Result<Option<Self>> {
        let id = store.behind(name).unwrap_or(name.into());
        Ok(store.annex(&id, KIND)?.map(|folder| Self {
            store: store.clone(),
            id,
            folder,
        }))
    }

    pub fn missing(name: &str) -> Error {
        Error::new(format!(
            "there is no sandbox {name:?}. If there was one, `stockade why` says how it ended"
        ))
    }

    pub fn description(&self) -> Result<Option<Description>> {
        let parse = |bytes: Vec<u8>| {
            let read: Description = serde_json::from_slice(&bytes)?;
            ensure!(
                read.version == VERSION,
                "its format, {}, is not this Stockade's. Use the release that made it",
                read.version
            );
            Ok(read)
        };
        self.folder
            .read(DESCRIPTION)?
            .map(parse)
            .transpose()
            .with_context(|| format!("read the sandbox {}", self.id))
    }

    pub fn describe(&self, description: &Description) -> Result<()> {
        self.folder
            .replace(DESCRIPTION, &serde_json::to_vec(description)?)
    }

    pub fn activity(&self, makes: bool) -> Result<File> {
        Ok(File::options()
            .read(true)
            .append(true)
            .create(makes)
            .mode(0o600)
            .open(self.folder.path().join("activity"))?)
    }

    /// Has its watcher end it. With `waits`, nothing is left afterwards.
    pub fn delete(&self, waits: bool) -> Result<()> {
        if let Some(watcher) = self
            .description()?
            .map_or(Ok(None), |it| find(&it.watcher))?
        {
            watcher.signal(libc::SIGTERM)?;
            if !waits {
                return Ok(());
            }
            if !watcher.exits_within(PATIENCE)? {
                watcher.signal(libc::SIGKILL)?;
            }
        }
        if self.folder.lock()? {
            self.remove()
        } else {
            Ok(())
        }
    }

    /// Call it with the lock held. The folder goes last, so that after a crash the next command knows of the rest.
    pub fn remove(&self) -> Result<()> {
        let is_ours = match self.store.folder(&self.id)? {
            // An engine's container may have had the name first.
            Some(folder) if folder.path().ends_with(&self.id) => match self.store.find(&self.id) {
                Ok(Some(container)) => container.record.options.dies_with_caller,
                found => found.is_ok() && !folder.is_busy(),
            },
            _ => false,
        };
        if is_ours {
            container::delete(&self.store, &self.id, true)?;
        }
        let name = self.description().ok().flatten().map(|it| it.name);
        if let Some(name) = name.filter(|it| self.store.behind(it).as_ref() == Some(&self.id)) {
            unless(&[libc::ENOENT], fs::remove_file(self.store.path(&name)?))?;
        }
        self.folder.remove()
    }
}

/// Removes the sandboxes whose watchers or callers were killed, or did not survive a reboot.
pub fn sweep(store: &Store) {
    container::sweep(store, crate::caller_of);
    for id in store.annexes(KIND).unwrap_or_default() {
        let remove = || match store.annex(&id, KIND)? {
            Some(folder) if folder.take()? => Home {
                store: store.clone(),
                id: id.clone(),
                folder,
            }
            .remove(),
            _ => Ok(()),
        };
        remove().unwrap_or_else(log::warn);
    }
}

/// Those that are ready, with the time when each was last used.
pub fn list(store: &Store) -> Result<Vec<(Description, SystemTime)>> {
    sweep(store);
    let read = |id: &String| -> Result<Option<_>> {
        let Some(home) = Home::find(store, id)? else {
            return Ok(None);
        };
        let used = home
            .activity(false)
            .and_then(|it| Ok(it.metadata()?.modified()?))
            .ok();
        Ok(home.description()?.zip(used))
    };
    Ok(Vec::from_iter(
        store
            .annexes(KIND)?
            .iter()
            .filter_map(|id| read(id).map_err(log::warn).ok()?),
    ))
}
