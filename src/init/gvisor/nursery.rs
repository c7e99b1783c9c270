//! How a process is born into a pid namespace: only the session that made the namespace can fork into it.
//!
//! Another session connects to that one, which forks and leaves the connection to its child. The child reads its order
//! there and reports there, and the parent adds the child's pid and, in the end, its status.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;

use super::newborn::{self, News};
use base::error::{Cause, Context, Result};
use base::process::Channel;
use runtime::backend::protocol::Reply;

/// A session's new pid namespace.
pub struct Nursery {
    listener: UnixListener,
    /// Each child that was forked for another session, and the connection to that session.
    children: BTreeMap<Pid, Channel>,
}

fn socket_of(session: Pid) -> PathBuf {
    format!("/run/nursery-{session}").into()
}

impl Nursery {
    /// Also returns the connection to the namespace's first process.
    pub fn open() -> Result<(Self, Channel)> {
        unshare(CloneFlags::CLONE_NEWPID).context("create a pid namespace")?;
        let path = socket_of(Pid::this());
        // A session that was killed may have had this pid.
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(path).context("listen for execs")?;
        let children = BTreeMap::new();
        Ok((Self { listener, children }, fork_here()?))
    }

    pub fn accept(&mut self) {
        // After any failure the other session sees its connection end.
        if let Ok((connection, _)) = self.listener.accept() {
            let channel = Channel::from(connection);
            if let Ok(child) = fork(&channel) {
                self.children.insert(child, channel);
            }
        }
    }

    pub fn reaped(&mut self, child: Pid, status: i32) {
        // The other session may be gone.
        let _ = (self.children.remove(&child)).map(|it| it.send(&News::Exited(status)));
    }
}

impl AsFd for Nursery {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Nursery {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(socket_of(Pid::this()));
    }
}

/// Returns the connection to a new process in the pid namespace that `session` has made.
pub fn fork_in(session: Pid) -> Result<Channel> {
    let connected = UnixStream::connect(socket_of(session)).ok();
    Ok(connected.ok_or(Cause::NotRunning(None))?.into())
}

/// Returns the connection to a new child of the caller's.
pub fn fork_here() -> Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    fork(&theirs).map(|_| ours)
}

fn fork(channel: &Channel) -> Result<Pid> {
    // gVisor lets any process that can see another open its descriptors.
    let life = || match sys::fd::keep_only(3, vec![channel.as_fd().as_raw_fd()]) {
        Ok(()) => newborn::live(channel),
        Err(_) => u8::MAX,
    };
    let child = sys::process::plain_fork(life).context("start the process")?;
    // If the other session is gone, the child finds that out too.
    let _ = channel.send(&News::Born(child.as_raw()));
    Ok(child)
}

/// Hears a new process until it waits at its gate. Returns its pid, and the two sides of its terminal if it has one.
/// Its warnings go on to the `host`, and `admit` gets its pid as soon as that is known.
pub fn await_ready(
    channel: &Channel,
    host: &Channel,
    mut admit: impl FnMut(Pid) -> Result<()>,
) -> Result<(Pid, Vec<OwnedFd>)> {
    let (mut pid, mut terminal, mut is_ready) = (None, Vec::new(), false);
    // It can fail because the process has, whose own report says more.
    let mut admitted = Ok(());
    loop {
        match channel.receive_with()? {
            Some((News::Born(number), _)) => admitted = admit(*pid.insert(Pid::from_raw(number))),
            Some((News::Terminal, sides)) => terminal = sides,
            Some((News::Warning(text), _)) => host.send(&Reply::Warning(text))?,
            Some((News::Ready, _)) => is_ready = true,
            Some((News::Failed(error), _)) => return Err(error),
            Some((News::Exited(_), _)) | None => {
                return None.or_not_running("it ended before the process could start");
            }
        }
        if let (Some(pid), true) = (pid, is_ready) {
            return admitted.map(|()| (pid, terminal));
        }
    }
}
