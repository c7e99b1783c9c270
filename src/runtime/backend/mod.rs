//! What runs a workload: the host's kernel, gVisor or a microVM, behind one interface.
//!
//! A backend carries out a plan and decides nothing: what it can't do is in `policy::abilities`. Every
//! workload ends up in `confine`. A guest is taken to be hostile, and never gets a caller's descriptor.

pub mod confine;
pub mod console;
mod guest;
pub mod jail;
pub mod microvm;
pub mod monitor;
pub mod native;
pub mod protocol;
pub mod runsc;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;

use nix::unistd::Pid;

use crate::plan::{Plan, ProcessPlan};
use crate::store::{Container, Record};
use base::error::{Error, Result};
use base::gate::Gate;
use base::process::{Channel, Child};
use bundle::{Resources, Spec};
use linux::enforce::cgroup::{Cgroup, Stats};
use linux::enforce::namespaces::Handle;
use linux::network::native::PendingNamespace;
use policy::{BackendKind, Confined, Decision, Tier};

/// Why an exec gets no process.
pub const AT_CAP: &str = "the container has as many processes and threads as its cap allows";

/// The descriptors that a new process gets.
#[derive(Debug, Default)]
pub struct Io {
    /// What replaces each of the caller's standard streams.
    pub stdio: [Option<OwnedFd>; 3],
    /// How many of the caller's descriptors, from 3 on, it keeps.
    pub preserved: u32,
    /// More descriptors, which get the numbers after those.
    pub extra: Vec<OwnedFd>,
    /// For a guest whose standard input and output are a link: where its monitor takes sessions.
    pub link: Option<UnixListener>,
    /// The new network namespace that the plan asks for, if it was begun early.
    pub network: Option<PendingNamespace>,
    pub spare: Option<Spare>,
    /// Whether its terminal's output goes on to the caller's streams.
    pub is_in_foreground: bool,
}

/// A guest that is booted already, and that nobody else can take any more.
#[derive(Debug)]
pub struct Spare {
    /// The guest ends with it.
    pub connection: Channel,
    /// Where its processes still are.
    pub cgroup: Cgroup,
}

impl Io {
    /// For [`base::process::Given`].
    fn streams(stdio: &[Option<OwnedFd>; 3]) -> [Option<BorrowedFd<'_>>; 3] {
        stdio.each_ref().map(|it| it.as_ref().map(AsFd::as_fd))
    }
}

/// A process that stands for the workload. It is a child of the caller, takes the workload's
/// signals and exits with its status.
#[derive(Debug)]
pub struct Spawned {
    pub child: Child,
    /// The master of its terminal, if it has one.
    pub terminal: Option<OwnedFd>,
    /// Those that an ordinary user needs to filter its network, and can't open while it waits at its gate.
    pub namespaces: Vec<Handle>,
    /// Whether its network got its local rule while the process was being made.
    pub has_local_rule: bool,
}

impl Spawned {
    fn new((child, terminal): (Child, Option<OwnedFd>)) -> Self {
        Self {
            child,
            terminal,
            namespaces: Vec::new(),
            has_local_rule: false,
        }
    }
}

/// One more process for a container, already confined by the policy.
#[derive(Clone, Copy)]
pub struct Exec<'a> {
    /// The container, with this process in the place of its first.
    pub confined: &'a Confined,
    pub plan: &'a ProcessPlan,
    /// The values of `exec --cgroup`.
    pub cgroups: &'a [String],
}

/// The methods that have a default act on the container's cgroup on the host.
pub trait Backend {
    /// Refuses if this node can't run the backend. It changes nothing.
    fn check(&self, _decision: &Decision) -> Result<()> {
        Ok(())
    }

    /// Begins the container's network namespace, if the backend can use one that is made ahead.
    fn begin_network(&self, _spec: &Spec, _tier: Tier) -> Option<PendingNamespace> {
        None
    }

    /// Makes the cgroup and the process, records that with `set_init`, and runs the create hooks.
    /// The process then waits at the gate. After a failure the caller calls `destroy`.
    fn create(&self, container: &Container, plan: &Plan, io: Io, gate: Gate) -> Result<Spawned>;

    /// Whether a spare guest was booted from a program or an image that has been replaced since.
    fn is_outdated(&self, _spare: &Container) -> bool {
        true
    }

    /// Whether a spare guest of its table can hold the container.
    fn fits(&self, _record: &Record, _spare: &Container) -> bool {
        false
    }

    /// Returns once the process is ready and waiting at the gate.
    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned>;

    /// In a monitor: the backend's side of its workload.
    fn guest<'a>(
        &self,
        _: &'a Container,
        _: monitor::Role<'a>,
    ) -> Result<Box<dyn monitor::Guest + 'a>> {
        Err(Error::new("this backend has no guest"))
    }

    /// Signals the first process, or with `all` every process. It may find none.
    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()>;

    fn pause(&self, container: &Container) -> Result<()> {
        container.record.cgroup.freeze()
    }

    fn resume(&self, container: &Container) -> Result<()> {
        container.record.cgroup.thaw()
    }

    fn is_paused(&self, container: &Container) -> bool {
        container.record.cgroup.is_frozen()
    }

    /// Pids on the host, as `ps --format json` gives them to engines.
    fn processes(&self, container: &Container) -> Result<Vec<Pid>> {
        container.record.cgroup.pids()
    }

    /// Makes all of the changes, or none. The record still has the resources from before them.
    fn update(&self, container: &Container, changes: &Resources) -> Result<()> {
        container.record.cgroup.update(changes, || Ok(()))
    }

    fn stats(&self, container: &Container) -> Result<Stats> {
        container.record.cgroup.stats()
    }

    /// The limits that the container's cgroup on the host should have now.
    fn host_limits(&self, container: &Container) -> Result<Resources> {
        Ok(container.record.spec().linux.resources.limits())
    }

    /// The status of a process in the guest whose memory the host's OOM killer has taken away.
    fn status_after_oom_kill(&self) -> Option<u8> {
        None
    }

    /// The name of the host process that runs a guest's kernel.
    fn guest_program(&self) -> Option<&'static str> {
        None
    }

    /// Removes whatever the backend made outside the cgroup and the state folder, however far
    /// `create` got. The first process is dead by now, and the cgroup is destroyed next.
    fn destroy(&self, container: &Container) -> Result<()>;
}

pub fn of(record: &Record) -> &'static dyn Backend {
    of_kind(record.choice().backend)
}

pub fn of_kind(kind: BackendKind) -> &'static dyn Backend {
    match kind {
        BackendKind::Native => &native::Native,
        BackendKind::Microvm => &microvm::Microvm,
        BackendKind::Runsc => &runsc::Runsc,
    }
}
