//! Finds the containers that write a volume which a new one is to write, and that would share no locks with it.

use std::path::{Path, PathBuf};

use super::writable::{Bind, Mounts};
use crate::audit::Pod;
use crate::backend::runsc;
use crate::store::writers::{self, Volume, Writer};
use crate::store::{Container, Folder, Record, RunOptions, Store, roots};
use base::error::{Error, Result};
use base::log;
use bundle::{ContainerPath, Mount, Spec};
use linux::host;
use policy::abilities::HOST_LOCKS;
use policy::{Choice, Rival, Tier, volumes};

/// An empty file, by which release 0.1 marked each container that has a volume in a guest.
const OWN_LOCKS: &str = "own-locks";

/// The volumes of a container that is yet to be made.
pub(super) struct Volumes {
    mounts: Mounts,
    pub binds: Vec<Bind>,
    /// Its state folder.
    folder: PathBuf,
    writer: Writer,
}

impl Volumes {
    /// `None`, at no cost, if it has none.
    pub fn of(
        store: &Store,
        id: &str,
        spec: &Spec,
        choice: &Choice,
        options: &RunOptions,
    ) -> Result<Option<Self>> {
        if volumes::of(spec).next().is_none() {
            return Ok(None);
        }
        let (mounts, mut binds) = (Mounts::read()?, Vec::new());
        for mount in volumes::of(spec) {
            binds.extend(mounts.examine(mount)?);
        }
        // Only Stockade's own command line makes a workspace, and no bundle can.
        let is_shared = |it: &&Bind| options.workspace.as_ref() != Some(&it.destination);
        let shared = binds.iter().filter(is_shared);
        let folder = store.real_path(id)?;
        let writer = describe(&folder, spec, choice, shared, &options.nolock);
        Ok(Some(Self {
            mounts,
            binds,
            folder,
            writer,
        }))
    }

    /// `explained` is a bundle that is only being looked at. A container that was made from it is no other one.
    pub fn rivals(&self, store: &Store, explained: Option<&Path>) -> Result<Vec<Rival>> {
        if self.writer.volumes.is_empty() {
            return Ok(Vec::new());
        }
        let mut others = writers::registered(self.writer.backend, None)?;
        others.extend(self.of_earlier_release(store)?);
        if let Some(bundle) = explained {
            let record = |folder: &Folder| Record::parse(&folder.record_bytes().ok()??).ok();
            others.retain(|(folder, _)| record(folder).is_none_or(|it| it.bundle != bundle));
        }
        Ok(self.rivals_among(&others))
    }

    /// Looks again and enters the registry in one step, so that of two starts at once only one gets a volume.
    pub fn claim(mut self, container: &Container) -> Result<()> {
        let (folder, record) = (&container.folder, &container.record);
        self.writer.forbids_sharing = record.decision().forbids_sharing();
        for volume in &mut self.writer.volumes {
            volume.nolock |= record.decision().needs_no_locks();
        }
        writers::describe(folder, &self.writer)?;
        if self.writer.volumes.is_empty() {
            return Ok(());
        }
        let (backend, is_confined) = (self.writer.backend, record.choice().tier > Tier::Trusted);
        let claim = || {
            let lock = writers::lock()?;
            if is_confined {
                let others = writers::registered(backend, Some(&lock))?;
                record.confined.admit_beside(&self.rivals_among(&others))?;
            }
            writers::enter(folder, backend, &lock)
        };
        match claim() {
            // It runs wherever runc does, which needs no such folder.
            Err(error) if !is_confined => {
                log::warn(error);
                Ok(())
            }
            claimed => claimed.map_err(Error::unenforceable),
        }
    }

    fn rivals_among(&self, others: &[(Folder, Writer)]) -> Vec<Rival> {
        let ours = &self.writer;
        let mut rivals = Vec::new();
        for (folder, theirs) in others {
            let is_in_same_guest = !ours.backend.can(&HOST_LOCKS) && ours.guest == theirs.guest;
            let are_on_host = ours.backend.can(&HOST_LOCKS) && theirs.backend.can(&HOST_LOCKS);
            // A container that has the new one's id stops it from being made in any case.
            if are_on_host || folder.path() == self.folder {
                continue;
            }
            // A guest sees one folder as one filesystem, however many of its containers bind it.
            let has_one_export = is_in_same_guest && !runsc::is_earlier_guest(&ours.guest);
            let pairs = ours.volumes.iter().flat_map(|own| {
                let is_apart = move |it: &&Volume| !(has_one_export && own.is_same(it));
                let common = theirs.volumes.iter().filter(|it| own.overlaps(it));
                common
                    .filter(is_apart)
                    .map(move |other| (own.nolock && other.nolock, &own.path))
            });
            // A volume for which not both have said `nolock` comes first.
            if let Some((both_say_nolock, path)) = pairs.min().filter(|_| writers::is_alive(folder))
            {
                rivals.push(Rival {
                    path: path.clone(),
                    name: self.name_of(folder, theirs),
                    both_say_nolock,
                    forbids_sharing: theirs.forbids_sharing,
                    is_in_same_guest,
                });
            }
        }
        rivals
    }

    /// What to call the other container in a refusal, which a pod's events show to whoever can see that pod.
    fn name_of(&self, folder: &Folder, other: &Writer) -> String {
        if other.namespace.is_some() && other.namespace != self.writer.namespace {
            return "a container in another Kubernetes namespace".into();
        }
        let mut name = format!("the container {}", other.id);
        name.extend(other.pod.iter().map(|it| format!(" of the pod {it:?}")));
        if let Some(store) = folder.path().parent()
            && Some(store) != self.folder.parent()
        {
            name += &format!(" in {store:?}");
        }
        name
    }

    /// The containers that release 0.1 left running. They are in no registry, so they are looked for in the state
    /// folders that engines use.
    fn of_earlier_release(&self, own: &Store) -> Result<Vec<(Folder, Writer)>> {
        let is_guest = !self.writer.backend.can(&HOST_LOCKS);
        // What can't be read is some other command's to report.
        let load = |store: &Store, id: &str| {
            let may_be_rival = is_guest || store.root().join(id).join(OWN_LOCKS).exists();
            let folder = may_be_rival.then(|| store.folder(id).ok()?)??;
            let is_earlier = !writers::is_described(&folder) && folder.running().ok()?.is_some();
            is_earlier.then(|| Container::load(folder).ok()?)?
        };
        let mut found = Vec::new();
        for store in roots::usual(own) {
            let ids = store.ids().unwrap_or_default();
            for Container { folder, record } in ids.iter().filter_map(|id| load(&store, id)) {
                let (spec, mut binds) = (record.spec(), Vec::new());
                for mount in volumes::of(spec).filter(|it| !was_workspace(&record, it)) {
                    if self.mounts.may_meet(mount.source.as_ref(), &self.binds) {
                        binds.extend(self.mounts.examine(mount)?);
                    }
                }
                let writer = describe(folder.path(), spec, record.choice(), binds.iter(), &[]);
                found.push((folder, writer));
            }
        }
        Ok(found)
    }
}

/// Release 0.1 stored no more of a workspace than its mapping, of which an ordinary user's has none.
fn was_workspace(record: &Record, mount: &Mount) -> bool {
    let indexes = record.decision().ids.views.keys();
    let mut mapped = indexes.flat_map(|&it| record.spec().mounts.get(it));
    record.options.kind.is_sandbox()
        && mount.destination == *"/work"
        && (host::is_rootless() || mapped.any(|it| it.destination == mount.destination))
}

fn describe<'a>(
    folder: &Path,
    spec: &Spec,
    choice: &Choice,
    binds: impl Iterator<Item = &'a Bind>,
    nolock: &[ContainerPath],
) -> Writer {
    let pod = Pod::of(spec);
    let is_annotated = volumes::is_annotated_nolock(spec);
    let volume = |bind: &Bind| Volume {
        path: bind.source.clone(),
        places: bind.places.clone(),
        nolock: is_annotated || nolock.contains(&bind.destination),
    };
    let id = folder.file_name().unwrap_or_default();
    let guest_owner = choice.guest_owner.as_ref();
    let with_data = binds.filter(|it| !it.places.is_empty());
    Writer {
        version: writers::VERSION,
        id: id.to_string_lossy().into(),
        backend: choice.backend,
        guest: guest_owner.map_or(folder.into(), |it| folder.with_file_name(it)),
        pod: pod.as_ref().map(ToString::to_string),
        namespace: pod.and_then(|it| it.namespace),
        forbids_sharing: false,
        volumes: with_data.map(volume).collect(),
    }
}

/// Call it before the container's folder is removed.
pub(super) fn give_back(container: &Container) {
    if volumes::of(container.record.spec()).next().is_some() {
        writers::withdraw(&container.folder);
    }
}
