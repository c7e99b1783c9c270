//! Runs QEMU, virtiofsd or the gateway as a native container of its own, in the caller's cgroup.
//!
//! A jail has new namespaces of every kind but user and time, so no network, and an empty root. It dies with the caller.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::console::Console;
use crate::backend::Io;
use crate::backend::native::Launch;
use crate::plan::Plan;
use base::error::{Context, Result};
use base::gate::Gate;
use base::process::Running;
use bundle::{Mount, Namespace, NamespaceKind, Process, Root, Spec};
use policy::Layers;

/// The user of QEMU and of the gateway. No workload of a confined tier has this id by default.
pub const USER: u32 = 65533;

const SYSTEM: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];

/// The first of `places` that holds a program. Nothing in the caller's environment has a say.
pub fn find_program(places: &[&str]) -> Result<String> {
    let found = places.iter().find(|path| Path::new(path).is_file());
    let missing = || format!("it is at none of {}", places.join(", "));
    found.map(ToString::to_string).with_context(missing)
}

pub fn read_only_bind(source: &Path, destination: &str) -> Mount {
    let options = "rbind,rro,rnosuid,rnodev,rprivate";
    Mount::new(destination, "bind", &source.to_string_lossy(), options)
}

/// The jail of a program that the system has installed. It sees the system's programs and libraries, read-only.
pub fn spec(root: &Path, process: Process) -> Spec {
    let mut spec = bare_spec(root, process);
    let present = SYSTEM.into_iter().filter(|path| Path::new(path).exists());
    spec.mounts
        .extend(present.map(|path| read_only_bind(Path::new(path), path)));
    spec
}

/// A jail with no files. [`run`] makes the empty folder `root`.
pub fn bare_spec(root: &Path, process: Process) -> Spec {
    use NamespaceKind::{Cgroup, Ipc, Network, Pid, Uts};
    let mut spec = Spec {
        root: Root {
            path: root.into(),
            readonly: true,
        },
        process: Some(Process {
            cwd: "/".into(),
            no_new_privileges: true,
            ..process
        }),
        mounts: vec![Mount::of("tmpfs", "/dev", "ro,nosuid,noexec,mode=755")],
        ..Spec::default()
    };

    spec.linux.namespaces = [NamespaceKind::Mount, Pid, Network, Ipc, Uts, Cgroup]
        .map(Namespace::new)
        .into();
    spec
}

/// Returns once the program has been executed. `extra` become its descriptors from 3 on. With a
/// `lease`, it has those ids.
pub fn run(
    spec: &Spec,
    layers: &Layers,
    lease: Option<u32>,
    console: &Console,
    extra: Vec<OwnedFd>,
) -> Result<Running> {
    let stdio = [base::process::null()?, console.writer()?, console.writer()?];
    run_with(spec, layers, lease, stdio, extra)
}

pub fn run_with(
    spec: &Spec,
    layers: &Layers,
    lease: Option<u32>,
    stdio: [OwnedFd; 3],
    extra: Vec<OwnedFd>,
) -> Result<Running> {
    std::fs::create_dir(&spec.root.path).context("make the jail's root")?;
    let plan = Plan {
        lease,
        ..Plan::unjudged(spec, layers)?
    };
    let (gate, starter) = Gate::direct()?;
    let io = Io {
        stdio: stdio.map(Some),
        extra,
        ..Io::default()
    };
    let spawned = Launch::new(&plan, None).spawn(io, gate)?;
    starter.start()?;
    Ok(Running::open(spawned.child.release())?)
}
