//! A confined spec, as the guest is to run it.

use std::path::Path;

use crate::backend::protocol::{InGvisor, Workload};
use crate::store::{Container, Record};
use base::error::Result;
use base::mirror::Mirror;
use bundle::{Hooks, NamespaceKind};
use linux::enforce::namespaces::pid_in;
use policy::Confined;

/// The guest has one network, which is the one that its init is in.
const GUEST_NETWORK: &str = "/proc/1/ns/net";

/// The first process. The host's paths in it are still to be replaced by the export.
pub fn first(container: &Container) -> Result<Workload> {
    let record = &container.record;
    let mut workload = workload(record, &record.confined);
    let guest_owner = container.guest_owner()?;
    for namespace in &mut workload.spec.linux.namespaces {
        let (kind, path) = (namespace.kind, std::mem::take(&mut namespace.path));
        let is_joined = !path.as_os_str().is_empty();
        match (&guest_owner, kind) {
            (_, NamespaceKind::Network) => namespace.path = GUEST_NETWORK.into(),
            (Some(guest_owner), _) if is_joined => {
                workload.joins.push((kind, owner_of(&path, guest_owner)?))
            }
            // What the host has of any other namespace means nothing to another kernel.
            _ => {}
        }
    }
    Ok(workload)
}

/// A process that `exec` adds. It needs only the destinations of the mounts.
pub fn exec(record: &Record, confined: &Confined) -> Workload {
    let mut workload = workload(record, confined);
    let spec = &mut workload.spec;
    spec.root.path.clear();
    spec.mounts.iter_mut().for_each(|it| it.source.clear());
    for namespace in &mut spec.linux.namespaces {
        namespace.path.clear();
    }
    workload
}

/// What is left out here is applied on the host.
fn workload(record: &Record, confined: &Confined) -> Workload {
    let mut spec = confined.spec().clone();
    spec.hooks = Hooks {
        start_container: spec.hooks.start_container,
        ..Hooks::default()
    };
    spec.linux.cgroups_path.clear();
    spec.linux.intel_rdt = None;

    Workload {
        id: record.id.clone(),
        spec,
        layers: Mirror::of(confined.layers()),
        joins: Vec::new(),
        is_merged: false,
        has_callers_terminal: false,
        bundle: record.bundle.clone(),
        in_gvisor: InGvisor::default(),
    }
}

/// The container of the guest whose monitor `/proc/PID/ns/KIND` names. Any other way to name the
/// namespace stands for that of the guest's owner.
fn owner_of(path: &Path, guest_owner: &Container) -> Result<String> {
    let (pid, id) = (pid_in(path), &guest_owner.record.id);
    let is_named = |it: &Container| it.folder.init().ok().flatten().map(|init| init.pid) == pid;
    if pid.is_none() || is_named(guest_owner) {
        return Ok(id.clone());
    }
    let is_in_guest = |it: &Container| it.record.choice().guest_owner.as_ref() == Some(id);
    let store = guest_owner.store()?;
    let owner = store.containers()?.filter(is_in_guest).find(is_named);
    Ok(owner.map_or_else(|| id.clone(), |owner| owner.record.id))
}
