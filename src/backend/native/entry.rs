//! Adds a process to a running container.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use nix::sched::CloneFlags;
use oci_spec::runtime::ContainerState;

use super::confine::{self, Child, Ending};
use super::supervisor::Supervisor;
use crate::backend::{Io, Spawned};
use crate::bundle::NamespaceKind;
use crate::enforce::cgroup::Cgroup;
use crate::enforce::namespaces::{self, Handle, own_inode};
use crate::enforce::rootfs::Root;
use crate::enforce::terminal::Terminal;
use crate::enforce::tuning;
use crate::error::{Context, Result, ensure};
use crate::gate::Gate;
use crate::hooks::Subject;
use crate::host::Running;
use crate::plan::ProcessPlan;

/// The caller must have a single thread, and run from a protected binary.
pub struct Entry<'a> {
    pub plan: &'a ProcessPlan,
    /// The container's first process, whose namespaces are joined.
    pub init: &'a Running,
    pub cgroup: &'a Cgroup,
    /// What a seccomp agent is told.
    pub subject: Option<Subject<'a>>,
    pub keyring: Option<CString>,
}

/// Where the container's first process is, opened while it was known to be alive.
struct Inside {
    namespaces: Vec<Handle>,
    /// For a container in the host's mount namespace, whose root no namespace leads to.
    root: Option<Root>,
}

impl<'a> Entry<'a> {
    pub fn new(plan: &'a ProcessPlan, init: &'a Running, cgroup: &'a Cgroup) -> Self {
        Self {
            plan,
            init,
            cgroup,
            subject: None,
            keyring: None,
        }
    }

    /// Returns once the process is fully confined and waits at the gate.
    pub fn spawn(&self, io: Io, gate: Gate) -> Result<Spawned> {
        let inside = self.locate()?;
        let folder = self.cgroup.open()?;
        if let [Some(initial), _] = &self.plan.affinity {
            // The child inherits it, and so has it from before it is in the cgroup.
            tuning::set_affinity(Some(initial))?;
        }
        let ending = Ending {
            subject: None,
            dies_with_caller: false,
            reports_exec_failure: true,
        };
        let supervisor = Supervisor::fork(
            CloneFlags::empty(),
            folder.as_ref().map(AsFd::as_fd),
            |channel| {
                confine::become_workload(self.plan, channel, io, gate, ending, |child| {
                    self.enter(child, inside)
                })
            },
        )?;
        self.cgroup.admit(supervisor.pid()?)?;
        supervisor.channel.answer(None)?;
        let subject = self
            .subject
            .map(|subject| (subject, ContainerState::Running, Some(self.init.pid)));
        supervisor.finish(self.plan, subject, |_, _, _| Ok(None))
    }

    fn locate(&self) -> Result<Inside> {
        let pid = self.init.pid;
        let open = || -> Result<Inside> {
            let mut namespaces = Vec::new();
            for kind in NamespaceKind::ALL {
                let Some(own) = own_inode(kind)? else {
                    continue;
                };
                let theirs = Handle::of(pid, kind)?;
                if theirs.inode()? != own {
                    namespaces.push(theirs);
                }
            }
            let has_mounts = namespaces
                .iter()
                .any(|namespace| namespace.kind == NamespaceKind::Mount);
            let root = (!has_mounts).then(|| Root::at(Path::new(&format!("/proc/{pid}/root"))));
            Ok(Inside {
                namespaces,
                root: root.transpose()?,
            })
        };
        let inside = open();
        // Had it exited meanwhile, the pid might have led to somebody else's namespaces.
        ensure!(
            !self.init.exits_within(Duration::ZERO)?,
            "cannot exec in a stopped container"
        );
        inside
    }

    /// The process that the container can see is born only once all of this is done.
    fn enter(&self, child: &Child, inside: Inside) -> Result<(Root, Option<Terminal>)> {
        child.channel.await_answer()?;
        self.cgroup
            .join()
            .context("add the process to the container's cgroup")?;
        match &self.plan.affinity {
            [Some(_), None] => {}
            [_, cpus] => tuning::set_affinity(cpus.as_deref())?,
        }
        if !child.rootless {
            rustix::thread::set_thread_groups(&[]).context("drop the host's groups")?;
        }
        namespaces::join(&inside.namespaces)?;
        if let Some(root) = &inside.root {
            rustix::process::fchdir(root)
                .and_then(|()| rustix::process::chroot("."))
                .context("chroot")?;
        }
        let has_users = inside
            .namespaces
            .iter()
            .any(|namespace| namespace.kind == NamespaceKind::User);
        drop(inside);
        if has_users {
            child.become_mapped_user()?;
        }
        child.join_keyring(self.keyring.as_deref())?;
        child.continue_in_sibling()?;
        let root = Root::at(Path::new("/"))?;
        let terminal = self
            .plan
            .terminal
            .map(|size| Terminal::open(&root, size))
            .transpose()?;
        Ok((root, terminal))
    }
}
