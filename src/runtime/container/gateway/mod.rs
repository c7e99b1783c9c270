//! The gateway of a container that has set its network's rules.
//!
//! It starts with the workload, since an engine may set up the network only after `create`. Its keeper, a
//! helper, jails it, writes what it reports to the audit log, and ends it when the container has ended.
//! Both are in a cgroup beside the container's, which the workload's memory and processes can't exhaust.

mod denials;
mod keeper;
mod orders;
mod program;
mod secrets;
pub mod trust;

use std::os::fd::AsFd;
use std::time::Duration;

use super::network::{self, Namespace};
use crate::store::Container;
use base::error::{Context, Error, Result};
use base::process::{self, Given, Job, ProcessId, Running};
use bundle::Resources;
use egress::secret::Value;
use linux::enforce::cgroup::{Cgroup, Placement};
use policy::Confined;

pub use denials::Denials;
pub use keeper::KeeperJob;

const KEEPER: &str = "keeper.json";
/// The gateway keeps within these by itself: see "Memory" in `docs/egress.md`.
const MEMORY: i64 = 256 << 20;
const SOCKET_MEMORY: i64 = 768 << 20;
/// A gateway may take ten seconds to deliver a workload's last bytes.
const PATIENCE: Duration = Duration::from_secs(15);

/// Refuses a container with an egress list if it can't have a gateway. Returns the gateway's cgroup, and makes nothing.
pub(super) fn foresee(confined: &Confined, placement: &Placement) -> Result<Option<Cgroup>> {
    let Some(own) = &confined.decision().egress else {
        return Ok(None);
    };
    program::locate(confined.decision())?;
    orders::judge_resolvers(confined, own, true)?;
    if !confined.secrets().is_empty() {
        trust::of_operator(&own.gateway).map_err(Error::unenforceable)?;
    }
    let beside = |name: &str| match name.trim_end_matches('/') {
        "" => String::new(),
        name => format!("{name}-gateway.stockade"),
    };
    Cgroup::locate(&Placement {
        id: &beside(placement.id),
        path: &beside(placement.path),
        ..*placement
    })
    .map(Some)
}

/// Call it before the gate opens, with the container's namespace and its secrets' values if they are at hand.
pub(super) fn start(
    container: &Container,
    namespace: Option<Namespace>,
    values: Option<Vec<Value>>,
) -> Result<()> {
    if network::is_first(container)? {
        let namespace = namespace.map_or_else(|| Namespace::of(container, Vec::new()), Ok);
        namespace
            .and_then(|it| start_keeper(container, &it))
            .context("start the gateway")
            .map_err(Error::unenforceable)?;
    }
    secrets::deposit(container, values).map_err(Error::unenforceable)
}

fn start_keeper(container: &Container, namespace: &Namespace) -> Result<()> {
    let cgroup = container.record.gateway_cgroup.as_ref();
    let cgroup = cgroup.context("it has no cgroup")?;
    let mut limits = Resources::default();
    // Only cgroup v2 counts the kernel's buffers for sockets.
    let is_v1 = cgroup.hierarchies.iter().any(|it| it.name == "memory");
    let memory = MEMORY + if is_v1 { 0 } else { SOCKET_MEMORY };
    limits.memory.limit = Some(memory);
    limits.pids.limit = Some(8);
    // The gateway gets the workload's CPU quota. Otherwise a workload could spend a whole CPU through its gateway.
    let cpu = &container.record.resources().cpu;
    (limits.cpu.quota, limits.cpu.period) = (cpu.quota, cpu.period);
    let folder = cgroup.prepare(&limits)?;
    let given = Given {
        cgroup: folder.as_ref().map(AsFd::as_fd),
        ..Given::default()
    };
    let job = KeeperJob(container.store()?, container.record.id.clone());
    let handles = [&namespace.network].into_iter().chain(&namespace.user);
    let starting = job.spawn(&job.1, given, &Vec::from_iter(handles.map(AsFd::as_fd)))?;
    container.folder.set_process(KEEPER, starting.child.pid())?;
    cgroup.apply(starting.child.pid(), &limits)?;
    starting.answer(None)?;
    starting.ready()?.release();
    Ok(())
}

/// `None` if the container has no gateway, and an error if that has ended.
pub fn keeper(container: &Container) -> Result<Option<Running>> {
    let find = |it: ProcessId| it.find()?.context("the gateway has ended");
    container.folder.process(KEEPER)?.map(find).transpose()
}

/// The container's first process is dead, so the keeper is on its way out, with the last of the record.
pub(super) fn dismiss(container: &Container) -> Result<()> {
    let Some(cgroup) = &container.record.gateway_cgroup else {
        return Ok(());
    };
    secrets::withdraw(container)?;
    // A keeper whose file is damaged is killed with the cgroup.
    if let Ok(Some(keeper)) = container.folder.process(KEEPER)
        && let Ok(Some(keeper)) = keeper.find()
        && keeper.exits_within(PATIENCE)?
    {
        // It is a child only of the command that started the container.
        let _ = process::wait(keeper.pid);
    }
    cgroup.destroy()
}
