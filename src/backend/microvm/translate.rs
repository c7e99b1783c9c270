//! A confined spec, as the guest is to run it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::protocol::Workload;
use super::size;
use crate::bundle::{Hooks, NamespaceKind};
use crate::enforce::namespaces::inode_of;
use crate::error::{Error, Result};
use crate::policy::Confined;
use crate::store::Container;
use crate::store::format::Mirror;

/// The guest has one network, which is the one that its init is in.
const GUEST_NETWORK: &str = "/proc/1/ns/net";

/// The first process. The host's paths in it are still to be replaced by the export.
pub fn first(container: &Container) -> Result<Workload> {
    let record = &container.record;
    let mut workload = workload(&record.id, &record.confined);
    let sandbox = container.guest_owner()?;
    for namespace in &mut workload.spec.linux.namespaces {
        let (kind, path) = (namespace.kind, std::mem::take(&mut namespace.path));
        let is_joined = !path.as_os_str().is_empty();
        match (&sandbox, kind) {
            (None, NamespaceKind::Network) => namespace.path = GUEST_NETWORK.into(),
            (Some(sandbox), NamespaceKind::Network) => {
                let theirs = inode_of(sandbox.expect_running()?.pid, kind);
                if path.metadata().ok().map(|file| file.ino()) != theirs {
                    let why = "runs in a microVM here, which can't have two networks";
                    return Err(Error::refused(
                        record.choice().tier,
                        why,
                        "Leave that out of the bundle.",
                    ));
                }
                namespace.path = GUEST_NETWORK.into();
            }
            (Some(sandbox), _) if is_joined => {
                workload.joins.push((kind, owner_of(&path, sandbox)?))
            }
            // What the host has of any other namespace means nothing to another kernel.
            _ => {}
        }
    }
    Ok(workload)
}

/// One more process. Of the mounts, only where they are matters to it.
pub fn exec(id: &str, confined: &Confined) -> Workload {
    let mut workload = workload(id, confined);
    let spec = &mut workload.spec;
    spec.root.path.clear();
    spec.mounts.iter_mut().for_each(|it| it.source.clear());
    spec.linux
        .namespaces
        .iter_mut()
        .for_each(|it| it.path.clear());
    workload
}

/// What is left out here is applied on the host.
fn workload(id: &str, confined: &Confined) -> Workload {
    let mut spec = confined.spec().clone();
    spec.hooks = Hooks {
        start_container: spec.hooks.start_container,
        ..Hooks::default()
    };
    spec.linux.resources = size::for_guest(&spec.linux.resources);
    spec.linux.cgroups_path.clear();
    spec.linux.intel_rdt = None;

    Workload {
        id: id.into(),
        spec,
        layers: Mirror::of(confined.layers()),
        joins: Vec::new(),
    }
}

/// The container of the VM whose monitor `/proc/PID/ns/KIND` names. Any other way to name the
/// namespace stands for the sandbox's.
fn owner_of(path: &Path, sandbox: &Container) -> Result<String> {
    let pid = path
        .strip_prefix("/proc")
        .ok()
        .and_then(|rest| rest.iter().next()?.to_str()?.parse::<i32>().ok());
    let is_named =
        |container: &Container| container.folder.init().ok().flatten().map(|init| init.pid) == pid;
    if pid.is_none() || is_named(sandbox) {
        return Ok(sandbox.record.id.clone());
    }
    let store = sandbox.store()?;
    let mut containers = store
        .ids()?
        .into_iter()
        .filter_map(|id| store.find(&id).ok().flatten());
    let in_vm = |container: &Container| {
        container.record.choice().guest_owner.as_ref() == Some(&sandbox.record.id)
    };
    let owner = containers.find(|container| in_vm(container) && is_named(container));
    Ok(owner.map_or_else(|| sandbox.record.id.clone(), |owner| owner.record.id))
}
