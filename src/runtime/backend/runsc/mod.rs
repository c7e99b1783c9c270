//! Containers in gVisor.
//!
//! ```text
//!  host                                     | guest
//!  monitor ----------.                      |         .--- session --- workload
//!  exec's monitor ------ init.sock ============ init ----- session --- exec
//!  kill, update, ... '                      |
//!  roots and volumes --- runsc's file server == / and /shared
//!  the hop's veth ============================= eth0
//! ```
//!
//! runsc boots the guest and runs the init, and has no part in any container.

mod boot;
mod config;
mod earlier;
mod layers;
mod machine;
mod packed;
mod program;
mod stall;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;

pub use self::earlier::{has_guest as is_of_earlier_release, is_guest_in as is_earlier_guest};
pub use self::program::locate;

use self::boot::Booted;
use self::machine::Gvisor;
use super::guest::{self, MEMORY_OF_MONITORS, Machine, Remote};
use super::monitor::{Guest, Role};
use super::protocol::{Reply, Request, Session};
use super::{Backend, Exec, Io, Spawned, monitor};
use crate::plan::Plan;
use crate::store::{Container, Record};
use base::error::{Context, Error, Result, ensure};
use base::gate::{Gate, Starter};
use base::log;
use base::process::null;
use bundle::{DeviceRule, NamespaceKind, Resources};
use linux::enforce::cgroup::Stats;
use linux::enforce::namespaces::Handle;
use linux::host;
use linux::network::hop::has_network;
use policy::{Decision, Platform};

/// What the guest's kernel, its file server and the monitor may use on top of the memory limit.
pub const MEMORY_OVERHEAD: i64 = 48 << 20;

/// Reaching the host's cap on threads kills the whole guest, so it lies far above what the
/// guest's own cap can lead to: each guest thread takes up to four on the host.
const HOST_THREADS_EACH: i64 = 8;
const HOST_THREADS_BASE: i64 = 512;

/// The host's OOM killer usually chooses the process that holds a guest process's memory. gVisor then ends that guest
/// process with this status.
const STUB_LOST: u8 = 1;

pub struct Runsc;

impl Backend for Runsc {
    fn check(&self, decision: &Decision) -> Result<()> {
        locate(decision).map(drop)
    }

    fn create(&self, container: &Container, plan: &Plan, io: Io, gate: Gate) -> Result<Spawned> {
        let record = &container.record;
        check_pod(container)?;
        // `start` checks this too. But by then the network would have this guest's local rule, which would go on
        // binding the process that owns the network.
        if !host::is_rootless() && !record.is_member() {
            check_network(record, |path| {
                Handle::open(NamespaceKind::Network, path)?.visit(has_network)
            })?;
        }
        let mut resources = host_limits(record, &plan.resources);
        if record.decision().runsc.platform == Platform::Kvm {
            let kvm = DeviceRule::allowing("c", Some(10), Some(232), "rw");
            resources.devices.push(kvm);
        }
        guest::ensure_owners_network(container)?;
        guest::link_to_spare(container, machine::FOLDER, &io)?;
        // runsc's processes outlive the commands that make them, so no parent-death signal reaches them. But the
        // kernel ends all of a pid namespace with its first process, which is the monitor.
        let mut namespaces = CloneFlags::empty();
        namespaces.set(CloneFlags::CLONE_NEWPID, boots(container)?);
        monitor::create(container, plan, &resources, namespaces, io, gate)
    }

    fn is_outdated(&self, spare: &Container) -> bool {
        locate(spare.record.decision()).map_or(true, |it| guest::has_changed(spare, [it]))
    }

    fn fits(&self, record: &Record, spare: &Container) -> bool {
        record
            .options
            .layer
            .is_none_or(|it| Some(it) == spare.record.options.layer)
    }

    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
        monitor::exec(container, exec, io, gate)
    }

    fn guest<'a>(&self, container: &'a Container, role: Role<'a>) -> Result<Box<dyn Guest + 'a>> {
        let boot = match role {
            Role::First(plan) if boots(container)? => Some(Booted::new(container, plan)?),
            _ => None,
        };
        Remote::boxed(container, role, Gvisor::of(container)?, boot)
    }

    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()> {
        if signal == libc::SIGKILL {
            // This thaws a guest that is paused.
            container.record.cgroup.kill_all(signal)?;
        }
        guest::kill(container, signal, all, Gvisor::of)
    }

    /// SIGSTOP is all that gVisor has for one container of a guest, and a workload can undo it.
    fn pause(&self, container: &Container) -> Result<()> {
        ensure!(
            !container.record.is_member(),
            "gVisor can pause only a whole sandbox: pause its first container"
        );
        container.record.cgroup.freeze()
    }

    fn update(&self, container: &Container, changes: &Resources) -> Result<()> {
        let record = &container.record;
        let changes = changes.limits();
        let is_frozen = with_owner(container, |owner| owner.record.cgroup.is_frozen())?;
        let moves_cap = changes.pids.limit.is_some() && changes.pids != record.resources().pids;
        ensure!(
            !(is_frozen && moves_cap),
            "cannot change the process cap of a paused gVisor container: resume it first"
        );
        ensure!(
            !(record.is_member() && moves_cap),
            "the containers of a gVisor guest share one process cap: update the first"
        );
        ensure!(
            !(is_frozen && record.is_member() && changes.memory.limit.is_some()),
            "cannot change the memory limit of a container whose gVisor guest is paused: resume that first"
        );
        let set_in_guest = |limits: &Resources| {
            let mut changes = Box::new(limits.clone());
            changes.pids.limit = changes.pids.limit.filter(|_| moves_cap);
            let id = record.id.clone();
            Gvisor::of(container)?.tell(&Request::Update { id, changes })
        };
        record.cgroup.update(&host_limits(record, &changes), || {
            if is_frozen {
                return Ok(());
            }
            // A failed change may be half made, so it is undone. That is complete, since the tier sets every limit.
            let mut before = record.resources().limits();
            before.cpu.period = Some(before.cpu.period());
            set_in_guest(&changes).inspect_err(|_| set_in_guest(&before).unwrap_or_else(log::warn))
        })
    }

    /// The figures are those of the whole guest, since the host can't tell its containers apart.
    fn stats(&self, container: &Container) -> Result<Stats> {
        with_owner(container, |owner| {
            let (record, id) = (&owner.record, owner.record.id.clone());
            let mut stats = record.cgroup.stats()?;
            if !earlier::has_guest(owner)
                && !record.cgroup.is_frozen()
                && let Reply::Threads(threads) = Gvisor::of(owner)?.ask(&Request::Stats { id })?
            {
                stats.set_pids(threads, record.resources().pids.limit);
            }
            Ok(stats)
        })?
    }

    fn host_limits(&self, container: &Container) -> Result<Resources> {
        let record = &container.record;
        Ok(host_limits(record, &record.resources().limits()))
    }

    fn status_after_oom_kill(&self) -> Option<u8> {
        Some(STUB_LOST)
    }

    fn guest_program(&self) -> Option<&'static str> {
        Some("runsc-sandbox")
    }

    /// A guest goes with its owner's cgroup. Any other container has to be taken out of it.
    fn destroy(&self, container: &Container) -> Result<()> {
        container.record.cgroup.kill_all(libc::SIGKILL)?;
        match container.guest_owner() {
            Ok(None) => {
                // The engine may have removed the namespace, or what was in it.
                monitor::hop::give_back(container).unwrap_or_else(log::warn);
                layers::remove_stage(&container.folder.path().join(machine::FOLDER))?;
                layers::remove_pods_file(container)?
            }
            Ok(Some(owner)) if !earlier::has_guest(&owner) => {
                guest::leave(&Gvisor::of(&owner)?, container, &owner)?
            }
            // gVisor ends a container that has lost its own file server, and a guest goes with its owner.
            _ => {}
        }
        Ok(())
    }
}

/// Whether the container's monitor runs runsc.
fn boots(container: &Container) -> Result<bool> {
    Ok(!container.record.is_member() || with_owner(container, earlier::has_guest)?)
}

fn refuse(record: &Record, what: &str, fix: &str) -> Result<()> {
    let why = format!("runs on gVisor, which can't {what}");
    let fix = format!("{fix}, or use the standard tier.");
    Err(Error::refused(record.choice().tier, why, fix))
}

/// A guest gets all that arrives in its network, so that can't be a network which a process outside is using.
fn check_network(record: &Record, has_network: impl FnOnce(&Path) -> Result<bool>) -> Result<()> {
    let joined = record.spec().joined(NamespaceKind::Network);
    let of_process = joined.filter(|path| path.starts_with("/proc"));
    if of_process.map_or(Ok(false), has_network)? {
        let what = "share a network with a process outside its guest";
        return refuse(record, what, "Give it a network of its own");
    }
    Ok(())
}

/// The guest that a container joins has to be there for good. Until `start`, it may be booted again.
fn check_pod(container: &Container) -> Result<()> {
    let record = &container.record;
    let Some(owner) = container.guest_owner()? else {
        return Ok(());
    };
    owner.expect_running().context("join the guest")?;
    let is_waiting = Starter::in_folder(owner.folder.as_fd())?.is_some();
    ensure!(
        !is_waiting,
        "the container {} has not been started",
        owner.record.id
    );
    if record.resources().pids.limit < owner.record.resources().pids.limit {
        let what = "give one container a lower process cap than its pod's first container has";
        return refuse(record, what, "Set the cap on that one");
    }
    Ok(())
}

/// The workload's limits with gVisor's own needs added. An unset limit stays unset, as an update needs.
fn host_limits(record: &Record, limits: &Resources) -> Resources {
    /// The kernel takes no larger `pids.max`.
    const MOST: i64 = 4 << 20;
    // The tier's cap, which no update can pass.
    let rules = record.decision().rules.as_ref();
    let ceiling = rules.map_or(MOST, |rules| rules.pids_max.into());
    let threads = HOST_THREADS_BASE + HOST_THREADS_EACH * ceiling;
    let mut host = limits.clone();
    for limit in [&mut host.memory.limit, &mut host.memory.swap] {
        if let Some(bytes @ 1..) = limit {
            *bytes = match record.is_member() {
                true => MEMORY_OF_MONITORS as i64,
                false => bytes.saturating_add(MEMORY_OVERHEAD),
            };
        }
    }
    host.pids.limit = (host.pids.limit > Some(0)).then_some(threads.min(MOST));
    host
}

/// Looks at the container that owns the guest.
fn with_owner<T>(container: &Container, look: impl FnOnce(&Container) -> T) -> Result<T> {
    let guest = container.guest_owner().or_not_running("find its guest")?;
    Ok(look(guest.as_ref().unwrap_or(container)))
}

/// Has the guest write the changes to the container's root to `output`, and then say whether it could. The container's
/// processes are stopped until the session is dropped.
pub fn ask_for_changes(container: &Container, output: OwnedFd) -> Result<Session> {
    let session = Gvisor::of(container)?.session(Some([null()?, output, null()?]))?;
    let id = container.record.id.clone();
    session.send(&Request::Changes { id }).map(|()| session)
}
