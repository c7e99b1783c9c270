//! A confined spec, as the guest is to run it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::size;
use crate::backend::protocol::Workload;
use crate::store::Container;
use base::error::{Error, Result};
use base::mirror::Mirror;
use bundle::{Hooks, NamespaceKind};
use linux::enforce::namespaces::{inode_of, pid_in};
use policy::Confined;

/// The guest has one network, which is the one that its init is in.
const GUEST_NETWORK: &str = "/proc/1/ns/net";

/// The first process. The host's paths in it are still to be replaced by the export.
pub fn first(container: &Container) -> Result<Workload> {
    let record = &container.record;
    let mut workload = workload(&record.id, &record.confined);
    let vm_owner = container.guest_owner()?;
    for namespace in &mut workload.spec.linux.namespaces {
        let (kind, path) = (namespace.kind, std::mem::take(&mut namespace.path));
        let is_joined = !path.as_os_str().is_empty();
        match (&vm_owner, kind) {
            (None, NamespaceKind::Network) => namespace.path = GUEST_NETWORK.into(),
            (Some(vm_owner), NamespaceKind::Network) => {
                let theirs = inode_of(vm_owner.expect_running()?.pid, kind);
                if path.metadata().ok().map(|file| file.ino()) != theirs {
                    let why = "runs in a microVM here, which can't have two networks";
                    let fix = "Leave that out of the bundle.";
                    return Err(Error::refused(record.choice().tier, why, fix));
                }
                namespace.path = GUEST_NETWORK.into();
            }
            (Some(vm_owner), _) if is_joined => {
                workload.joins.push((kind, owner_of(&path, vm_owner)?))
            }
            // What the host has of any other namespace means nothing to another kernel.
            _ => {}
        }
    }
    Ok(workload)
}

/// A process that `exec` adds. It needs only the destinations of the mounts.
pub fn exec(id: &str, confined: &Confined) -> Workload {
    let mut workload = workload(id, confined);
    let spec = &mut workload.spec;
    spec.root.path.clear();
    spec.mounts.iter_mut().for_each(|it| it.source.clear());
    for namespace in &mut spec.linux.namespaces {
        namespace.path.clear();
    }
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
        is_merged: false,
    }
}

/// The container of the VM whose monitor `/proc/PID/ns/KIND` names. Any other way to name the
/// namespace stands for that of the VM's owner.
fn owner_of(path: &Path, vm_owner: &Container) -> Result<String> {
    let (pid, id) = (pid_in(path), &vm_owner.record.id);
    let is_named = |it: &Container| it.folder.init().ok().flatten().map(|init| init.pid) == pid;
    if pid.is_none() || is_named(vm_owner) {
        return Ok(id.clone());
    }
    let is_in_vm = |it: &Container| it.record.choice().guest_owner.as_ref() == Some(id);
    let store = vm_owner.store()?;
    let owner = store.containers()?.filter(is_in_vm).find(is_named);
    Ok(owner.map_or_else(|| id.clone(), |owner| owner.record.id))
}
