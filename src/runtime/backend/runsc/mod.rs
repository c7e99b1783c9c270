//! Containers in gVisor.
//!
//! `create` assembles the filesystem in the monitor's mount namespace and looks for the program.
//! The guest boots at `start`, because runsc copies the network's settings once, and Docker
//! makes them between the two commands. runsc itself applies little of a spec to an exec, so every
//! process starts as the `launcher`, which confines it from inside the guest.
//!
//! In the container's state folder, `runsc/` is the bundle and the state root that runsc is given.

mod config;
mod control;
mod exec_process;
mod first_process;
mod guest_limits;
mod guest_root;
mod handshake;
mod kill_switch;
pub mod launcher;
mod program;
mod served;
mod stall;
mod workload;

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use nix::sched::CloneFlags;

pub use program::locate;

use self::control::{Control, Delivery, Task};
use self::exec_process::ExecProcess;
use self::first_process::FirstProcess;
use self::guest_limits::{GuestLimits, ProcessCap};
use self::workload::Workload;
use super::monitor::{Guest, Role};
use super::{Backend, Exec, Io, Spawned, monitor};
use crate::plan::Plan;
use crate::store::{Container, Record};
use base::error::{Context, Error, Result, ensure};
use base::gate::Gate;
use base::log;
use bundle::{DeviceRule, NamespaceKind, Resources};
use linux::enforce::cgroup::Stats;
use linux::enforce::namespaces::{Handle, inode_of};
use linux::host;
use linux::network::hop::has_network;
use policy::{Decision, Platform};

/// What the guest's kernel, its file server and the monitor may use on top of the memory limit.
pub const MEMORY_OVERHEAD: i64 = 48 << 20;

/// Reaching the host's cap on threads kills the whole guest, so it lies far above what the
/// guest's own cap can lead to: each guest thread takes up to four on the host.
const HOST_THREADS_EACH: i64 = 8;
const HOST_THREADS_BASE: i64 = 512;

/// runsc's name for the container that owns a guest.
const OWNER: &str = "sandbox";
const FOLDER: &str = "runsc";
/// Written once the first process is confined and running. It names the launcher's folder.
const STARTED: &str = "runsc.started";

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
        // runsc's processes outlive the commands that make them, so no parent-death signal reaches them. But
        // the kernel ends all of a pid namespace with its first process, which is the monitor. A member of
        // another's guest has only its file server there, and gVisor ends a container that has lost that.
        let namespaces = CloneFlags::CLONE_NEWPID;
        monitor::create(container, plan, &resources, namespaces, io, gate)
    }

    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
        container.expect_running()?;
        ensure!(
            has_started(container),
            "cannot exec in a container that is not started: gVisor boots at start"
        );
        monitor::exec(container, exec, io, gate)
    }

    fn guest<'a>(&self, container: &'a Container, role: Role<'a>) -> Result<Box<dyn Guest + 'a>> {
        Ok(match role {
            Role::First(plan) => Box::new(Workload::new(FirstProcess::new(container, plan)?)),
            Role::Exec(exec) => Box::new(Workload::new(ExecProcess { container, exec })),
        })
    }

    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()> {
        let cgroup = &container.record.cgroup;
        if signal == libc::SIGKILL {
            // This needs no help from the guest. In a shared guest, gVisor ends a member's processes when
            // that member's file server dies.
            cgroup.kill_all(signal)?;
        }
        let Some(monitor) = container.folder.running()? else {
            return Ok(());
        };
        let is_forwardable = signal == libc::SIGKILL || !(all || signal == libc::SIGSTOP);
        if is_forwardable || !has_started(container) || cgroup.is_frozen() {
            return monitor.signal(signal);
        }
        let to = match all {
            true => Delivery::Container,
            false => Delivery::Process,
        };
        connect(container)?.signal(&Task::first(guest_id(&container.record)), signal, to)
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
        let is_frozen = record.cgroup.is_frozen();
        let moves_cap = changes.pids.limit.is_some() && changes.pids != record.resources().pids;
        ensure!(
            !(is_frozen && moves_cap),
            "cannot change the process cap of a paused gVisor container: resume it first"
        );
        ensure!(
            !(record.is_member() && moves_cap),
            "the containers of a gVisor guest share one process cap: update the first"
        );
        let set_in_guest = |limits: &Resources| {
            let cap = ProcessCap::of(limits).filter(|_| moves_cap);
            exec_process::set_limits(container, GuestLimits::of(limits), cap)
        };
        record.cgroup.update(&host_limits(record, &changes), || {
            if !has_started(container) || is_frozen {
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
            let record = &owner.record;
            let mut stats = record.cgroup.stats()?;
            if has_started(owner) && !record.cgroup.is_frozen() {
                let threads = connect(owner)?.threads(control::EVERY_CONTAINER)?;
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
        Some(workload::STUB_LOST)
    }

    fn guest_program(&self) -> Option<&'static str> {
        Some("runsc-sandbox")
    }

    /// A guest goes with its owner's cgroup. Any other container has to be taken out of it.
    fn destroy(&self, container: &Container) -> Result<()> {
        container.record.cgroup.kill_all(libc::SIGKILL)?;
        if !container.record.is_member() {
            // The engine may have removed the namespace, or what was in it.
            monitor::hop::give_back(container).unwrap_or_else(log::warn);
            return Ok(());
        }
        // The guest may be gone or frozen, or never have heard of the container. Its processes
        // are dead or doomed either way, and this only frees their memory.
        let removed = connect(container).and_then(|control| {
            control.set_patience(Duration::from_secs(5))?;
            control.remove(&guest_id(&container.record))
        });
        removed.unwrap_or_else(log::debug);
        Ok(())
    }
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

/// The guest that a container joins has to be there, with the same network.
fn check_pod(container: &Container) -> Result<()> {
    let record = &container.record;
    let spec = record.spec();
    let Some(guest) = container.guest_owner()? else {
        return Ok(());
    };
    let owner = guest.expect_running().context("join the guest")?;
    let name = &guest.record.id;
    ensure!(
        has_started(&guest),
        "the container {name} has not been started"
    );
    if spec.linux.resources.pids.limit < guest.record.resources().pids.limit {
        let what = "give one container a lower process cap than its pod's first container has";
        return refuse(record, what, "Set the cap on that one");
    }
    let pids = spec.joined(NamespaceKind::Pid);
    if pids.is_some_and(|path| !path.starts_with(format!("/proc/{}", owner.pid))) {
        let what = "share any pid namespace but that of the pod's first container";
        return refuse(record, what, "Join that one");
    }
    if pids.is_none() && !guest.record.spec().is_pod_placeholder() {
        log::warn(format_args!(
            "in gVisor, {name} sees this container's processes, and shares its ipc and uts namespaces"
        ));
    }
    let network = spec.joined(NamespaceKind::Network);
    let network = network.map(|path| Handle::open(NamespaceKind::Network, path)?.inode());
    if network.transpose()? != inode_of(owner.pid, NamespaceKind::Network) {
        let what = "give two networks to containers that share a guest";
        return refuse(record, what, "Join its network namespace too");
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
            *bytes = bytes.saturating_add(MEMORY_OVERHEAD);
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

/// `own` is what the container's limits are now.
fn process_cap(container: &Container, own: &Resources) -> Result<ProcessCap> {
    let cap = match container.record.is_member() {
        true => with_owner(container, |owner| ProcessCap::of(owner.record.resources()))?,
        false => ProcessCap::of(own),
    };
    cap.context("the guest has no process cap")
}

fn has_started(container: &Container) -> bool {
    container.folder.has(STARTED)
}

/// runsc's name for the container. The real id may be too long for runsc's file names, and a
/// guest never takes a name twice, though an id may come back.
fn guest_id(record: &Record) -> String {
    if !record.is_member() {
        return OWNER.into();
    }
    let created = record.created.duration_since(UNIX_EPOCH);
    let created = created.unwrap_or_default().as_nanos();
    format!("member-{created:x}-{:.12}", record.id)
}

fn folder(container: &Container) -> PathBuf {
    container.folder.path().join(FOLDER)
}

/// A member's folder has a link to its guest's socket.
fn connect(container: &Container) -> Result<Control> {
    Control::connect(&folder(container).join(format!("runsc-{OWNER}.sock")))
}
