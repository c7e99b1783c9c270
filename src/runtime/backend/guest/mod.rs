//! What gVisor and the microVM have in common: a kernel, one export of the host's files, and Stockade's init, which
//! makes each container and runs each exec.
//!
//! A guest belongs to the container that booted it, lives in that container's folder and dies with its monitor.

mod export;
mod fences;
mod remote;
mod translate;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

pub use self::export::{Export, View};
pub use self::remote::Remote;
use super::console::Console;
use super::monitor::Stdio;
use super::protocol::{Reply, Request, Session, Workload};
use crate::store::Container;
use base::error::{Context, Result};
use base::gate::Starter;
use base::input::MIB;
use base::log;
use base::process::Running;

/// A container in another's guest has only its monitors on the host.
pub const MEMORY_OF_MONITORS: u64 = 32 * MIB;

/// One guest, as any command reaches it.
pub trait Machine {
    /// What to call it, after "its".
    fn title(&self) -> &'static str;

    fn folder(&self) -> &Path;

    fn session(&self, stdio: Option<Stdio>) -> Result<Session>;

    /// The process that serves the export, whose root that is.
    fn file_server(&self) -> Result<Running>;

    /// Where the guest finds the container's root, and where it finds its binds.
    fn views(&self, container: &Container) -> [View; 2];

    /// Makes the changes to a request that are particular to this kernel.
    fn adapt(&self, _container: &Container, _workload: &mut Workload, _: &Stdio) -> Result<()> {
        Ok(())
    }

    fn ask(&self, request: &Request) -> Result<Reply> {
        let reply = self.session(None)?.ask(request)?;
        reply.or_not_running(format_args!("its {} has ended", self.title()))
    }

    fn tell(&self, request: &Request) -> Result<()> {
        self.ask(request).map(drop)
    }
}

/// A guest in the monitor that boots it, in that monitor's cgroup.
pub trait Boot {
    fn boot(&mut self, console: &Console) -> Result<()>;

    /// The last step before the first workload. Docker sets the network up only just before, which is also when a
    /// gateway starts.
    fn connect(&mut self, console: &Console) -> Result<Connected>;

    /// The process that serves the export, if the monitor knows it by another pid than the host does.
    fn file_server(&self) -> Option<&Running> {
        None
    }

    /// How often to ask [`Self::has_stalled`].
    fn period(&self) -> Option<Duration> {
        None
    }

    fn has_stalled(&mut self) -> bool {
        false
    }

    /// The limit of the monitor's cgroup, if the guest's kernel kills for memory by itself and is still there.
    fn memory_on_host(&self) -> Option<u64> {
        None
    }
}

/// What has become of the container that was created in a guest.
#[derive(PartialEq)]
pub enum Connected {
    Kept,
    /// It has to be created again, with what is known now.
    Outdated,
}

pub fn kill<M: Machine>(
    container: &Container,
    signal: i32,
    all: bool,
    machine: fn(&Container) -> Result<M>,
) -> Result<()> {
    let Some(monitor) = container.folder.running()? else {
        return Ok(());
    };
    // A workload dies with its monitor, and the monitor passes on each signal that it can catch.
    let is_for_monitor = signal == libc::SIGKILL || !(all || signal == libc::SIGSTOP);
    let is_waiting = Starter::in_folder(container.folder.as_fd())?.is_some();
    if is_for_monitor || is_waiting || container.record.cgroup.is_frozen() {
        return monitor.signal(signal);
    }
    let id = container.record.id.clone();
    // The signal itself may have ended the guest before that could say that it was sent.
    match machine(container)?.tell(&Request::Kill { id, signal, all }) {
        Err(_) if monitor.exits_within(Duration::from_secs(1))? => Ok(()),
        sent => sent,
    }
}

/// Takes a container out of the guest of `owner`.
pub fn leave(machine: &dyn Machine, container: &Container, owner: &Container) -> Result<()> {
    let id = &container.record.id;
    let Some(export) = Export::lock(machine.folder())? else {
        return Ok(());
    };
    export.remove(id)?;
    // A guest that is frozen ends the container once it sees that the monitor has left.
    if let Some(monitor) = owner.folder.running()?
        && !owner.record.cgroup.is_frozen()
        && let Err(error) = machine.tell(&Request::Delete { id: id.clone() })
    {
        log::warn(format_args!(
            "take {id} out of its {}: {error}",
            machine.title()
        ));
        // Unless the guest has reported its end, only the end of the guest makes sure of it.
        if container.folder.exit_status().is_none() {
            monitor.signal(libc::SIGKILL)?;
        }
    }
    Ok(())
}
