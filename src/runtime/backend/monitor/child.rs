//! A monitor's life, from its start to where the workload runs.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::watch::Watch;
use super::{Guest, Role, stdio};
use crate::backend;
use crate::plan::Plan;
use crate::store::{Container, Kind, spares};
use base::error::{Context, Error, Result, ensure};
use base::gate::Gate;
use base::process::{self, Channel, helpers};
use base::pump::Pumps;
use base::{log, socket};
use bundle::NamespaceKind::{self, Ipc, Network, User, Uts};
use linux::enforce::procfs::Procfs;
use linux::enforce::{namespaces, rlimits, terminal, tuning};
use linux::hooks::Stage;
use linux::network::native::raise_loopback;
use linux::network::{hop, local, node};

/// The namespaces that engines reach through the monitor. The others exist only in the guest.
const SHOWN: [NamespaceKind; 3] = [Network, Ipc, Uts];

/// The status of a monitor that failed, where the workload has none.
const FAILED: u8 = 255;

/// What a monitor needs of its maker.
#[derive(Serialize, Deserialize)]
pub(super) enum Need {
    Hooks,
    /// To move the spare guest into the cgroup, which would have held the monitor's own move up. The guest makes the
    /// container meanwhile, and the maker lets no workload start before it has done this.
    Spare,
}

/// What is left of the [`backend::Io`] that its maker had.
pub(super) struct Ties {
    pub link: Option<UnixListener>,
    pub spare: Option<Channel>,
    pub is_in_foreground: bool,
}

/// Returns the status to exit with. An error is one from before it was ready.
pub(super) fn main(
    container: &Container,
    role: Role,
    ties: Ties,
    gate: Gate,
    maker: &Channel,
) -> Result<Option<u8>> {
    let decision = container.record.decision();
    let is_first = matches!(role, Role::First(_));
    let is_owner = is_first && decision.choice.guest_owner.is_none();
    // These are heard of only in the node's own network namespace, which it is about to leave.
    let closes_node = is_owner && decision.local_in_kernel().is_some_and(|it| it.closes_node);
    let node = closes_node.then(node::Changes::open).transpose()?;
    let mut guest = backend::of(&container.record).guest(container, role)?;
    let watch = prepare(container, role, ties, maker, &mut *guest)?;
    if container.record.options.kind == Kind::Spare {
        let listener = socket::listen_privately(container.folder.path(), spares::SOCKET)?;
        let offer = |()| guest.offer(listener).map_or(FAILED, |()| 0);
        return Ok(maker.conclude(Ok(())).map(offer));
    }
    Ok(maker.conclude(Ok(watch)).map(|watch| {
        // The jail will let it open nothing.
        let recorder = is_first.then(|| container.folder.exit_recorder());
        let status = serve(watch, node, gate, &mut *guest);
        recorder.into_iter().for_each(|record| record(status));
        status
    }))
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
            guest.start(watch.terminal_size())?;
            helpers::MONITOR.enter_jail()?;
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
    let status = watch.until_exit(guest);
    status.map_err(log::error).unwrap_or(FAILED)
}

fn prepare(
    container: &Container,
    role: Role,
    ties: Ties,
    maker: &Channel,
    guest: &mut dyn Guest,
) -> Result<Watch> {
    let (process, joined) = match role {
        Role::First(plan) => (&plan.process, Vec::new()),
        Role::Exec(exec) => {
            let (first, kinds) = (container.expect_running()?, [&[User][..], &SHOWN].concat());
            (exec.plan, namespaces::open_of(&first, &kinds)?)
        }
    };
    Procfs::open()?.set_oom_score(process.oom_score_adj)?;
    maker.await_answer()?;
    let cgroup = &container.record.cgroup;
    cgroup.join().map_err(Error::unenforceable)?;
    if ties.spare.is_some() {
        maker.tell(Need::Spare, None)?;
    }
    // Whoever has it booted is not who will take it.
    if container.record.options.kind == Kind::Spare {
        rlimits::lift()?;
        tuning::Tuning::plain().apply()?;
    }
    tuning::set_affinity(None)?;
    namespaces::join(&joined)?;
    process::own_mounts()?;
    if let Role::First(plan) = role {
        enter_namespaces(plan)?;
        run_hooks(container, maker)?;
    }
    let (streams, pumps, terminal) = match process.terminal {
        Some(size) => {
            let (master, slave) = stdio::open_terminal(size)?;
            if ties.is_in_foreground {
                terminal::add_no_returns(master.as_fd())?;
            }
            maker.hand_over_terminal(master.as_fd())?;
            process::release_streams()?;
            (stdio::of_terminal(&slave)?, Pumps::default(), Some(slave))
        }
        None => stdio::pipes(ties.link).map(|(streams, pumps)| (streams, pumps, None))?,
    };
    let watch = Watch::new(pumps, terminal)?;
    guest.create(streams, ties.spare).map(|()| watch)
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

fn run_hooks(container: &Container, maker: &Channel) -> Result<()> {
    let subject = container.hooks();
    if subject.waits_when_mounted() {
        maker.ask(Need::Hooks, None)?;
    }
    if !subject.hooks.create_container.is_empty() {
        let root = &container.record.spec().root.path;
        std::env::set_current_dir(root).context("enter the root filesystem")?;
        // In a pid namespace of its own, only the host's /proc knows the pid that a hook needs.
        let pid = std::fs::read_link("/proc/self")?;
        let pid = pid.to_string_lossy().parse().ok().map(Pid::from_raw);
        subject.run(Stage::CreateContainer, pid)?;
    }
    Ok(())
}
