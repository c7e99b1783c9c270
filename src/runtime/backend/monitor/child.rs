//! A monitor's life, from its clone to where the workload runs.

use std::os::fd::{AsFd, AsRawFd};

use nix::unistd::getpid;
use rustix::io::FdFlags;

use super::watch::Watch;
use super::{Guest, Job, Role, stdio};
use base::process::{self, Channel};
use base::pump::Pumps;
use bundle::NamespaceKind::User;
use linux::network::native::raise_loopback;
use linux::network::{hop, local, node};

use crate::plan::Plan;
use base::error::{Context, Error, Result, ensure};
use base::gate::Gate;
use base::log;
use bundle::NamespaceKind::{self, Ipc, Network, Uts};
use linux::enforce::namespaces::{self};
use linux::enforce::procfs::Procfs;
use linux::enforce::tuning;
use linux::hooks::Stage;

/// The namespaces that engines reach through the monitor. The others exist only in the guest.
pub(super) const SHOWN: [NamespaceKind; 3] = [Network, Ipc, Uts];

/// The status of a monitor that failed, where the workload has none.
const FAILED: u8 = 255;

pub(super) fn main(job: Job, channel: Channel, gate: Gate, guest: &mut dyn Guest) -> Option<u8> {
    let prepared = node_changes(job).and_then(|node| Ok((prepare(job, &channel, guest)?, node)));
    let (watch, node) = channel.conclude(prepared)?;
    drop(channel);
    // The jail will let it open nothing.
    let is_first = matches!(job.role, Role::First(_));
    let recorder = is_first.then(|| job.container.folder.exit_recorder());
    let status = serve(watch, node, gate, guest);
    if let Some(record) = recorder {
        record(status);
    }
    Some(status)
}

/// For the owner of a guest that may not reach the node. Call it in the node's network namespace.
fn node_changes(job: Job) -> Result<Option<node::Changes>> {
    let decision = job.container.record.decision();
    let is_owner = matches!(job.role, Role::First(_)) && decision.choice.guest_owner.is_none();
    let is_wanted = is_owner && decision.local_in_kernel().is_some_and(|it| it.closes_node);
    is_wanted.then(node::Changes::open).transpose()
}

/// Returns the status to exit with.
fn serve(watch: Watch, node: Option<node::Changes>, gate: Gate, guest: &mut dyn Guest) -> u8 {
    let started = watch.until_open(&gate, guest).and_then(|ended| {
        if ended.is_none() {
            // A guest gets no interface after this.
            if let Some(node) = node
                && hop::has_network()?
            {
                local::follow(node).map_err(Error::unenforceable)?;
            }
            guest.start()?;
            guest.monitor().enter_jail()?;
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

fn prepare(job: Job, channel: &Channel, guest: &mut dyn Guest) -> Result<Watch> {
    unlock_folder(job).context("open the state folder")?;
    Procfs::open()?.set_oom_score(job.process.oom_score_adj)?;
    channel.await_answer()?;
    job.container
        .record
        .cgroup
        .join()
        .map_err(Error::unenforceable)?;
    tuning::set_affinity(None)?;
    match job.role {
        Role::First(plan) if plan.namespaces.creates(User) => namespaces::enter_own_users(0, 0)?,
        Role::Exec(joined) => namespaces::join(
            &joined[..usize::from(joined.first().is_some_and(|it| it.kind == User))],
        )?,
        Role::First(_) => {}
    }
    process::own_mounts()?;
    match job.role {
        Role::First(plan) => {
            enter_namespaces(plan)?;
            run_hooks(job, channel)?;
        }
        Role::Exec(joined) => namespaces::join(joined)?,
    }
    let (streams, watch) = match job.process.terminal {
        Some(size) => {
            let (master, slave) = stdio::open_terminal(size)?;
            channel.hand_over_terminal(master.as_fd())?;
            process::release_streams()?;
            (
                stdio::of_terminal(&slave)?,
                Watch::new(Pumps::default(), Some(slave))?,
            )
        }
        None => {
            let (streams, pumps) = stdio::pipes()?;
            (streams, Watch::new(pumps, None)?)
        }
    };
    guest.create(streams)?;

    Ok(watch)
}

/// The folder stays open, but not as the open file that holds the runtime's lock.
fn unlock_folder(job: Job) -> Result<()> {
    let folder = &job.container.folder;
    sys::fd::place(folder.reopen()?.as_fd(), folder.as_fd().as_raw_fd())?;
    Ok(rustix::io::fcntl_setfd(folder, FdFlags::CLOEXEC)?)
}

fn enter_namespaces(plan: &Plan) -> Result<()> {
    let hosts_network = namespaces::own_inode(Network)?;
    namespaces::join(&plan.namespaces.open_joined(&SHOWN)?)?;
    plan.namespaces.unshare(&SHOWN)?;
    // A guest gets all that arrives in its namespace, and a path can change after its check.
    ensure!(
        namespaces::own_inode(Network)? != hosts_network,
        "a guest can't have the host's network namespace"
    );
    if plan.namespaces.creates(Network) {
        raise_loopback()?;
    }
    if plan.namespaces.creates(Uts) && !plan.hostname.is_empty() {
        rustix::system::sethostname(plan.hostname.as_bytes()).context("set the hostname")?;
    }
    Ok(())
}

fn run_hooks(job: Job, channel: &Channel) -> Result<()> {
    let subject = job.container.hooks();
    if subject.waits_when_mounted() {
        channel.ask((), None)?;
    }
    if !subject.hooks.create_container.is_empty() {
        std::env::set_current_dir(&job.container.record.spec().root.path)
            .context("enter the root filesystem")?;
        subject.run(Stage::CreateContainer, Some(getpid()))?;
    }
    Ok(())
}
