//! The init of a gVisor guest, which makes its containers.
//!
//! gVisor has mounts, namespaces and cgroups, but neither the calls that the native backend makes them with nor a way
//! to join a pid namespace. So the session of a container builds the root and keeps the pid namespace, and every
//! process in that namespace is forked by that session.
//!
//! ```text
//! init ---- session of a container ==== first process      pid 1 of a new namespace
//!    |                   ^         ==== exec
//!    '----- session of an exec
//! ```
//!
//! No workload can name the init or a session, since they are outside its pid namespace.

mod cgroup;
mod container;
mod newborn;
mod nursery;
mod process_cap;
mod root;
mod settings;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::mount::UnmountFlags;
use rustix::process::{Uid, WaitOptions};
use rustix::stdio::stdin;

use self::cgroup::Cgroup;
use self::container::Container;
pub use self::container::{create, exec};
use self::process_cap::ProcessCap;
use crate::session::Session;
use base::error::{Context, Result, bail, ensure};
use base::process::{Channel, Signals, null, release_streams};
use base::pump::Pumps;
use base::{log, poll, socket};
use runtime::backend::protocol::{Reply, Request};

/// The real users of the init and of its sessions, which no workload has. A root that a workload keeps can therefore
/// not signal a process that is still being confined. They differ because gVisor counts a root's processes together
/// with the first that a session forked, and the sessions themselves must not count against a workload's cap.
const OF_INIT: Uid = Uid::from_raw_unchecked(u32::MAX - 2);
const OF_SESSIONS: Uid = Uid::from_raw_unchecked(u32::MAX - 3);

fn act_as(user: Uid) -> Result<()> {
    rustix::thread::set_thread_res_uid(user, Uid::ROOT, user).context("take the init's user")?;
    nix::sys::prctl::set_dumpable(false).context("become non-dumpable")
}

/// Standard input is a socket of the host's. Each message there is a session, with its channel and its streams.
pub fn main() -> Result<u8> {
    ensure!(
        crate::is_gvisor(),
        "this is the first process of a gVisor guest, and can't be run by hand"
    );
    act_as(OF_INIT)?;
    SigSet::all().thread_block()?;
    let signals = Signals::catch(Signal::SIGCHLD.into())?;
    rustix::mount::unmount("/proc", UnmountFlags::DETACH).context("unmount runsc's /proc")?;
    root::mount_proc("/proc")?;
    loop {
        let ready = poll::ready([stdin(), signals.as_fd()].map(poll::input), None)?;
        if ready[0] {
            // The host sees the session end.
            accept().unwrap_or_else(log::error);
        }
        if ready[1] {
            signals.next()?;
            reap();
        }
    }
}

fn accept() -> Result<()> {
    let (_, descriptors) = socket::receive(stdin(), &mut [0]).context("hear from the host")?;
    let serve = || -> Result<u8> {
        release_streams()?;
        act_as(OF_SESSIONS)?;
        let mut given = descriptors.into_iter();
        let channel = UnixStream::from(given.next().context("a session has no channel")?);
        let mut stream = || -> Result<OwnedFd> { given.next().map_or_else(null, Ok) };
        let stdio = [stream()?, stream()?, stream()?];
        Session::new(channel.into(), stdio).serve(&mut Pumps::default())
    };
    let forked = sys::process::plain_fork(|| serve().map(|_| 0).unwrap_or(1));
    forked.map(drop).context("start a session")
}

/// The host's OOM killer can take a session away, and its container must not outlive it.
fn reap() {
    while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        if status.exit_status() != Some(0) {
            Cgroup::of_session(Pid::from_raw(pid.as_raw_pid())).remove();
        }
    }
}

pub fn answer(request: Request, host: &Channel) -> Result<Reply> {
    match request {
        Request::Kill { id, signal, all } => Container::get(&id)?.kill(signal, all),
        Request::Update { id, changes } => {
            if let Some(cap) = changes.pids.limit.and_then(ProcessCap::of)
                && !cap.impose()?
            {
                let why = "gVisor can't raise the cap of a running process, so the new one is only for later execs";
                host.send(&Reply::Warning(why.into()))?;
            }
            Container::get(&id)?.cgroup().show(&changes)?;
        }
        Request::Stats { .. } => return Ok(Reply::Threads(cgroup::threads_of_all()?)),
        Request::Delete { id } => Container::delete(&id)?,
        _ => bail!("that request needs a process"),
    }
    Ok(Reply::Done)
}
