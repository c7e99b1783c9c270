//! Adds a process to a running container.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::path::Path;

use oci_spec::runtime::ContainerState;

use super::child::{AtGate, Newborn, become_workload};
use super::need::{Need, hand_to_agent};
use crate::backend::{AT_CAP, Io, Spawned};
use crate::plan::ProcessPlan;
use base::error::{Context, Result};
use base::gate::Gate;
use base::process::{Given, Running, helpers};
use bundle::NamespaceKind;
use linux::enforce::cgroup::Cgroup;
use linux::enforce::namespaces::{self, Handle};
use linux::enforce::rootfs::Root;
use linux::enforce::terminal::Terminal;
use linux::enforce::tuning;
use linux::hooks::Subject;

/// The caller must have a single thread, and run from a protected binary.
pub struct ExecLaunch<'a> {
    pub plan: &'a ProcessPlan,
    /// The container's first process, whose namespaces are joined.
    pub init: &'a Running,
    pub cgroup: &'a Cgroup,
    /// What a seccomp agent is told.
    pub subject: Option<Subject<'a>>,
    pub keyring: Option<CString>,
}

impl ExecLaunch<'_> {
    /// Returns once the process is fully confined and waits at the gate.
    pub fn spawn(&self, io: Io, gate: Gate) -> Result<Spawned> {
        match self.try_spawn(io, gate) {
            Err(error) if error.errno() == Some(libc::EAGAIN) => Err(error).context(AT_CAP),
            spawned => spawned,
        }
    }

    fn try_spawn(&self, mut io: Io, gate: Gate) -> Result<Spawned> {
        let namespaces = namespaces::open_of(self.init, &NamespaceKind::ALL)?;
        // For a container in the host's mount namespace, no namespace leads to its root.
        let path = format!("/proc/{}/root", self.init.pid);
        let root = || self.init.inspect(|| Root::at(path.as_ref()));
        let has_mounts = namespaces.iter().any(|it| it.kind == NamespaceKind::Mount);
        let root = (!has_mounts).then(root).transpose()?;
        let folder = self.cgroup.open()?;
        let stdio = std::mem::take(&mut io.stdio);
        if let [Some(initial), _] = &self.plan.affinity {
            // The child inherits it, and so has it from before it is in the cgroup.
            tuning::set_affinity(Some(initial))?;
        }
        let at_gate = AtGate {
            subject: None,
            dies_with_caller: false,
            reports_exec_failure: true,
        };
        let given = Given {
            streams: Io::streams(&stdio),
            cgroup: folder.as_ref().map(AsFd::as_fd),
            ..Given::default()
        };
        let starting = helpers::CONTAINER_PROCESS.fork(given, |channel| {
            become_workload(self.plan, channel, io, gate, at_gate, |child| {
                self.enter(child, namespaces, root)
            })
        })?;
        self.cgroup.admit(starting.child.pid())?;
        starting.answer(None)?;
        let serve = |need, fd, pid| {
            if let Need::Listener = need {
                let state = |it: Subject| it.state(ContainerState::Running, Some(self.init.pid));
                hand_to_agent(self.plan, self.subject.map(state), pid, fd)?;
            }
            Ok(None)
        };
        starting.finish(serve).map(Spawned::new)
    }

    /// The process that the container can see is born only once all of this is done.
    fn enter(
        &self,
        child: &Newborn,
        joined: Vec<Handle>,
        root: Option<Root>,
    ) -> Result<(Root, Option<Terminal>)> {
        child.channel.await_answer()?;
        let placed = self.cgroup.join();
        placed.context("add the process to the container's cgroup")?;
        match &self.plan.affinity {
            [Some(_), None] => {}
            [_, cpus] => tuning::set_affinity(cpus.as_deref())?,
        }
        if !child.rootless {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        namespaces::join(&joined)?;
        if let Some(root) = root {
            rustix::process::fchdir(&root)
                .and_then(|()| rustix::process::chroot("."))
                .context("chroot")?;
        }
        let has_users = joined.iter().any(|it| it.kind == NamespaceKind::User);
        drop(joined);
        if has_users {
            child.become_mapped_user()?;
        }
        child.join_keyring(self.keyring.as_deref())?;
        child.continue_in_sibling()?;
        let root = Root::at(Path::new("/"))?;
        child.terminal(&root).map(|terminal| (root, terminal))
    }
}
