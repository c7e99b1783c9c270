//! A running sandbox's folder, `ID@sandbox`, beside its container's. Its parent holds the lock on it.
//!
//! | File | Holds |
//! |---|---|
//! | `sandbox.json` | Its [`Description`], once it is ready |
//! | `supervisor.sock` | Where its supervisor takes a [`Call`] |
//! | `mounts/` | Its root, in its parent's mount namespace |
//!
//! What outlasts its processes is [kept](crate::kept) elsewhere.

use std::ffi::OsString;
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::format::{self, Description, Port, SANDBOX_VERSION};
use crate::kept::{self, KIND, Kept};
use base::error::{Context, Result, ensure, unless};
use base::log;
use base::process::{Channel, Ending};
use runtime::audit::{Entry, Event};
use runtime::container;
use runtime::store::{Folder, Record, Store};

pub const SOCKET: &str = "supervisor.sock";
const MOUNTS: &str = "mounts";
const DESCRIPTION: &str = "sandbox.json";

pub const DIED: &str = "the sandbox has stopped";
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
    Claim(Box<Description>),
    /// Its init has outlived the OOM kills so far.
    Survived,
    /// Its init does not answer.
    Restart,
    /// With the status of its one command, for the audit log.
    Delete(Option<u8>),
    /// Answered only if its files can't be saved, and it therefore goes on.
    Stop,
    /// Answered with `Published`.
    Publish(Port),
    /// Has the folder `owner` list layers that hold its files as they are now. It is answered. `is_at_rest` is what its
    /// init has said since the caller's `Use`.
    Save { owner: OsString, is_at_rest: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Done(Result<()>),
    Published(Port),
    /// Why the container has ended. The supervisor then hangs up.
    Ended(Ending),
}

pub struct Home {
    pub store: Store,
    pub id: String,
    pub folder: Folder,
}

/// A home whose lock is held. Dropping it removes the container and the folder.
pub struct Made(Home);

impl Deref for Made {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.0
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        self.unmount().unwrap_or_else(log::warn);
        self.remove().unwrap_or_else(log::warn);
    }
}

impl Home {
    pub(crate) fn make(store: &Store, id: &str) -> Result<Made> {
        let folder = store.make_side_folder(id, KIND)?;
        Ok(Made(Self::at(
            store,
            id,
            folder.ok_or_else(|| kept::taken(id))?,
        )))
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
        Self::find(store, name)?.ok_or_else(|| kept::missing(name))
    }

    /// Where its root is to be mounted.
    pub(crate) fn mounts(&self) -> Result<PathBuf> {
        Ok(self.folder.path().canonicalize()?.join(MOUNTS))
    }

    /// Takes its root out of every mount namespace, also those that were copied from this one.
    pub(crate) fn unmount(&self) -> Result<()> {
        let mounts = self.folder.path().join(MOUNTS);
        // If nothing is mounted there, the removal succeeds all the same.
        let _ = rustix::mount::unmount(&mounts, UnmountFlags::DETACH);
        unless(&[libc::ENOENT], fs::remove_dir(mounts))
            .map(drop)
            .context("unmount the sandbox's root")
    }

    /// The folder for its jobs' output.
    pub fn jobs(store: &Store, name: &str) -> Result<PathBuf> {
        let folder = match Kept::find(store, name)?.filter(Kept::is_stored) {
            Some(kept) => kept.path().join("jobs"),
            None => Self::get(store, name)?.folder.path().join("jobs"),
        };
        unless(&[libc::EEXIST], fs::create_dir(&folder)).map(|_| folder)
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

    /// Connects to its supervisor, and makes the first call.
    pub(crate) fn call(&self, call: &Call) -> Result<Channel> {
        let supervisor = Channel::connect(&self.folder.path().join(SOCKET))?;
        let supervisor = supervisor.bounded(usize::MAX, crate::PATIENCE)?;
        supervisor.send(call).map(|()| supervisor)
    }

    /// Has its supervisor end it. Nothing is left afterwards, unless the supervisor had to be killed.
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
        self.await_end()
    }

    /// Waits until its parent has ended, and removes what that has left.
    pub(crate) fn await_end(&self) -> Result<()> {
        match self.folder.lock()? {
            true => self.remove_abandoned(),
            false => Ok(()),
        }
    }

    /// Removes it if its parent is gone. Returns whether that was so.
    pub(crate) fn clear(&self) -> Result<bool> {
        let is_abandoned = self.folder.take()?;
        is_abandoned
            .then(|| self.remove_abandoned())
            .transpose()
            .map(|_| is_abandoned)
    }

    fn remove_abandoned(&self) -> Result<()> {
        let description = self.description().ok().flatten();
        let is_kept = |it: &Description| {
            Kept::find(&self.store, &it.name).is_ok_and(|it| it.is_some_and(|it| it.is_stored()))
        };
        if let Ok(Some(container)) = self.store.find(&self.id)
            && description.as_ref().is_some_and(is_kept)
        {
            note_stop(
                &container.record,
                "the sandbox's supervisor was killed, so it has stopped",
            );
        }
        self.remove()?;
        let names = [Some(self.id.clone()), description.map(|it| it.name)];
        names
            .iter()
            .flatten()
            .try_for_each(|it| Kept::expire(&self.store, it))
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

pub(crate) fn note_stop(record: &Record, reason: &str) {
    let mut entry = Entry::about(Event::Stop, record);
    entry.reason = Some(reason.into());
    entry.note(record.audit_log.as_deref());
}

/// Removes the containers and the folders of the sandboxes whose parents were killed.
pub fn sweep(store: &Store) {
    container::sweep(store, crate::caller_of);
    for id in store.side_folders(KIND).unwrap_or_default() {
        let clear = || match store.side_folder(&id, KIND)? {
            Some(folder) => Home::at(store, &id, folder).clear().map(drop),
            None => Ok(()),
        };
        clear().unwrap_or_else(log::warn);
    }
}
