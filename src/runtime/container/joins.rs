//! Finds out whose namespaces a bundle joins. Only inodes are believed.

use crate::store::{Container, Store};
use base::error::Result;
use bundle::NamespaceKind::{Ipc, Network, Uts};
use bundle::{NamespaceKind, Spec};
use linux::enforce::namespaces::{Handle, IdMaps, inode_of, own_inode, pid_in, user_of};
use policy::{Joins, Owner};

/// The kernel's first ipc, uts, user, pid and cgroup namespaces have fixed inodes.
const INITIAL_INODES: std::ops::RangeInclusive<u64> = 0xEFFF_FFF8..=0xEFFF_FFFF;

/// Also returns the inode of each, and puts a joined user namespace's real mappings in `spec`.
pub(super) fn gather(store: &Store, spec: &mut Spec) -> Result<(Joins, Vec<(NamespaceKind, u64)>)> {
    let pinned = spec.pinned_pod().map(String::from);
    let pod_id = spec.pod_id().filter(|id| store.path(id).is_ok());
    let named = pod_id.map_or(Ok(None), |id| store.find(id))?;
    let mut joins = Joins::default();
    let mut inodes = Vec::new();
    for namespace in &spec.linux.namespaces {
        let (kind, Some(path)) = (namespace.kind, namespace.joined()) else {
            continue;
        };
        let handle = Handle::open(kind, path)?;
        let inode = handle.inode()?;
        if kind == NamespaceKind::User {
            let IdMaps { uids, gids } = IdMaps::read(&handle)?;
            (spec.linux.uid_mappings, spec.linux.gid_mappings) = (uids, gids);
        }
        // These are the kinds that CRI-O makes for every pod.
        let is_pods = matches!(kind, Ipc | Network | Uts);
        let joined = Joined {
            kind,
            inode,
            pid: pid_in(path),
            pinned: pinned.as_deref().filter(|_| is_pods),
        };
        let owner = joined.owner(store, named.as_ref())?;
        joins.namespaces.insert(kind, owner);
        inodes.push((kind, inode));
    }
    joins.name_pod(named.as_ref().map(Container::as_peer), spec);
    Ok((joins, inodes))
}

/// A namespace that the bundle joins.
struct Joined<'a> {
    kind: NamespaceKind,
    inode: u64,
    /// The process through which the bundle names it, if it does.
    pid: Option<i32>,
    /// The pod that it is said to have been made for. Then nobody else may be in it.
    pinned: Option<&'a str>,
}

impl Joined<'_> {
    fn owner(&self, store: &Store, named: Option<&Container>) -> Result<Owner> {
        let is_hosts = INITIAL_INODES.contains(&self.inode)
            || [own_inode(self.kind)?, inode_of(1, self.kind)].contains(&Some(self.inode));
        // A monitor is in the host's pid namespace, and naming it means the one inside its guest.
        let counts = |container: &Container| -> Result<bool> {
            let Some(init) = container.folder.running()? else {
                return Ok(false);
            };
            let is_monitor =
                container.record.choice().backend.is_guest() && self.pid == Some(init.pid.as_raw());
            let is_of_pod = self.pinned.is_none_or(|pod| {
                container.record.id == pod || container.record.spec().pinned_pod() == Some(pod)
            });
            Ok(inode_of(init.pid, self.kind) == Some(self.inode)
                && (is_monitor || !is_hosts)
                && is_of_pod)
        };
        if let Some(pod) = named
            && counts(pod)?
        {
            return Ok(Owner::Container(pod.as_peer()));
        }
        // Looking through every container is slow, and a network that CNI made belongs to none.
        let matters = Joins::makes_a_pod(self.kind) || self.pid.is_some() || self.pinned.is_some();
        let ids = if matters { store.ids()? } else { Vec::new() };
        let mut owners = Vec::new();
        for id in ids {
            let Some(folder) = store.folder(&id)? else {
                continue;
            };
            let Ok(Some(init)) = folder.init() else {
                continue;
            };
            let is_candidate = match is_hosts {
                true => self.pid == Some(init.pid),
                false => inode_of(init.pid, self.kind) == Some(self.inode),
            };
            if is_candidate
                && let Some(container) = Container::load(folder)?
                && counts(&container)?
            {
                owners.push(container.as_peer());
            }
        }
        let strictest = owners.into_iter().max_by_key(|it| (it.tier, it.backend));
        Ok(match strictest {
            Some(peer) => Owner::Container(peer),
            None if is_hosts => Owner::Host,
            None if self.pinned.is_some() => user_of(self.kind, self.inode)?
                .map_or(Owner::Vacant, |pid| Owner::Stranger(pid.as_raw())),
            None => Owner::Other,
        })
    }
}
