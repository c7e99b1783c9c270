//! Ties runsc's processes to a container's monitor.
//!
//! They outlive the commands that make them, so no parent-death signal reaches them. So they are born in
//! a pid namespace whose first process has one. If the monitor dies, the kernel ends them all, and no
//! helper has to be alive for it. A member of another's guest has only its file server there, and
//! gVisor ends a container whose file server is gone.

use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::io::retry_on_intr;
use rustix::process::WaitOptions;

use base::error::{Context, Result};
use base::process::{self, Child, Given, Running, helpers};
use bundle::NamespaceKind;
use linux::enforce::namespaces;
use linux::enforce::namespaces::Handle;
use linux::host;

/// While runsc's commands run. Dropping it ends all that they made.
pub struct Anchor {
    child: Child,
    namespace: Handle,
    more_to_come: PipeWriter,
}

impl Anchor {
    pub fn start() -> Result<Self> {
        let (until_settled, more_to_come) = std::io::pipe().context("make a pipe")?;
        let given = Given {
            namespaces: Some(CloneFlags::CLONE_NEWPID),
            ..Given::only(&[until_settled.as_fd()])
        };
        let child = helpers::ANCHOR.start(given, || {
            retry_on_intr(|| rustix::io::read(&until_settled, &mut [0]))?;
            while retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
            Ok(())
        })?;
        let namespace = Handle::of(child.pid(), NamespaceKind::Pid)?;
        Ok(Self {
            child,
            namespace,
            more_to_come,
        })
    }

    /// What `run` forks is born in the namespace. An ordinary user could not come back out of that.
    pub fn holding(&self, run: impl FnOnce() -> Result<u8>) -> Result<u8> {
        match host::is_rootless() {
            true => helpers::ERRAND.call(Given::default(), || {
                namespaces::join(std::slice::from_ref(&self.namespace)).and_then(|()| run())
            }),
            false => self.namespace.visit(run),
        }
    }

    /// From now on it ends by itself once nothing is left in its namespace.
    pub fn settle(self) -> Result<Settled> {
        let process = Running::open(self.child.pid()).context("hold the guest's anchor")?;
        // A helper that was forked meanwhile may have the pipe too.
        rustix::io::write(&self.more_to_come, &[0]).context("tell the guest's anchor")?;
        self.child.release();
        Ok(Settled(process))
    }
}

pub struct Settled(Running);

impl Settled {
    pub fn end(&self) -> Result<()> {
        self.0.signal(libc::SIGKILL)
    }

    /// Returns once all of runsc's processes are gone. They get `time` to end by themselves.
    pub fn end_within(&self, time: Duration) -> Result<()> {
        if !self.0.exits_within(time)? {
            self.end()?;
        }
        process::wait(self.0.pid).map(drop)
    }
}
