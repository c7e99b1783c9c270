//! Tells a service manager that a workload is ready, once the workload says so.
//!
//! The workload has a socket of its own, and none of its text is passed on: with the manager's it could name
//! any process as the service's, or have descriptors stored.

use std::env;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use nix::unistd::Pid;

use crate::store::Folder;
use base::error::{Context, Result};
use base::process::Running;
use base::{fd, log, poll, socket};
use policy::NOTIFY_SOCKET;

const VARIABLE: &str = "NOTIFY_SOCKET";
const PATIENCE: Duration = Duration::from_secs(5);

pub fn is_awaited() -> bool {
    env::var_os(VARIABLE).is_some_and(|it| !it.is_empty())
}

pub(super) fn make_folder(folder: &Folder) -> Result<()> {
    let path = folder.path().join(NOTIFY_SOCKET.0);
    fs::create_dir(&path)
        .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o755)))
        .context("make the folder for NOTIFY_SOCKET")
}

pub(super) struct Notify {
    socket: UnixDatagram,
    has_told: bool,
}

impl Notify {
    /// Call it before the gate opens. `None` unless this command and the container's `create` both had a manager.
    pub fn listen(folder: &Folder) -> Result<Option<Self>> {
        let (place, name) = NOTIFY_SOCKET;
        if !is_awaited() || !folder.has(place) {
            return Ok(None);
        }
        let bind = |place: File| {
            let path = format!("{}/{name}", fd::path(&place));
            // A `start` that was killed may have left one.
            let _ = fs::remove_file(&path);
            let socket = UnixDatagram::bind(&path)?;
            fs::set_permissions(&path, PermissionsExt::from_mode(0o777))?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let socket = File::open(folder.path().join(place))
            .and_then(bind)
            .context("make the container's NOTIFY_SOCKET")?;
        Ok(Some(Self {
            socket,
            has_told: false,
        }))
    }

    /// Takes one message, if there is one. `main` is the process for the manager to watch.
    pub fn hear(&mut self, main: Pid) {
        let mut message = [0; 4096];
        let length = self.socket.recv(&mut message).unwrap_or(0);
        let mut lines = message[..length].split(|&byte| byte == b'\n');
        let is_ready = lines.any(|line| line == b"READY=1");
        if is_ready && !std::mem::replace(&mut self.has_told, true) {
            tell(main)
                .context("tell NOTIFY_SOCKET that the container is ready")
                .unwrap_or_else(log::warn);
        }
    }

    /// For a command that leaves the container running: returns once it is ready, or has ended.
    pub fn wait(mut self, init: &Running) -> Result<()> {
        while !self.has_told && poll::ready([self.as_fd(), init.as_fd()].map(poll::input), None)?[0]
        {
            self.hear(init.pid);
        }
        Ok(())
    }
}

impl AsFd for Notify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The manager heeds a message only while its sender lives, and closes a barrier's pipe once it has got that far.
fn tell(main: Pid) -> Result<()> {
    let name = env::var_os(VARIABLE).unwrap_or_default();
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&name),
    };
    let manager = UnixDatagram::unbound()?;
    manager.connect_addr(&address?)?;
    manager.set_write_timeout(Some(PATIENCE))?;
    manager.send(format!("READY=1\nMAINPID={main}\n").as_bytes())?;
    let (closed, barrier) = std::io::pipe()?;
    socket::send(manager.as_fd(), b"BARRIER=1", &[barrier.as_fd()])?;
    drop(barrier);
    poll::ready([poll::input(closed.as_fd())], Some(PATIENCE))?;
    Ok(())
}
