//! A confined spec, as the guest is to run it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::protocol::Workload;
use super::size;
use crate::bundle::{Hooks, NamespaceKind, Process, Spec};
use crate::enforce::namespaces::inode_of;
use crate::error::{Error, Result};
use crate::store::{Container, Record, Store};

/// The guest has one network, which is the one that its init is in.
const GUEST_NETWORK: &str = "/proc/1/ns/net";

/// Refuses what can't be carried into a VM, rather than running without it.
pub fn check(record: &Record) -> Result<()> {
    let spec = &record.spec;
    let is_idmapped = |mount: &crate::bundle::Mount| {
        !mount.uid_mappings.is_empty() || mount.has_option("idmap") || mount.has_option("ridmap")
    };
    let obstacles = [
        (
            spec.namespace(NamespaceKind::User).is_some(),
            "a user namespace",
        ),
        (spec.mounts.iter().any(is_idmapped), "an id-mapped mount"),
        (!spec.linux.net_devices.is_empty(), "linux.netDevices"),
        (
            record
                .layers
                .filter
                .as_ref()
                .is_some_and(|filter| filter.listener().is_some()),
            "a seccomp agent",
        ),
    ];
    match obstacles.into_iter().find(|(present, _)| *present) {
        Some((_, what)) => Err(refusal(record, what)),
        None => Ok(()),
    }
}

fn refusal(record: &Record, what: &str) -> Error {
    let cause = format!("runs in a microVM here, which can't have {what}");
    Error::refused(
        record.decision.choice.tier,
        cause,
        "Leave that out of the bundle.",
    )
}

/// The first process. The host's paths in it are still to be replaced by the export.
pub fn first(container: &Container) -> Result<Workload> {
    let record = &container.record;
    let mut workload = workload(record, record.spec.clone());
    let sandbox = container.sandbox()?;
    for namespace in &mut workload.spec.linux.namespaces {
        let (kind, path) = (namespace.kind, std::mem::take(&mut namespace.path));
        let is_joined = !path.as_os_str().is_empty();
        match (&sandbox, kind) {
            (None, NamespaceKind::Network) => namespace.path = GUEST_NETWORK.into(),
            (Some(sandbox), NamespaceKind::Network) => {
                let theirs = inode_of(sandbox.expect_running()?.pid, kind);
                if path.metadata().ok().map(|file| file.ino()) != theirs {
                    return Err(refusal(record, "two networks"));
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
pub fn exec(record: &Record, process: &Process) -> Workload {
    let mut spec = Spec {
        process: Some(process.clone()),
        ..record.spec.clone()
    };
    spec.root.path.clear();
    spec.mounts
        .iter_mut()
        .for_each(|mount| mount.source.clear());
    spec.linux
        .namespaces
        .iter_mut()
        .for_each(|namespace| namespace.path.clear());
    workload(record, spec)
}

fn workload(record: &Record, mut spec: Spec) -> Workload {
    spec.hooks = Hooks {
        start_container: spec.hooks.start_container,
        ..Hooks::default()
    };
    spec.linux.resources = size::for_guest(&spec.linux.resources);
    spec.linux.cgroups_path.clear();
    spec.linux.intel_rdt = None;
    // These name the host's policies, CPUs and memory nodes.
    spec.linux.mount_label.clear();
    spec.linux.memory_policy = None;
    if let Some(process) = &mut spec.process {
        process.apparmor_profile.clear();
        process.selinux_label.clear();
        process.exec_cpu_affinity = None;
    }
    Workload {
        id: record.id.clone(),
        spec,
        layers: record.layers.clone(),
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
    let store = Store::new(sandbox.folder.path().parent().unwrap_or(Path::new("/")))?;
    let mut containers = store
        .ids()?
        .into_iter()
        .filter_map(|id| store.find(&id).ok().flatten());
    let in_vm = |container: &Container| {
        container.record.decision.choice.sandbox.as_ref() == Some(&sandbox.record.id)
    };
    let owner = containers.find(|container| in_vm(container) && is_named(container));
    Ok(owner.map_or_else(|| sandbox.record.id.clone(), |owner| owner.record.id))
}
