//! The life of gVisor's init, which keeps a process waiting for the host's next session.

use std::io::PipeReader;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::mount::UnmountFlags;
use rustix::process::{Uid, WaitOptions};
use rustix::stdio::stdin;

use crate::gvisor::{Cgroup, Nursery, mount_proc};
use crate::session::Session;
use base::error::{Context, Result, ensure};
use base::process::{Channel, Signals, null, release_streams};
use base::pump::Pumps;
use base::{log, poll, socket};

/// The real users of the init and of its sessions, which no workload has. A root that a workload keeps can therefore
/// not signal a process that is still being confined. They differ because gVisor counts a root's processes together
/// with the first that a session forked, and the sessions themselves must not count against a workload's cap.
const OF_INIT: Uid = Uid::from_raw_unchecked(u32::MAX - 2);
const OF_SESSIONS: Uid = Uid::from_raw_unchecked(u32::MAX - 3);

fn act_as(user: Uid) -> Result<()> {
    rustix::thread::set_thread_res_uid(user, Uid::ROOT, user).context("take the init's user")?;
    nix::sys::prctl::set_dumpable(false).context("become non-dumpable")
}

/// How long the init leaves the CPU to a session before it makes the next one's process.
const RESPITE: Duration = Duration::from_millis(30);

/// Standard input is a socket of the host's. Each message there is a session, with its channel and its streams.
pub fn main() -> Result<u8> {
    base::flood::IS_WORTH_IT.store(true, std::sync::atomic::Ordering::Relaxed);
    ensure!(
        crate::is_gvisor(),
        "this is the first process of a gVisor guest, and can't be run by hand"
    );
    act_as(OF_INIT)?;
    SigSet::all().thread_block()?;
    let signals = Signals::catch(Signal::SIGCHLD.into())?;
    rustix::mount::unmount("/proc", UnmountFlags::DETACH).context("unmount runsc's /proc")?;
    mount_proc("/proc")?;
    // In a guest that an earlier release booted, the first container may have to share the init's pid namespace.
    let mut standby = Some(stand_by(rustix::process::getpid().is_init())?);
    let (mut served, mut due) = (0, None);
    loop {
        let watched = [
            standby.as_ref().map_or(stdin(), AsFd::as_fd),
            signals.as_fd(),
        ];
        let ready = poll::ready(watched.map(poll::input), due.map(poll::until))?;
        let is_due = due.take_if(|it| *it <= Instant::now()).is_some();
        if ready[0] && standby.take().is_some() {
            served += 1;
            // Most guests that have had a second session will have more.
            due = (served > 1).then(|| Instant::now() + RESPITE);
        } else if standby.is_none() && (ready[0] || is_due) {
            // After a failure, a session that waits is tried again until the host gives up.
            let rest = |error| {
                log::error(error);
                std::thread::sleep(RESPITE)
            };
            standby = stand_by(false).map_err(rest).ok();
        }
        if ready[1] {
            signals.next()?;
            reap();
        }
    }
}

/// Forks the process for the next session. The pipe that is returned hangs up once that has begun. With
/// `expects_container`, it prepares for one if no session comes soon.
fn stand_by(expects_container: bool) -> Result<PipeReader> {
    let (begun, mut waiting) = std::io::pipe().map(|(read, write)| (read, Some(write)))?;
    let mut serve = || -> Result<u8> {
        act_as(OF_SESSIONS)?;
        let mailbox = stdin().try_clone_to_owned()?;
        release_streams()?;
        let has_request = |time| poll::ready([poll::input(mailbox.as_fd())], time).map(|it| it[0]);
        let has_time = expects_container && !has_request(Some(RESPITE))?;
        let nursery = has_time.then(make_ahead).transpose()?;
        has_request(None)?;
        let (_, descriptors) = socket::receive({ mailbox }.as_fd(), &mut [0])?;
        waiting = None;
        let mut given = descriptors.into_iter();
        let channel = UnixStream::from(given.next().context("a session has no channel")?);
        let mut stream = || -> Result<OwnedFd> { given.next().map_or_else(null, Ok) };
        let mut session = Session::new(channel.into(), [stream()?, stream()?, stream()?]);
        session.nursery = nursery;
        session.serve(&mut Pumps::default())
    };
    let forked = sys::process::plain_fork(|| serve().map(|_| 0).unwrap_or(1));
    forked.map(|_| begun).context("start a session")
}

/// What a spare guest can do for its container before it knows anything of that.
fn make_ahead() -> Result<(Nursery, Channel)> {
    // gVisor takes milliseconds to make an address space, and keeps those of the processes that have ended.
    let idle = || {
        sys::process::plain_fork(|| {
            std::thread::sleep(RESPITE / 4);
            0
        })
    };
    for child in [idle()?, idle()?] {
        base::process::wait(child)?;
    }
    Nursery::open()
}

/// The host's OOM killer can take a session away, and its container must not outlive it.
fn reap() {
    while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        if status.exit_status() != Some(0) {
            Cgroup::of_session(Pid::from_raw(pid.as_raw_pid())).remove();
        }
    }
}
