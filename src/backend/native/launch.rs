//! Makes a container's first process: the runtime's side.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use nix::unistd::{Pid, Uid};
use oci_spec::runtime::ContainerState;

use super::channel::Message;
use super::init;
use super::supervisor::Supervisor;
use crate::backend::{Io, Spawned};
use crate::bundle::NamespaceKind;
use crate::enforce::cgroup::Cgroup;
use crate::enforce::namespaces::Handle;
use crate::enforce::network::{self, Upcoming};
use crate::enforce::rootfs::{Root, Rootfs, Source, open_source, set_idmap};
use crate::error::{Context, Result};
use crate::gate::Gate;
use crate::hooks::{Stage, Subject};
use crate::plan::Plan;

#[derive(Clone, Copy)]
pub enum Placing<'a> {
    /// Make this cgroup, with the plan's resources.
    Make(&'a Cgroup),
    /// Stay in the caller's.
    Inherit,
}

impl<'a> Placing<'a> {
    pub(super) fn cgroup(self) -> Option<&'a Cgroup> {
        match self {
            Self::Make(cgroup) => Some(cgroup),
            Self::Inherit => None,
        }
    }
}

/// The caller must have no thread but that of `Io::network`, and run from a protected binary.
pub struct Launch<'a> {
    pub plan: &'a Plan,
    pub placing: Placing<'a>,
    /// Without one, no hooks run.
    pub subject: Option<Subject<'a>>,
    /// The name of a new session keyring. Without one it keeps the caller's.
    pub keyring: Option<CString>,
    pub no_pivot: bool,
    pub dies_with_caller: bool,
    /// Whether a failed `execve` goes to the gate. Otherwise it goes to the container's standard
    /// error and ends it with status 255, as under runc.
    pub reports_exec_failure: bool,
    /// Gets the process's pid before any of its requests is served.
    pub on_fork: &'a dyn Fn(Pid) -> Result<()>,
}

impl<'a> Launch<'a> {
    pub fn new(plan: &'a Plan, placing: Placing<'a>) -> Self {
        Self {
            plan,
            placing,
            subject: None,
            keyring: None,
            no_pivot: false,
            dies_with_caller: false,
            reports_exec_failure: true,
            on_fork: &|_| Ok(()),
        }
    }

    /// Returns once the process is fully confined and waits at the gate.
    pub fn spawn(&self, mut io: Io, gate: Gate) -> Result<Spawned> {
        let plan = self.plan;
        let mut joined = plan.namespaces.open_joined()?;
        let folder = match self.placing {
            Placing::Make(cgroup) => cgroup.prepare(&plan.resources)?,
            Placing::Inherit => None,
        };
        // From here on there is one thread again.
        joined.extend(io.network.take().and_then(Upcoming::finish));
        let mut flags = CloneFlags::empty();
        flags.set(
            CloneFlags::CLONE_NEWPID,
            !self.forks_twice() && plan.namespaces.creates(NamespaceKind::Pid),
        );
        let supervisor = Supervisor::fork(flags, folder.as_ref().map(AsFd::as_fd), |channel| {
            init::main(self, joined, channel, io, gate)
        })?;

        // Meanwhile the child makes its namespaces and mounts.
        let first = supervisor.pid()?;
        let announce = || match self.forks_twice() {
            true => Ok(()),
            false => (self.on_fork)(first),
        };
        let admit = || {
            self.place(first)
                .and_then(|()| supervisor.channel.answer(None))
        };
        match self.may_run_ahead() {
            true => admit().and_then(|()| announce())?,
            false => announce().and_then(|()| admit())?,
        }
        let subject = self
            .subject
            .map(|subject| (subject, ContainerState::Creating, None));
        supervisor.finish(&plan.process, subject, |message, fd, pid| {
            self.serve(message, fd, pid)
        })
    }

    /// A process is born into its pid and time namespaces, and a new pid namespace belongs to the
    /// user namespace of its maker. Where those need preparing, a first child does that.
    pub(super) fn forks_twice(&self) -> bool {
        let namespaces = &self.plan.namespaces;
        namespaces.has(NamespaceKind::User)
            || namespaces.has(NamespaceKind::Time)
            || namespaces.joins(NamespaceKind::Pid)
    }

    /// Whether the runtime has work to do between the mounts and the change of root.
    pub(super) fn stops_when_mounted(&self) -> bool {
        let has_hooks = |subject: Subject| {
            !subject.hooks.prestart.is_empty() || !subject.hooks.create_runtime.is_empty()
        };
        self.subject.is_some_and(has_hooks) || !self.plan.net_devices.is_empty()
    }

    /// Whether the child may go on before its pid is recorded: a cgroup finds it after a crash, and
    /// it runs no hook that could ask for the pid.
    fn may_run_ahead(&self) -> bool {
        let is_findable = |cgroup: &Cgroup| !cgroup.hierarchies().is_empty();
        let has_hooks = |subject: Subject| !subject.hooks.create_container.is_empty();
        self.placing.cgroup().is_some_and(is_findable) && !self.subject.is_some_and(has_hooks)
    }

    fn place(&self, pid: Pid) -> Result<()> {
        match self.placing {
            Placing::Make(cgroup) => {
                cgroup.apply(pid, &self.plan.resources)?;
                if self.plan.delegates_cgroup {
                    cgroup.delegate(Uid::from_raw(self.plan.process.host_uid))?;
                }
                Ok(())
            }
            Placing::Inherit => Ok(()),
        }
    }

    fn serve(&self, message: Message, fd: Option<OwnedFd>, pid: Pid) -> Result<Option<OwnedFd>> {
        let namespaces = &self.plan.namespaces;
        match message {
            Message::NeedsMappings => {
                if namespaces.creates(NamespaceKind::User) {
                    namespaces.ids.write(pid)?;
                }
                if !namespaces.time_offsets.is_empty() {
                    std::fs::write(
                        format!("/proc/{pid}/timens_offsets"),
                        &namespaces.time_offsets,
                    )
                    .context("set linux.timeOffsets")?;
                }
            }
            Message::Forked(_) => (self.on_fork)(pid)?,
            Message::Open(source) => return self.open(source, pid).map(Some),
            Message::Idmap(index) => {
                let tree = fd.context("the mount to be id-mapped was lost")?;
                let container = Handle::of(pid, NamespaceKind::User)?;
                let rootfs = self.rootfs()?;
                let path = Source::Bind(index).path(rootfs)?;
                set_idmap(rootfs, index, tree.as_fd(), container.as_fd())
                    .with_context(|| format!("make an id-mapped mount of {}", path.display()))?;
            }
            Message::Mounted => {
                network::move_devices(&self.plan.net_devices, pid)?;
                if let Some(subject) = self.subject {
                    subject.run(Stage::Prestart, Some(pid))?;
                    subject.run(Stage::CreateRuntime, Some(pid))?;
                }
            }
            other => return None.with_context(|| format!("unexpected message {other:?}")),
        }
        Ok(None)
    }

    fn rootfs(&self) -> Result<&Rootfs> {
        self.plan
            .rootfs
            .as_ref()
            .context("the plan has no root filesystem")
    }

    fn open(&self, source: Source, pid: Pid) -> Result<OwnedFd> {
        let rootfs = self.rootfs()?;
        let path = source.path(rootfs)?;
        // The child can only mount what lies in its own namespace, where the flags are locked too.
        let root = Root::at(Path::new(&format!("/proc/{pid}/root")))?;
        open_source(Some(root.as_fd()), path, rootfs.strict)
            .with_context(|| format!("open {}", path.display()))
    }
}
