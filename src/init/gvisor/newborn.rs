//! A process from its fork until it executes the workload.
//!
//! It keeps the init's user until it is confined, which keeps the container's other processes from tracing or
//! signalling it. It never holds a descriptor of a folder, since they could open that.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};

use nix::sched::{CloneFlags, setns};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::process_cap::ProcessCap;
use super::root;
use crate::command::take_streams;
use crate::keyboard;
use base::error::{Context, Error, Result, bail, ensure, unless};
use base::gate::Gate;
use base::mirror::Mirror;
use base::process::Channel;
use bundle::ContainerPath;
use linux::enforce::passwd::Passwd;
use linux::enforce::rootfs::Root;
use linux::enforce::{landlock, rlimits, tuning};
use linux::hooks::Subject;
use runtime::backend::confine::{Kernel, Sealed, confine};
use runtime::backend::protocol::Workload;
use runtime::plan::ProcessPlan;

/// It comes with three streams and the two ends of a gate. The next message brings the mount, ipc and uts namespaces.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub workload: Workload,
    /// Whether it is a container's first process.
    pub is_first: bool,
}

/// What its session hears of it, from itself or from its parent.
#[derive(Serialize, Deserialize)]
pub enum News {
    Born(i32),
    /// Comes with the master and the slave.
    Terminal,
    Warning(String),
    /// It waits at its gate, fully confined.
    Ready,
    Failed(Error),
    /// As `wait` gave it.
    Exited(i32),
}

/// Returns only on failure, with the status to exit with.
pub fn live(session: &Channel) -> u8 {
    match prepare(session) {
        Ok((order, sealed, gate)) => {
            let Err(error) = execute(&order, &sealed, &gate);
            gate.fail(&error);
        }
        // If the session is gone, there is nobody to tell.
        Err(error) => drop(session.send(&News::Failed(error))),
    }
    1
}

fn prepare(session: &Channel) -> Result<(Order, Sealed, Gate)> {
    let (order, descriptors): (Order, _) = session.receive_with()?.context("it got no order")?;
    let descriptors = <[OwnedFd; 5]>::try_from(descriptors).ok();
    let [input, output, errors, start, report] =
        descriptors.context("its order lacks a descriptor")?;
    let Workload { spec, layers, .. } = &order.workload;
    let mut plan = ProcessPlan::unjudged(spec, &layers.clone().back())?;
    ensure!(
        plan.filter.is_some() && plan.no_new_privileges,
        "the tier has no seccomp filter"
    );
    let ((), namespaces) = session.receive_with()?.context("its session has failed")?;
    ensure!(namespaces.len() == 3, "it lacks a namespace");
    for namespace in namespaces {
        setns(namespace, CloneFlags::empty()).context("join the container's namespaces")?;
    }
    if order.is_first {
        root::finish(spec).map_err(Error::unenforceable)?;
    }
    rustix::process::setsid().context("start a session")?;
    match plan.terminal {
        Some(size) => {
            let (master, slave) = keyboard::open_terminal(size)?;
            let second = keyboard::open_slave(&master)?;
            rustix::io::ioctl_fionbio(&second, true)?;
            session.send_with(&News::Terminal, &[master.as_fd(), second.as_fd()])?;
            take_streams(&[slave.try_clone()?, slave.try_clone()?, slave])?;
        }
        None => take_streams(&[input, output, errors])?,
    }
    let guest = &order.workload.in_gvisor;
    if let Some(quota) = guest.cpus {
        // It makes `nproc` and its kin see the quota. In gVisor an affinity binds to none of the host's CPUs.
        let count = (quota.ceil() as usize).min(CpuSet::MAX_CPU);
        tuning::set_affinity(Some(&Vec::from_iter(0..count)))?;
    }
    let cap = ProcessCap::of(guest.process_cap).context("the guest has no process cap")?;
    cap.add_to(&mut plan.rlimits);
    rlimits::make_room(&plan.rlimits).map_err(Error::unenforceable)?;
    let plan = &plan;
    let sealed = confine(plan, Gvisor { plan, session })?;
    session.send(&News::Ready)?;
    Ok((order, sealed, [start, report].into()))
}

fn execute(order: &Order, sealed: &Sealed, gate: &Gate) -> Result<Infallible> {
    gate.wait()?;
    let workload = &order.workload;
    let subject = Subject {
        id: &workload.id,
        bundle: &workload.bundle,
        annotations: &workload.spec.annotations,
        hooks: &workload.spec.hooks,
    };
    if order.is_first {
        subject.run_before_exec(&sealed.program.env)?;
    }
    sealed.program.execute(&sealed.path)
}

struct Gvisor<'a> {
    plan: &'a ProcessPlan,
    session: &'a Channel,
}

impl Kernel for Gvisor<'_> {
    /// Lets the user open `/dev/stdout` and its kin. A sandbox's link stays closed, since gVisor can't change its owner.
    fn take_streams(&mut self) -> Result<()> {
        let user = &self.plan.credentials;
        for stream in [stdin(), stdout(), stderr()] {
            let given = std::os::unix::fs::fchown(stream, Some(user.uid), Some(user.gid));
            unless(&[libc::EPERM], given).context("give the standard streams to the user")?;
        }
        Ok(())
    }

    fn passwd(&self) -> Result<Passwd> {
        let bytes = Root::own()?.read(&ContainerPath::new("/etc/passwd"), Passwd::SIZE_LIMIT)?;
        Ok(bytes.unwrap_or_default().into())
    }

    /// gVisor has no AppArmor or SELinux, so the policy has removed the labels.
    fn label(&self) -> Result<()> {
        Ok(())
    }

    fn landlock(&self, _: &[ContainerPath]) -> Result<landlock::Rules> {
        bail!("gVisor was asked for Landlock")
    }

    fn enter(&self, folder: &ContainerPath) -> Result<()> {
        Ok(std::env::set_current_dir(folder.as_str())?)
    }

    fn assume_credentials(&self) -> Result<()> {
        let mut credentials = self.plan.credentials.clone();
        let mut warnings = Vec::new();
        let sets = &mut credentials.capabilities;
        if sets.inheritable != 0 && rustix::thread::clear_ambient_capability_set().is_err() {
            warnings.push("this gVisor has no ambient capabilities, so only root keeps any".into());
            (sets.inheritable, sets.ambient) = (0, 0);
        }
        warnings.extend(credentials.assume(false)?);
        let warn = |text| self.session.send(&News::Warning(text));
        warnings.into_iter().try_for_each(warn)
    }

    /// It has only its gate and its connection, which are the guest's own and close on exec.
    fn shed_runtime(self) -> Result<()> {
        Ok(())
    }
}
