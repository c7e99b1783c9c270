//! A monitor's life, from its clone to where the workload runs.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::sched::setns;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::getpid;
use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;

use super::watch::Watch;
use super::{Guest, Job, Role, jail, stdio};
use crate::backend::Io;
use crate::backend::native::{Channel, Message};
use crate::bundle::NamespaceKind::{self, Ipc, Network, Uts};
use crate::enforce::namespaces::{self, Handle};
use crate::enforce::procfs::Procfs;
use crate::enforce::{network, tuning};
use crate::error::{Context, Error, Result, ensure};
use crate::gate::Gate;
use crate::hooks::Stage;
use crate::plan::Plan;
use crate::{log, sys};

/// The namespaces that engines reach through the monitor. The others exist only in the guest.
const SHOWN: [NamespaceKind; 3] = [Network, Ipc, Uts];

/// The status of a monitor that failed, where the workload has none.
const FAILED: u8 = 255;

pub(super) fn main(job: Job, channel: Channel, io: Io, gate: Gate, guest: &mut dyn Guest) -> u8 {
    let watch = match prepare(job, &channel, io, &gate, guest) {
        Ok(watch) => watch,
        Err(error) => {
            // If the runtime is gone, there is nobody to tell.
            let _ = channel.send(&Message::Failed(error));
            return FAILED;
        }
    };
    drop(channel);
    // The jail will let it open nothing.
    let is_first = matches!(job.role, Role::First(_));
    let recorder = is_first.then(|| job.container.folder.exit_recorder());
    let status = serve(watch, gate, guest);
    if let Some(record) = recorder {
        record(status);
    }
    status
}

/// Returns the status to exit with.
fn serve(watch: Watch, gate: Gate, guest: &mut dyn Guest) -> u8 {
    let started = watch.until_open(&gate, guest).and_then(|ended| {
        if ended.is_none() {
            guest.start()?;
            jail::enter(guest.system_calls()).context("confine the monitor")?;
        }
        Ok(ended)
    });
    match started {
        Ok(None) => drop(gate),
        Ok(Some(status)) => return status,
        Err(error) => {
            gate.fail(&error);
            return FAILED;
        }
    }
    watch.until_exit(guest).unwrap_or_else(|error| {
        log::error(error);
        FAILED
    })
}

fn prepare(
    job: Job,
    channel: &Channel,
    io: Io,
    gate: &Gate,
    guest: &mut dyn Guest,
) -> Result<Watch> {
    shed_descriptors(job, channel, io, gate).context("close the runtime's descriptors")?;
    sys::process::reset_signals().context("reset the signals")?;
    // Signals for the caller's process group would otherwise reach the workload twice.
    rustix::process::setsid().context("start a session")?;
    if job.container.record.options.throw_away && matches!(job.role, Role::First(_)) {
        prctl::set_pdeathsig(Signal::SIGKILL).context("tie the monitor to its caller")?;
    }
    if let Some(score) = job.process.oom_score_adj {
        Procfs::open()?
            .write("self/oom_score_adj", &score.to_string())
            .context("set process.oomScoreAdj")?;
    }
    channel.await_answer()?;
    job.cgroup.join().map_err(Error::unenforceable)?;
    tuning::set_affinity(None)?;
    jail::own_mounts()?;
    match job.role {
        Role::First(plan) => {
            enter_namespaces(plan)?;
            run_hooks(job, channel)?;
        }
        Role::Exec(first) => {
            let flags = SHOWN.into_iter().map(namespaces::flag).collect();
            setns(first, flags).or_not_running("join its namespaces")?;
        }
    }
    let (streams, watch) = match job.process.terminal {
        Some(size) => {
            let (master, slave) = stdio::open_terminal(size)?;
            channel.send_with(&Message::Terminal, master.as_fd())?;
            stdio::release_callers()?;
            (
                stdio::of_terminal(&slave)?,
                Watch::new(Vec::new(), Some(slave))?,
            )
        }
        None => {
            let (streams, pumps) = stdio::pipes()?;
            (streams, Watch::new(pumps, None)?)
        }
    };
    guest.create(streams)?;
    channel.send(&Message::Ready)?;
    Ok(watch)
}

fn shed_descriptors(job: Job, channel: &Channel, io: Io, gate: &Gate) -> Result<()> {
    for (number, stream) in (0..).zip(io.stdio) {
        if let Some(stream) = stream {
            sys::fd::place(stream.as_fd(), number)?;
        }
    }
    // The folder stays open, but not as the open file that holds the runtime's lock.
    let folder = job.container.folder.as_fd();
    let unlocked: OwnedFd =
        rustix::fs::openat(folder, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    sys::fd::place(unlocked.as_fd(), folder.as_raw_fd())?;
    rustix::io::fcntl_setfd(folder, FdFlags::CLOEXEC)?;
    drop(unlocked);

    let [start, report] = gate.descriptors();
    let mut kept = vec![channel.as_fd(), start, report, folder];
    if let Role::Exec(first) = job.role {
        kept.push(first.as_fd());
    }
    Ok(sys::fd::keep_only(3, &kept)?)
}

fn enter_namespaces(plan: &Plan) -> Result<()> {
    let hosts_network = namespaces::own_inode(Network)?;
    let joined = plan
        .namespaces
        .joined
        .iter()
        .filter(|(kind, _)| SHOWN.contains(kind));
    let joined: Result<Vec<_>> = joined
        .map(|(kind, path)| Handle::open(*kind, path))
        .collect();
    namespaces::join(&joined?)?;
    plan.namespaces.unshare(&SHOWN)?;
    // A guest takes over the interfaces that it finds, and a path can change after its check.
    ensure!(
        namespaces::own_inode(Network)? != hosts_network,
        "a guest can't have the host's network namespace"
    );
    if plan.namespaces.creates(Network) {
        network::raise_loopback()?;
    }
    if plan.namespaces.creates(Uts) && !plan.hostname.is_empty() {
        rustix::system::sethostname(plan.hostname.as_bytes()).context("set the hostname")?;
    }
    Ok(())
}

fn run_hooks(job: Job, channel: &Channel) -> Result<()> {
    let subject = job.container.hooks();
    if !subject.hooks.prestart.is_empty() || !subject.hooks.create_runtime.is_empty() {
        channel.ask(&Message::Mounted)?;
    }
    if !subject.hooks.create_container.is_empty() {
        std::env::set_current_dir(&job.container.record.spec.root.path)
            .context("enter the root filesystem")?;
        subject.run(Stage::CreateContainer, Some(getpid()))?;
    }
    Ok(())
}
