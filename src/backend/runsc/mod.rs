//! Containers in a gVisor sandbox.
//!
//! `create` assembles the filesystem in the monitor's mount namespace and looks for the program.
//! The sandbox boots at `start`, because runsc copies the network's settings once, and Docker
//! makes them between the two commands. runsc itself applies little of a spec to an exec, so every
//! process starts as the `launcher`, which confines it from inside the guest.
//!
//! In the container's state folder, `runsc/` is the bundle and the state root that runsc is given.

mod config;
mod control;
mod first;
mod guest_limits;
mod guest_root;
mod handshake;
mod joined;
pub mod launcher;
mod network;
mod program;
mod stage;
mod undertaker;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

pub use program::locate;

use self::control::{Control, Delivery, Task};
use self::guest_limits::{GuestLimits, ProcessCap};
use super::{Backend, Exec, Io, Spawned, monitor};
use crate::bundle::{DeviceRule, NamespaceKind, Resources};
use crate::enforce::cgroup::Stats;
use crate::enforce::namespaces::{Handle, inode_of};
use crate::error::{Context, Error, Result, ensure};
use crate::gate::Gate;
use crate::plan::Plan;
use crate::policy::{Decision, Platform};
use crate::store::{Container, Record};
use crate::{host, log};

/// What the sandbox's kernel, its file server and the monitor may use on top of the memory limit.
pub const MEMORY_OVERHEAD: i64 = 48 << 20;

/// Reaching the host's cap on threads kills the whole sandbox, so it lies far above what the
/// guest's own cap can lead to: each guest thread takes up to four on the host.
const HOST_THREADS_EACH: i64 = 8;
const HOST_THREADS_BASE: i64 = 512;

/// runsc's name for the container that owns a sandbox.
const OWNER: &str = "sandbox";
const FOLDER: &str = "runsc";
/// Written once the first process is confined and running. It names the launcher's folder.
const STARTED: &str = "runsc.started";

pub struct Runsc;

impl Backend for Runsc {
    fn check(&self, decision: &Decision) -> Result<()> {
        locate(decision)?;
        if host::is_rootless() {
            let fix = "Run Stockade as root, or use the standard tier.";
            return Err(Error::refused(
                decision.choice.tier,
                "needs root to run gVisor",
                fix,
            ));
        }
        Ok(())
    }

    fn create(&self, container: &Container, plan: &Plan, io: Io, gate: Gate) -> Result<Spawned> {
        check_sandbox(container)?;
        let mut resources = host_limits(&container.record, &plan.resources);
        if container.record.decision().runsc.platform == Platform::Kvm {
            let (kind, access) = ("c".into(), "rw".into());
            resources.devices.push(DeviceRule {
                allow: true,
                kind,
                major: Some(10),
                minor: Some(232),
                access,
            });
        }
        let mut guest = workload::Workload::new(first::First::new(container, plan)?);
        monitor::create(container, plan, &resources, io, gate, &mut guest)
    }

    fn exec(&self, container: &Container, exec: Exec, io: Io, gate: Gate) -> Result<Spawned> {
        container.expect_running()?;
        ensure!(
            has_started(container),
            "cannot exec in a container that is not started: gVisor boots at start"
        );
        let mut guest = workload::Workload::new(joined::Joined {
            container,
            exec: &exec,
        });
        monitor::exec(container, &exec, io, gate, &mut guest)
    }

    fn kill(&self, container: &Container, signal: i32, all: bool) -> Result<()> {
        let cgroup = &container.record.cgroup;
        if signal == libc::SIGKILL {
            // This asks nothing of the sandbox. One that is another container's ends this one's
            // processes when their file server dies.
            cgroup.kill_all(signal)?;
        }
        let Some(monitor) = container.folder.running()? else {
            return Ok(());
        };
        let is_forwardable = signal == libc::SIGKILL || !(all || signal == libc::SIGSTOP);
        if is_forwardable || !has_started(container) || cgroup.is_frozen() {
            return monitor.signal(signal);
        }
        send(
            container,
            signal,
            if all {
                Delivery::Container
            } else {
                Delivery::Process
            },
        )
    }

    /// SIGSTOP is all that gVisor has for one container of a sandbox, and a workload can undo it.
    fn pause(&self, container: &Container) -> Result<()> {
        ensure!(
            !is_member(&container.record),
            "gVisor can pause only a whole sandbox: pause its first container"
        );
        container.record.cgroup.freeze()
    }

    fn update(&self, container: &Container, changes: &Resources) -> Result<()> {
        let record = &container.record;
        let (changes, is_frozen) = (changes.limits(), record.cgroup.is_frozen());
        let moves_cap =
            changes.pids.limit.is_some() && changes.pids != record.spec().linux.resources.pids;
        ensure!(
            !(is_frozen && moves_cap),
            "cannot change the process cap of a paused gVisor container: resume it first"
        );
        ensure!(
            !(is_member(record) && moves_cap),
            "the containers of a gVisor sandbox share one process cap: update the first"
        );
        let set_in_guest = |limits: &Resources| {
            let cap = ProcessCap::of(limits).filter(|_| moves_cap);
            joined::set_limits(container, GuestLimits::of(limits), cap)
        };
        record.cgroup.update(&host_limits(record, &changes), || {
            if !has_started(container) || is_frozen {
                return Ok(());
            }
            // It may have got half way. The tier has given each of the guest's limits a value.
            let mut before = record.spec().linux.resources.limits();
            before.cpu.period = Some(before.cpu.period());
            set_in_guest(&changes).inspect_err(|_| set_in_guest(&before).unwrap_or_else(log::warn))
        })
    }

    fn stats(&self, container: &Container) -> Result<Stats> {
        let record = &container.record;
        let mut stats = record.cgroup.stats()?;
        if has_started(container) && !record.cgroup.is_frozen() {
            let processes = connect(container)?.processes(&guest_id(record))?;
            let threads = processes.iter().map(|process| process.threads.len()).sum();
            stats.set_pids(threads, record.spec().linux.resources.pids.limit);
        }
        Ok(stats)
    }

    fn host_limits(&self, container: &Container) -> Result<Resources> {
        let record = &container.record;
        Ok(host_limits(record, &record.spec().linux.resources.limits()))
    }

    fn guest_program(&self) -> Option<&'static str> {
        Some("runsc-sandbox")
    }

    /// A sandbox goes with its owner's cgroup. Any other container has to be taken out of it.
    fn destroy(&self, container: &Container) -> Result<()> {
        container.record.cgroup.kill_all(libc::SIGKILL)?;
        if !is_member(&container.record) {
            // The engine may have removed the namespace, or what was in it.
            network::give_back(container).unwrap_or_else(log::warn);
            return Ok(());
        }
        // The sandbox may be gone or frozen, or never have heard of the container. Its processes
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
    Err(Error::refused(
        record.choice().tier,
        format!("runs on gVisor, which can't {what}"),
        format!("{fix}, or use the standard tier."),
    ))
}

/// The sandbox that a container joins has to be there, with the same network.
fn check_sandbox(container: &Container) -> Result<()> {
    let (record, spec) = (&container.record, container.record.spec());
    if !is_member(record) {
        return Ok(());
    }
    let sandbox = container
        .guest_owner()?
        .context("the container has no sandbox")?;
    let owner = sandbox.expect_running().context("join the sandbox")?;
    ensure!(
        has_started(&sandbox),
        "the sandbox {} has not been started",
        sandbox.record.id
    );
    if spec.linux.resources.pids.limit < sandbox.record.spec().linux.resources.pids.limit {
        return refuse(
            record,
            "give one container a lower process cap than its sandbox has",
            "Set the cap on the sandbox",
        );
    }
    let pids = spec.joined(NamespaceKind::Pid);
    if pids.is_some_and(|path| !path.starts_with(format!("/proc/{}", owner.pid))) {
        return refuse(
            record,
            "share any pid namespace but that of the sandbox's first container",
            "Join that one",
        );
    }
    if pids.is_none()
        && sandbox
            .record
            .spec()
            .annotation("io.kubernetes.cri.container-type")
            != Some("sandbox")
    {
        let owner = &sandbox.record.id;
        log::warn(format_args!(
            "in gVisor, {owner} sees this container's processes, and shares its ipc and uts namespaces"
        ));
    }
    let network = spec.joined(NamespaceKind::Network);
    let network = network
        .map(|path| Handle::open(NamespaceKind::Network, path)?.inode())
        .transpose()?;
    if network != inode_of(owner.pid, NamespaceKind::Network) {
        return refuse(
            record,
            "give two networks to containers that share a sandbox",
            "Join its network namespace too",
        );
    }
    Ok(())
}

fn host_limits(record: &Record, limits: &Resources) -> Resources {
    /// The kernel takes no larger `pids.max`.
    const MOST: i64 = 4 << 20;
    // The tier's cap, which no update can pass.
    let ceiling = record
        .decision()
        .rules
        .as_ref()
        .map_or(MOST, |rules| rules.pids_max.into());
    let threads = HOST_THREADS_BASE + HOST_THREADS_EACH * ceiling;
    monitor::with_overhead(limits, MEMORY_OVERHEAD, threads.min(MOST))
}

/// Whether the container runs in another one's sandbox.
fn is_member(record: &Record) -> bool {
    record.choice().guest_owner.is_some()
}

/// Looks at the record of the container that owns the sandbox.
fn with_owner<T>(container: &Container, look: impl FnOnce(&Record) -> T) -> Result<T> {
    let sandbox = container.guest_owner().or_not_running("find its guest")?;
    Ok(look(&sandbox.as_ref().unwrap_or(container).record))
}

/// `own` is what the container's limits are now.
fn process_cap(container: &Container, own: &Resources) -> Result<ProcessCap> {
    let cap = if is_member(&container.record) {
        with_owner(container, |owner| {
            ProcessCap::of(&owner.spec().linux.resources)
        })?
    } else {
        ProcessCap::of(own)
    };
    cap.context("the sandbox has no process cap")
}

fn has_started(container: &Container) -> bool {
    container.folder.has(STARTED)
}

/// runsc's name for the container. The real id may be too long for runsc's file names, and a
/// sandbox never takes a name twice, though an id may come back.
fn guest_id(record: &Record) -> String {
    if !is_member(record) {
        return OWNER.into();
    }
    let created = record
        .created
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    format!(
        "member-{:x}-{}",
        created.as_nanos(),
        &record.id[..record.id.len().min(12)]
    )
}

fn folder(container: &Container) -> PathBuf {
    container.folder.path().join(FOLDER)
}

/// A member's folder has a link to its sandbox's socket.
fn connect(container: &Container) -> Result<Control> {
    Control::connect(&folder(container).join(format!("runsc-{OWNER}.sock")))
}

fn send(container: &Container, signal: i32, to: Delivery) -> Result<()> {
    connect(container)?.signal(&Task::first(guest_id(&container.record)), signal, to)
}
