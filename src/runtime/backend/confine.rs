//! The order in which a process takes on its confinement, on every backend.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use nix::sys::prctl;
use rustix::fs::Mode;

use crate::plan::ProcessPlan;
use base::error::{Context, Error, Result};
use bundle::ContainerPath;
use linux::enforce::passwd::Passwd;
use linux::enforce::program::Program;
use linux::enforce::{landlock, rlimits};

/// Call it from inside the container's namespaces, cgroup and root. Only `execve` is left afterwards.
pub fn confine(plan: &ProcessPlan, mut kernel: impl Kernel) -> Result<Sealed> {
    let mut program = plan.program.clone();
    kernel.take_streams()?;
    program.default_home(|| kernel.passwd(), plan.credentials.uid)?;
    rustix::process::umask(Mode::from(plan.umask));
    plan.tuning.apply()?;
    kernel.label()?;
    let landlock = plan.landlock.as_ref().map(|it| kernel.landlock(it));
    let landlock = landlock.transpose().map_err(Error::unenforceable)?;

    // The folder may be open only to root, or, as on NFS, only to the user.
    let entered = kernel.enter(&plan.cwd);
    kernel.assume_credentials().map_err(Error::unenforceable)?;
    let entered = entered.or_else(|_| kernel.enter(&plan.cwd));
    entered.with_context(|| entering(&plan.cwd))?;
    if plan.no_new_privileges {
        prctl::set_no_new_privs()
            .context("set no_new_privs")
            .map_err(Error::unenforceable)?;
    }
    if let Some(rules) = landlock {
        rules.restrict().map_err(Error::unenforceable)?;
    }
    let path = program.find()?;

    sys::process::reset_signals().context("reset the signals")?;
    kernel.shed_runtime()?;
    rlimits::apply(&plan.rlimits).map_err(Error::unenforceable)?;
    let listener = plan.filter.as_ref().map_or(Ok(None), |it| it.install());
    Ok(Sealed {
        program,
        path,
        listener: listener.map_err(Error::unenforceable)?,
    })
}

/// A fully confined process's program, and where that was found.
pub struct Sealed {
    pub program: Program,
    pub path: CString,
    /// For a seccomp agent.
    pub listener: Option<OwnedFd>,
}

/// The steps that are done one way on Linux, in a microVM too, and another under gVisor.
pub trait Kernel {
    /// Makes the standard streams or the terminal the workload's own.
    fn take_streams(&mut self) -> Result<()>;
    fn passwd(&self) -> Result<Passwd>;
    /// Sets the AppArmor profile and the SELinux label.
    fn label(&self) -> Result<()>;
    fn landlock(&self, writable: &[ContainerPath]) -> Result<landlock::Rules>;
    fn enter(&self, folder: &ContainerPath) -> Result<()>;
    /// Takes on the user, the groups and the capabilities, and reports any warning.
    fn assume_credentials(&self) -> Result<()>;
    /// Drops everything of the runtime's that the process still holds, except its means of reporting a failure.
    fn shed_runtime(self) -> Result<()>;
}

/// The message for a working folder that can't be entered, in runc's words.
pub fn entering(cwd: &ContainerPath) -> String {
    format!("chdir to cwd (\"{cwd}\") set in config.json failed")
}
