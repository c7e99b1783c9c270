//! A stored container: its record, and the facts beside it.

use std::fs::File;
use std::io::Write;

use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};

use super::{Folder, Record, Store, format};
use base::error::{Cause, Context, Result};
use base::mirror::Mirror;
use base::process::{ProcessId, Running};
use linux::hooks::Subject;
use policy::abilities::OWN_LIMITS;
use policy::{Confined, Peer};

pub(super) const RECORD: &str = "state.json";
const INIT: &str = "init.json";
const EXIT_STATUS: &str = "exit-status";

#[derive(Debug)]
pub struct Container {
    pub folder: Folder,
    pub record: Record,
}

impl Folder {
    /// The container's first process or its monitor, as recorded. It may have exited.
    pub fn init(&self) -> Result<Option<ProcessId>> {
        self.process(INIT)
    }

    /// The process that the file `name` records.
    pub fn process(&self, name: &str) -> Result<Option<ProcessId>> {
        // Until its one write has happened the file is empty, and the process has not run.
        let bytes = self.read(name)?.filter(|bytes| !bytes.is_empty());
        let parsed = bytes.map(|bytes| serde_json::from_slice::<format::ProcessId>(&bytes));
        let parsed = parsed.transpose().map(Mirror::back);
        parsed.with_context(|| format!("{} is damaged", self.path().join(name).display()))
    }

    pub fn set_process(&self, name: &str, pid: Pid) -> Result<()> {
        let stored = format::ProcessId::of(&ProcessId::of(pid)?);
        self.write(name, &serde_json::to_vec(&stored)?, 0o600)
    }

    /// The first process or its monitor, while it lives.
    pub fn running(&self) -> Result<Option<Running>> {
        self.init()?.map_or(Ok(None), |init| init.find())
    }

    /// Returns a way to leave the exit status for `delete`, which opens nothing when it is used.
    /// The status is only for the audit log, so a failure loses it and stops nothing.
    pub fn exit_recorder(&self) -> impl FnOnce(u8) + use<> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::openat(self, EXIT_STATUS, flags, Mode::from(0o600));
        |status| drop(file.map(|file| File::from(file).write_all(status.to_string().as_bytes())))
    }

    pub fn exit_status(&self) -> Option<u8> {
        serde_json::from_slice(&self.read(EXIT_STATUS).ok()??).ok()
    }

    pub fn record_bytes(&self) -> Result<Option<Vec<u8>>> {
        self.read(RECORD)
    }
}

impl Container {
    /// `None` if the record is not written yet, or is gone already.
    pub fn load(folder: Folder) -> Result<Option<Self>> {
        Ok(Self::read(folder)?.map(Self::with_binding_limits))
    }

    /// Takes on the current limits of the guest's owner, if those bind it. If the owner is gone, the stored ones stay.
    pub fn with_binding_limits(mut self) -> Self {
        if let Ok(Some(owner)) = self.limiting_owner() {
            let limits = owner.record.resources().binding();
            self.record.confined.follow_guest(limits);
        }
        self
    }

    fn read(folder: Folder) -> Result<Option<Self>> {
        let record = folder
            .record_bytes()?
            .map(|bytes| Record::parse(&bytes))
            .transpose();
        let record =
            record.with_context(|| format!("read {}", folder.path().join(RECORD).display()))?;
        Ok(record.map(|record| Self { folder, record }))
    }

    /// The owner of its guest, if the owner's limits bind this container instead of its own.
    pub fn limiting_owner(&self) -> Result<Option<Self>> {
        let choice = self.record.choice();
        let id = choice.guest_owner.as_ref();
        let Some(id) = id.filter(|_| !choice.backend.can(&OWN_LIMITS)) else {
            return Ok(None);
        };
        let folder = self.store()?.folder(id)?;
        let owner = folder.map_or(Ok(None), Self::read)?;
        // A later container may have taken the id.
        Ok(owner.filter(|owner| owner.record.created <= self.record.created))
    }

    /// Its record as it is now, unless it has been deleted.
    pub fn reload(&self) -> Result<Option<Record>> {
        let bytes = self.folder.record_bytes()?;
        bytes.as_deref().map(Record::parse).transpose()
    }

    /// Call it with the lock held.
    pub fn save(&self) -> Result<()> {
        self.folder.replace(RECORD, &self.record.encode()?)
    }

    /// Makes `change` and stores `confined`, its result. If there is no room for the record, the change is not made.
    pub fn save_after(
        &self,
        confined: Confined,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let record = Record {
            confined,
            ..self.record.clone()
        };
        self.folder.replace_after(RECORD, &record.encode()?, change)
    }

    /// Records the first process, or the monitor. Do it before that process may pass its gate.
    pub fn set_init(&self, pid: Pid) -> Result<()> {
        self.folder.set_process(INIT, pid)?;
        self.record.join_resctrl(pid)
    }

    /// Fails with the words that engines look for if the container has stopped.
    pub fn expect_running(&self) -> Result<Running> {
        Ok(self.folder.running()?.ok_or(Cause::NotRunning(None))?)
    }

    /// The store that it is in.
    pub fn store(&self) -> Result<Store> {
        let root = self.folder.path().parent();
        Store::new(root.context("the state has no root")?)
    }

    /// The container whose guest this one runs in, if it is another's.
    pub fn guest_owner(&self) -> Result<Option<Self>> {
        let owner = self.record.choice().guest_owner.as_deref();
        owner.map(|id| self.store()?.get(id)).transpose()
    }

    pub fn hooks(&self) -> Subject<'_> {
        let spec = self.record.spec();
        Subject {
            id: &self.record.id,
            bundle: &self.record.bundle,
            annotations: &spec.annotations,
            hooks: &spec.hooks,
        }
    }

    pub fn as_peer(&self) -> Peer {
        let choice = self.record.choice();
        Peer {
            id: self.record.id.clone(),
            tier: choice.tier,
            backend: choice.backend,
            guest_owner: choice.guest_owner.clone(),
            sysctls: self.record.spec().linux.sysctl.keys().cloned().collect(),
            lease: self.record.decision().ids.first,
            forbids_set_id: self.record.decision().ids.forbids_set_id,
        }
    }
}
