//! What gVisor and the microVM have in common: a kernel, one export of the host's files, and Stockade's init, which
//! makes each container and runs each exec.
//!
//! A guest belongs to the container that booted it or took it as a spare, is found through that container's folder,
//! and dies with its monitor.

mod export;
mod fences;
mod held;
mod network;
mod remote;
mod translate;

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub use self::export::{Export, FileServer, View};
pub use self::held::Held;
pub use self::network::{connect, ensure_owners_network};
pub use self::remote::Remote;
use super::Io;
use super::console::Console;
use super::monitor::Stdio;
use super::protocol::{Reply, Request, Session, Workload};
use crate::store::{Container, spares};
use base::error::{Context, Result};
use base::gate::Starter;
use base::input::MIB;
use base::log;
use linux::network::hop::cards::Card;

/// A container in another's guest has only its monitors on the host.
pub const MEMORY_OF_MONITORS: u64 = 32 * MIB;

/// One guest, as any command reaches it.
pub trait Machine {
    /// What to call it, after "its".
    fn title(&self) -> &'static str;

    fn folder(&self) -> &Path;

    fn session(&self, stdio: Option<Stdio>) -> Result<Session>;

    fn file_server(&self) -> Result<FileServer>;

    /// Where the guest finds the container's root, and where it finds its binds.
    fn views(&self, container: &Container, workload: &Workload) -> [View; 2];

    /// Makes the changes to a request that are particular to this kernel.
    fn adapt(&self, _container: &Container, _workload: &mut Workload) -> Result<()> {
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

/// A guest in its owner's monitor, and in that monitor's cgroup.
pub trait Boot {
    /// Boots it, unless there is a `spare`.
    fn boot(&mut self, spare: Option<Held>, console: &Console) -> Result<Held>;

    /// The last step before the first workload. Docker sets the network up only just before, which is also when a
    /// gateway starts.
    fn connect(&mut self, held: &mut Held, console: &Console) -> Result<Connected>;

    /// How often to call [`Self::look`].
    fn period(&self) -> Option<Duration> {
        None
    }

    /// Fails if the guest has to end.
    fn look(&mut self) -> Result<()> {
        Ok(())
    }

    /// The limit of the monitor's cgroup, if the guest's kernel kills for memory by itself.
    fn memory_on_host(&self) -> Option<u64> {
        None
    }
}

/// What is left to do in the guest.
#[derive(Default)]
pub struct Connected {
    /// Its container has to be created again, with what is known now.
    pub is_outdated: bool,
    pub cards: Option<Vec<Card>>,
}

/// If the container has taken a spare guest, has its `folder` for a guest lead to the spare's.
pub fn link_to_spare(container: &Container, folder: &str, io: &Io) -> Result<()> {
    let target = Path::new(spares::LINK).join(folder);
    let link = |_| rustix::fs::symlinkat(&target, &container.folder, folder);
    io.spare
        .as_ref()
        .map_or(Ok(()), link)
        .context("link to the spare guest")
}

/// Whether any of the files that a guest is made from has changed since `spare` was booted.
pub fn has_changed(spare: &Container, files: impl IntoIterator<Item = PathBuf>) -> bool {
    let is_newer = |file: std::fs::Metadata| {
        let changed = Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
        SystemTime::UNIX_EPOCH + changed > spare.record.created
    };
    files
        .into_iter()
        .any(|it| it.metadata().map_or(true, is_newer))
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
