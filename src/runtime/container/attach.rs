//! Connects a new process to its caller: stdio, terminal, pid file and sockets.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::process::Uid;

use super::foreground::Foreground;
use super::notify::Notify;
use crate::backend::protocol::LINK;
use crate::backend::{Io, Spawned};
use crate::plan::ProcessPlan;
use crate::store::Container;
use base::error::{Context, Result, ensure};
use base::link::relay::{self, RelayJob};
use base::process::{Child, Ending, Given, Job, Running};
use base::{fd, socket};
use policy::Choice;
use policy::abilities::{DESCRIPTORS, HOST_PROCESSES};

/// The flags that `create`, `run` and `exec` share.
#[derive(Debug, Default)]
pub struct Attach {
    /// The standard streams of a detached process, where they are not the caller's.
    pub streams: [Option<OwnedFd>; 3],
    /// For a sandbox's init on the host's kernel: its descriptor 3.
    pub extra: Option<OwnedFd>,
    /// Its standard input and output are a link, whose relay listens in its state folder.
    pub has_link: bool,
    pub detach: bool,
    pub console_socket: Option<PathBuf>,
    pub pidfd_socket: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    pub preserve_fds: u32,
}

/// A child of this process that waits at its gate. Dropping it kills it.
pub(super) struct Attached {
    child: Child,
    pub process: Running,
    foreground: Option<Foreground>,
    pub notify: Option<Notify>,
}

impl Attach {
    pub(super) fn check(&self, terminal: bool) -> Result<()> {
        let has_socket = self.console_socket.is_some();
        let needs_socket = self.detach && terminal;
        ensure!(
            has_socket || !needs_socket,
            "cannot allocate tty if stockade will detach without setting console socket"
        );
        ensure!(
            needs_socket || !has_socket,
            "cannot use console socket if stockade will not detach or allocate tty"
        );
        // A number that is not open would come to be one of the runtime's own.
        for number in (3..).take(self.preserve_fds as usize) {
            ensure!(
                sys::fd::is_inherited(number),
                "--preserve-fds: descriptor {number} is not open"
            );
        }
        sys::fd::close_on_exec_from(self.preserve_fds + 3)
            .context("mark the caller's descriptors close-on-exec")
    }

    /// Makes the process with `spawn`, calls `record_it`, and then tells the caller about it. After
    /// a failure the process is gone. `role` is what runc sends with a pidfd.
    pub(super) fn spawn(
        self,
        container: &Container,
        plan: &ProcessPlan,
        role: &str,
        spawn: impl FnOnce(Io) -> Result<Spawned>,
        record_it: impl FnOnce() -> Result<()>,
    ) -> Result<Attached> {
        let Choice { tier, backend, .. } = *container.record.choice();
        if self.preserve_fds > 0 {
            backend.require(&DESCRIPTORS, tier)?;
        }
        let mut io = Io {
            stdio: self.streams,
            preserved: self.preserve_fds,
            extra: Vec::from_iter(self.extra),
            is_in_foreground: !self.detach,
            ..Io::default()
        };
        let mut foreground = (!self.detach).then(Foreground::new).transpose()?;
        let is_native = backend.can(&HOST_PROCESSES);
        if self.has_link {
            let listener = socket::listen_privately(container.folder.path(), LINK)?;
            match is_native {
                true => start_relay(&container.record.id, listener, &mut io)?,
                false => io.link = Some(listener),
            }
        }
        match foreground.as_mut().filter(|_| plan.terminal.is_none()) {
            Some(foreground) if is_native => foreground.pipe_streams(&mut io)?,
            Some(foreground) => foreground.pipe_files(&mut io)?,
            None => {}
        }
        let is_other_user = || plan.host_uid != rustix::process::geteuid().as_raw();
        if plan.terminal.is_none() && is_native && is_other_user() {
            hand_over_streams(&io, plan.host_uid);
        }
        let spawned = spawn(io)?;
        let pid = spawned.child.pid();
        let process = Running::open(pid).context("hold the container's process")?;

        match (spawned.terminal, &mut foreground, &self.console_socket) {
            (Some(master), Some(foreground), _) => foreground.use_terminal(master)?,
            (Some(master), None, Some(path)) => {
                deliver(path, b"/dev/ptmx", master.as_fd()).context("--console-socket")?
            }
            _ => {}
        }
        if let Some(path) = &self.pidfd_socket {
            deliver(path, role.as_bytes(), process.as_fd()).context("--pidfd-socket")?;
        }
        let pid_file = self.pid_file.map(|path| write_pid_file(&path, pid));
        let pid_file = pid_file.transpose()?;
        record_it()
            .inspect_err(|_| drop(pid_file.as_ref().map(|(_, path)| fs::remove_file(path))))?;
        Ok(Attached {
            child: spawned.child,
            process,
            foreground,
            notify: None,
        })
    }
}

impl Attached {
    /// Waits for the process, unless it is detached.
    pub fn wait(self) -> Result<Ending> {
        let Some(foreground) = self.foreground else {
            self.child.release();
            self.notify.map_or(Ok(()), |it| it.wait(&self.process))?;
            return Ok(Ending::exited(0));
        };
        foreground.wait(self.child, &self.process, self.notify)
    }

    /// Leaves the process for the caller to reap.
    pub fn release(self) -> Running {
        self.child.release();
        self.process
    }
}

/// A guest's monitor is the relay too. Without one, the relay is a process of its own.
fn start_relay(id: &str, listener: UnixListener, io: &mut Io) -> Result<()> {
    let ([input, output], [from_init, to_init]) = relay::pipes()?;
    (io.stdio[0], io.stdio[1]) = (Some(input), Some(output));
    let descriptors = [from_init.as_fd(), to_init.as_fd(), listener.as_fd()];
    let starting = RelayJob(Vec::new()).spawn(id, Given::default(), &descriptors)?;
    starting.ready()?.release();
    Ok(())
}

/// Opening `/dev/stdout` checks the owner of what is behind it, so pipes and log files become the
/// user's. A file that is only to be read never does: its owner could make it writable.
fn hand_over_streams(io: &Io, uid: u32) {
    use rustix::stdio::{stderr, stdin, stdout};
    let inherited = [stdin(), stdout(), stderr()];
    for (number, (replacement, inherited)) in io.stdio.iter().zip(inherited).enumerate() {
        let stream = replacement.as_ref().map_or(inherited, AsFd::as_fd);
        let is_writable = |flags| flags & OFlags::RWMODE != OFlags::RDONLY;
        let is_written = || number > 0 && rustix::fs::fcntl_getfl(stream).is_ok_and(is_writable);
        if fd::kind(stream).is_ok_and(|kind| kind.is_fifo() || (kind.is_file() && is_written())) {
            // If the runtime may not change the owner, the descriptor itself still works.
            let _ = rustix::fs::fchown(stream, Some(Uid::from_raw(uid)), None);
        }
    }
}

/// Whoever watches for the file never sees it half written. Returns it as `fd::beside` does.
fn write_pid_file(path: &Path, pid: Pid) -> Result<(OwnedFd, PathBuf)> {
    let write = || -> Result<_> {
        let (folder, path) = fd::beside(path, fd::Links::Roots)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let draft = path.with_file_name(format!(".{name}.{pid}"));
        fs::File::create_new(&draft)
            .and_then(|mut file| std::io::Write::write_all(&mut file, pid.to_string().as_bytes()))
            .and_then(|()| fs::rename(&draft, &path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok((folder, path))
    };
    write().with_context(|| format!("write the pid file {}", path.display()))
}

/// Sends a descriptor to a socket that the caller named.
fn deliver(path: &Path, bytes: &[u8], sent: BorrowedFd) -> Result<()> {
    let socket = fd::open_following(path, OFlags::PATH, Mode::empty(), fd::Links::Roots);
    socket
        .and_then(|it| socket::deliver(fd::path(&it).as_ref(), bytes, sent))
        .with_context(|| format!("connect to {}", path.display()))
}
