//! Makes a container's first process: the runtime's side.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use nix::unistd::{Pid, Uid};
use oci_spec::runtime::ContainerState;

use super::init;
use super::launch::Launch;
use super::need::{Need, hand_to_agent};
use crate::backend::{Io, Spawned};
use base::error::{Context, Error, Result, bail};
use base::gate::Gate;
use base::process::{Given, helpers};
use bundle::NamespaceKind;
use linux::enforce::cgroup::Cgroup;
use linux::enforce::ids::Leased;
use linux::enforce::namespaces::Handle;
use linux::enforce::rootfs::{Mapper, Root, Rootfs, Source, idmapped, open_source};
use linux::hooks::Subject;
use linux::network::local;
use linux::network::native::{PendingNamespace, move_devices};

impl Launch<'_> {
    /// Returns once the process is fully confined and waits at the gate.
    pub fn spawn(&self, mut io: Io, gate: Gate) -> Result<Spawned> {
        let plan = self.plan;
        let mut joined = plan.namespaces.open_joined(&NamespaceKind::ALL)?;
        let folder = self
            .cgroup
            .map_or(Ok(None), |it| it.prepare(&plan.resources))?;
        // From here on there is one thread again.
        let (network, nftables) = io.network.take().and_then(PendingNamespace::finish).unzip();
        joined.extend(network);
        let leased = plan.lease.map(Leased::open).transpose();
        let leased = leased.map_err(Error::unenforceable)?;
        let mapper = Mapper::default();
        let is_pid_1 = !self.forks_twice() && plan.namespaces.creates(NamespaceKind::Pid);
        let stdio = std::mem::take(&mut io.stdio);
        let given = Given {
            streams: Io::streams(&stdio),
            kept: None,
            namespaces: is_pid_1.then_some(CloneFlags::CLONE_NEWPID),
            cgroup: folder.as_ref().map(AsFd::as_fd),
        };
        let starting = helpers::CONTAINER_PROCESS.fork(given, |channel| {
            init::main(self, joined, leased.as_ref(), channel, io, gate)
        })?;
        // Meanwhile the child makes its namespaces and mounts.
        let first = starting.child.pid();
        let announce = || match self.forks_twice() {
            true => Ok(()),
            false => (self.on_fork)(first),
        };
        let admit = || self.place(first).and_then(|()| starting.answer(None));
        match self.may_run_ahead() {
            true => admit().and_then(|()| announce())?,
            false => announce().and_then(|()| admit())?,
        }
        let early_rule = nftables.flatten().zip(self.local_rule);
        if let Some((nftables, rule)) = &early_rule {
            local::load_through(nftables, rule).map_err(Error::unenforceable)?;
        }
        let mut namespaces = Vec::new();
        let (child, terminal) = starting.finish(|need, fd, pid| match (need, fd) {
            (Need::Held(kind), Some(file)) => {
                namespaces.push(Handle::open(kind, base::fd::path(file.as_fd()).as_ref())?);
                Ok(None)
            }
            (Need::Idmap(index), Some(tree)) => {
                let (source, idmap) = idmapped(self.rootfs()?, index)?;
                let needs_own = leased.is_none() && idmap.ids.is_none();
                let own = needs_own.then(|| Handle::of(pid, NamespaceKind::User));
                let own = own.transpose()?;
                let own = own.as_ref().map(AsFd::as_fd);
                let users = leased.as_ref().map(AsFd::as_fd).or(own);
                mapper.apply(idmap, source, tree.as_fd(), users)?;
                Ok(None)
            }
            (need, fd) => self.serve(need, fd, pid),
        })?;
        Ok(Spawned {
            child,
            terminal,
            namespaces,
            has_local_rule: early_rule.is_some(),
        })
    }

    /// Whether the child may go on before its pid is recorded: a cgroup finds it after a crash, and
    /// it runs no hook that could ask for the pid.
    fn may_run_ahead(&self) -> bool {
        let is_findable = |cgroup: &Cgroup| !cgroup.hierarchies.is_empty();
        let has_hooks = |subject: Subject| !subject.hooks.create_container.is_empty();
        self.cgroup.is_some_and(is_findable) && !self.at_gate.subject.is_some_and(has_hooks)
    }

    fn place(&self, pid: Pid) -> Result<()> {
        let Some(cgroup) = self.cgroup else {
            return Ok(());
        };
        cgroup.apply(pid, &self.plan.resources)?;
        if self.plan.delegates_cgroup {
            cgroup.delegate(Uid::from_raw(self.plan.process.host_uid))?;
        }
        Ok(())
    }

    fn serve(&self, need: Need, fd: Option<OwnedFd>, pid: Pid) -> Result<Option<OwnedFd>> {
        let namespaces = &self.plan.namespaces;
        let subject = self.at_gate.subject;
        match need {
            Need::Mappings => {
                if namespaces.creates(NamespaceKind::User) {
                    namespaces.ids.write(pid)?;
                }
                if !namespaces.time_offsets.is_empty() {
                    let path = format!("/proc/{pid}/timens_offsets");
                    std::fs::write(path, &namespaces.time_offsets)
                        .context("set linux.timeOffsets")?;
                }
            }
            Need::Held(kind) => bail!("the {kind} namespace was lost"),
            Need::Forked => (self.on_fork)(pid)?,
            Need::Open(source) => return self.open(source, pid).map(Some),
            Need::Idmap(_) => bail!("the mount to be id-mapped was lost"),
            Need::Mounted => {
                move_devices(&self.plan.net_devices, pid)?;
                subject.map_or(Ok(()), |it| it.run_when_mounted(pid))?;
            }
            Need::Listener => {
                let state = subject.map(|it| it.state(ContainerState::Creating, Some(pid)));
                hand_to_agent(&self.plan.process, state, pid, fd)?;
            }
        }
        Ok(None)
    }

    fn rootfs(&self) -> Result<&Rootfs> {
        let rootfs = self.plan.rootfs.as_ref();
        rootfs.context("the plan has no root filesystem")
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
