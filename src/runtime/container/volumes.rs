//! Finds the containers that write a volume which a new one is to write, and that would share no locks with it.

use std::path::{Path, PathBuf};

use super::writable::{self, Bind, Mounts};
use crate::audit::Pod;
use crate::store::writers::{self, Volume, Writer};
use crate::store::{Container, Folder, Record, RunOptions, Store, roots};
use base::error::{Error, Result};
use base::log;
use bundle::{ContainerPath, Mount, Spec};
use linux::host;
use policy::abilities::{HOST_LOCKS, POD_LOCKS};
use policy::{Choice, Lockless, NOLOCK_ANNOTATION, Rival, Rules, Tier};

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
        if writable::volumes(spec).next().is_none() {
            return Ok(None);
        }
        let (mounts, mut binds) = (Mounts::default(), Vec::new());
        for mount in writable::volumes(spec) {
            binds.extend(mounts.examine(mount)?);
        }
        // Only Stockade's own command line makes a workspace, and no bundle can.
        let shared = binds
            .iter()
            .filter(|it| options.workspace.as_ref() != Some(&it.destination));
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
        self.writer.follow(record.decision().rules.as_ref());
        writers::describe(folder, &self.writer)?;
        if self.writer.volumes.is_empty() {
            return Ok(());
        }
        let (backend, is_confined) = (self.writer.backend, record.choice().tier > Tier::Trusted);
        let claim = || {
            let turn = writers::take_turn()?;
            if is_confined {
                let others = writers::registered(backend, Some(&turn))?;
                record.confined.admit_beside(&self.rivals_among(&others))?;
            }
            writers::enter(folder, backend, &turn)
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
            let shares_locks = match is_in_same_guest {
                true => ours.backend.can(&POD_LOCKS),
                false => ours.backend.can(&HOST_LOCKS) && theirs.backend.can(&HOST_LOCKS),
            };
            // One with its own id stops it in any case.
            if shares_locks || folder.path() == self.folder {
                continue;
            }
            let pairs = ours.volumes.iter().flat_map(|own| {
                let common = theirs.volumes.iter().filter(|it| own.overlaps(it));
                common.map(move |other| (own.nolock && other.nolock, &own.path))
            });
            // The one that is least agreed.
            if let Some((is_agreed, path)) = pairs.min().filter(|_| writers::is_alive(folder)) {
                rivals.push(Rival {
                    path: path.clone(),
                    name: self.name_of(folder, theirs),
                    is_agreed,
                    forbids_sharing: theirs.forbids_sharing,
                    is_in_same_guest,
                });
            }
        }
        rivals
    }

    /// A pod's events show it to whoever can see that pod.
    fn name_of(&self, folder: &Folder, other: &Writer) -> String {
        if other.namespace.is_some() && other.namespace != self.writer.namespace {
            return "a container in another Kubernetes namespace".into();
        }
        let pod = other.pod.iter().map(|it| format!(" of the pod {it:?}"));
        let store = folder
            .path()
            .parent()
            .filter(|it| Some(*it) != self.folder.parent());
        let store = store.iter().map(|it| format!(" in {it:?}"));
        format!(
            "the container {}{}",
            other.id,
            String::from_iter(pod.chain(store))
        )
    }

    /// Release 0.1 has no registry, so its containers are looked for in the state folders that engines use.
    fn of_earlier_release(&self, own: &Store) -> Result<Vec<(Folder, Writer)>> {
        let mut found = Vec::new();
        for store in roots::usual(own) {
            // What can't be read is some other command's to report.
            for id in store.ids().unwrap_or_default() {
                if self.writer.backend.can(&HOST_LOCKS)
                    && !store.root().join(&id).join(OWN_LOCKS).exists()
                {
                    continue;
                }
                let folder = store.folder(&id).ok().flatten();
                let folder = folder
                    .filter(|it| !writers::is_described(it) && matches!(it.running(), Ok(Some(_))));
                let Some(Container { folder, record }) =
                    folder.and_then(|it| Container::load(it).ok()?)
                else {
                    continue;
                };
                let mut binds = Vec::new();
                for mount in
                    writable::volumes(record.spec()).filter(|it| !was_workspace(&record, it))
                {
                    for ours in &self.binds {
                        if self.mounts.may_meet(mount.source.as_ref(), ours)? {
                            binds.extend(self.mounts.examine(mount)?);
                            break;
                        }
                    }
                }
                let writer = describe(
                    folder.path(),
                    record.spec(),
                    record.choice(),
                    binds.iter(),
                    &[],
                );
                found.push((folder, writer));
            }
        }
        Ok(found)
    }
}

/// Release 0.1 stored no more of a workspace than its mapping, of which an ordinary user's has none.
fn was_workspace(record: &Record, mount: &Mount) -> bool {
    let mut mapped = record
        .decision()
        .ids
        .views
        .keys()
        .flat_map(|&it| record.spec().mounts.get(it));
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
    let is_annotated = spec.annotation(NOLOCK_ANNOTATION) == Some("true");
    let volume = |bind: &Bind| Volume {
        path: bind.source.clone(),
        places: bind.places.clone(),
        nolock: is_annotated || nolock.contains(&bind.destination),
    };
    Writer {
        version: writers::VERSION,
        id: folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        backend: choice.backend,
        guest: choice
            .guest_owner
            .as_ref()
            .map_or(folder.into(), |it| folder.with_file_name(it)),
        pod: pod.as_ref().map(ToString::to_string),
        namespace: pod.and_then(|it| it.namespace),
        forbids_sharing: false,
        volumes: binds
            .filter(|it| !it.places.is_empty())
            .map(volume)
            .collect(),
    }
}

impl Writer {
    /// The operator's `"allow"` stands for the word of each container in that table.
    fn follow(&mut self, rules: Option<&Rules>) {
        let rule = rules.map(|it| it.lockless_volumes);
        self.forbids_sharing = rule == Some(Lockless::Refuse);
        for volume in &mut self.volumes {
            volume.nolock |= rule == Some(Lockless::Allow);
        }
    }
}

/// Call it before the container's folder is removed.
pub(super) fn give_back(container: &Container) {
    if writable::volumes(container.record.spec()).next().is_some() {
        writers::withdraw(&container.folder);
    }
}
