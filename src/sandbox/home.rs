//! A lasting sandbox's folder, `ID@sandbox`, beside its container's. Its parent holds the lock on it.
//!
//! | File | Holds |
//! |---|---|
//! | `sandbox.json` | Its [`Description`], once it is ready |
//! | `supervisor.sock` | Where its supervisor takes a [`Call`] |
//! | `activity` | Nothing. Its time is when the sandbox was last used |
//! | `mounts/` | Its root, in its parent's mount namespace |

use std::fs::{self, File};
use std::ops::Deref;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::format::{self, Description, Port, SANDBOX_VERSION};
use base::error::{Cause, Context, Error, Result, ensure, unless};
use base::log;
use base::process::{Channel, Ending};
use policy::{BackendKind, Tier};
use runtime::container;
use runtime::store::{Folder, Store};

pub const KIND: &str = "sandbox";
pub const SOCKET: &str = "supervisor.sock";
const MOUNTS: &str = "mounts";
const ACTIVITY: &str = "activity";
const DESCRIPTION: &str = "sandbox.json";

pub const DIED: &str = "the sandbox has ended";
pub const LIFETIME: &str = "the sandbox has reached the policy's max_lifetime";

/// More than a gateway and a guest take to end.
const TO_END: Duration = Duration::from_secs(60);

/// What a command says to a supervisor. A running sandbox keeps its supervisor through an upgrade, so a message
/// may only gain fields that have a default.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Answered once the sandbox takes commands and its disk has room.
    Use,
    /// A claim has given it this description. It is answered.
    Describe(Box<Description>),
    /// Its init has outlived the OOM kills so far.
    Survived,
    /// Its init does not answer.
    Restart,
    /// With the status of its one command, for the audit log.
    Delete(Option<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Done(Result<()>),
    /// Why the container has ended. The supervisor then hangs up.
    Ended(Ending),
}

pub struct Home {
    pub store: Store,
    pub id: String,
    pub folder: Folder,
}

/// A home whose lock is held. Dropping it removes the sandbox.
pub struct Made(Home);

impl Deref for Made {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.0
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        // A mount point can't be removed. The mounts themselves go with the container.
        let _ = rustix::mount::unmount(self.folder.path().join(MOUNTS), UnmountFlags::DETACH);
        self.remove().unwrap_or_else(log::warn);
    }
}

impl Home {
    pub(crate) fn make(store: &Store, id: &str) -> Result<Made> {
        let folder = store.make_side_folder(id, KIND)?;
        let taken = || Cause::NameTaken(format!("there is a sandbox called {id} already"));
        Ok(Made(Self::at(store, id, folder.ok_or_else(taken)?)))
    }

    fn at(store: &Store, id: &str, folder: Folder) -> Self {
        let (store, id) = (store.clone(), id.into());
        Self { store, id, folder }
    }

    pub(crate) fn find(store: &Store, name: &str) -> Result<Option<Self>> {
        let id = store.id_behind(name).unwrap_or(name.into());
        let folder = store.side_folder(&id, KIND)?;
        Ok(folder.map(|it| Self::at(store, &id, it)))
    }

    pub fn get(store: &Store, name: &str) -> Result<Self> {
        Self::find(store, name)?.ok_or_else(|| Self::missing(name))
    }

    pub(crate) fn missing(name: &str) -> Error {
        let hint = "If there was one, `stockade why` says how it ended";
        Cause::NotFound(format!("there is no sandbox {name:?}. {hint}")).into()
    }

    /// Where its root is to be mounted.
    pub(crate) fn mounts(&self) -> Result<PathBuf> {
        Ok(self.folder.path().canonicalize()?.join(MOUNTS))
    }

    /// The folder for its jobs' output.
    pub fn jobs(store: &Store, name: &str) -> Result<PathBuf> {
        let folder = Self::get(store, name)?.folder.path().join("jobs");
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    pub(crate) fn is_described(&self) -> bool {
        self.folder.has(DESCRIPTION)
    }

    pub fn description(&self) -> Result<Option<Description>> {
        let parse = |bytes: Vec<u8>| {
            let read: Description = serde_json::from_slice(&bytes)?;
            let (version, fix) = (read.version, "Use the release that made it");
            let is_known = (1..=SANDBOX_VERSION).contains(&version);
            ensure!(
                is_known,
                "its format, {version}, is not this Stockade's. {fix}"
            );
            Ok(read)
        };
        let read = self.folder.read(DESCRIPTION)?.map(parse).transpose();
        read.with_context(|| format!("read the sandbox {}", self.id))
    }

    pub(crate) fn describe(&self, description: &Description) -> Result<()> {
        let json = serde_json::to_vec(description)?;
        self.folder.replace(DESCRIPTION, &json)
    }

    pub(crate) fn note_use(&self) -> Result<()> {
        Ok(File::create(self.folder.path().join(ACTIVITY))?.set_modified(SystemTime::now())?)
    }

    /// Connects to its supervisor, and makes the first call.
    pub(crate) fn call(&self, call: &Call) -> Result<Channel> {
        let supervisor = Channel::connect(&self.folder.path().join(SOCKET))?;
        let supervisor = supervisor.bounded(usize::MAX, crate::PATIENCE)?;
        supervisor.send(call).map(|()| supervisor)
    }

    /// Has its supervisor end it. Nothing is left afterwards.
    pub fn delete(&self) -> Result<()> {
        let called = self.call(&Call::Delete(None));
        let supervisor = self.description()?.and_then(|it| it.supervisor);
        if let Some(supervisor) = format::find(&supervisor)? {
            if called.is_err() {
                supervisor.signal(libc::SIGTERM)?;
            }
            if !supervisor.exits_within(TO_END)? {
                supervisor.signal(libc::SIGKILL)?;
            }
        }
        match self.folder.lock()? {
            true => self.remove(),
            false => Ok(()),
        }
    }

    /// Call it with the lock held. The folder goes last, so that after a crash the next command knows of the rest.
    fn remove(&self) -> Result<()> {
        let is_ours = match self.store.folder(&self.id)? {
            // An engine's container may have had the name first.
            Some(folder) if folder.path().ends_with(&self.id) => match self.store.find(&self.id) {
                Ok(Some(container)) => container.record.options.kind.is_sandbox(),
                found => found.is_ok() && !folder.is_busy(),
            },
            _ => false,
        };
        if is_ours {
            container::delete(&self.store, &self.id, true)?;
        }
        let name = self.description().ok().flatten().map(|it| it.name);
        if let Some(name) = name.filter(|it| self.store.id_behind(it).as_ref() == Some(&self.id)) {
            unless(&[libc::ENOENT], fs::remove_file(self.store.path(&name)?))?;
        }
        self.folder.remove()
    }
}

/// Removes the sandboxes whose parents were killed, or did not survive a reboot.
pub fn sweep(store: &Store) {
    container::sweep(store, crate::caller_of);
    for id in store.side_folders(KIND).unwrap_or_default() {
        let remove = || match store.side_folder(&id, KIND)? {
            Some(folder) if folder.take()? => Home::at(store, &id, folder).remove(),
            _ => Ok(()),
        };
        remove().unwrap_or_else(log::warn);
    }
}

/// A row of `sandbox list`, under the names that its JSON has.
#[derive(Serialize)]
pub struct Summary {
    version: u32,
    pub name: String,
    id: String,
    pub tier: Tier,
    pub backend: BackendKind,
    pub profile: Option<String>,
    pub image: Option<String>,
    root: Option<String>,
    workdir: String,
    pub idle_seconds: u64,
    idle_timeout_seconds: Option<f64>,
    pub ports: Vec<Port>,
}

/// Those that are ready, and wait in no pool.
pub fn list(store: &Store) -> Result<Vec<Summary>> {
    sweep(store);
    let summarize = |id: &String| Home::find(store, id).map_err(log::warn).ok()??.summary();
    let ids = store.side_folders(KIND)?;
    Ok(ids.iter().filter_map(summarize).collect())
}

impl Home {
    pub fn summary(&self) -> Option<Summary> {
        let description = self.description().map_err(log::warn).ok()?;
        let it = description.filter(|it| it.pool.is_none())?;
        let activity = self.folder.path().join(ACTIVITY).metadata().ok()?;
        let used = activity.modified().ok()?;
        let record = self.store.find(&it.id).ok()??.record;
        let own_folder = record.spec().process.as_ref().map(|it| it.cwd.clone());
        let claimed_folder = it.cwd.map(|it| it.to_string_lossy().into());
        Some(Summary {
            version: 1,
            name: it.name,
            id: it.id,
            tier: record.choice().tier,
            backend: record.choice().backend,
            profile: record.choice().profile.clone(),
            image: it.image,
            root: it.disk,
            workdir: claimed_folder.or(own_folder)?,
            idle_seconds: used.elapsed().unwrap_or_default().as_secs(),
            idle_timeout_seconds: it.idle_timeout.map(|it| it.as_secs_f64()),
            ports: it.ports,
        })
    }
}
