//! Makes a process as its declaration says.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid};
use rustix::thread::CapabilitySet;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::child::Child;
use super::jail;
use super::starting::Starting;
use crate::error::{Context, Result, ensure};
use crate::log;

/// One kind of process. They are all in [`super::helpers`].
#[derive(Clone, Copy)]
pub struct Helper {
    /// As errors call it.
    pub name: &'static str,
    /// As `ps` calls it. `None` keeps its maker's name.
    pub title: Option<&'static CStr>,
    pub life: Life,
    /// Whether it leaves its maker's session, and starts with the default for every signal.
    pub own_session: bool,
    /// Whether a standard stream that it is not given is `/dev/null`, rather than its maker's. An engine
    /// waits until nobody holds a container's.
    pub null_streams: bool,
    /// The system calls that its jail allows beyond the common ones. `None` keeps its maker's privileges.
    pub jail: Option<&'static [i64]>,
    /// Those that one use of it needs besides.
    pub more_calls: &'static [i64],
    /// What it keeps in that jail.
    pub capabilities: CapabilitySet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    /// It ends by itself, or its maker ends it.
    Own,
    /// The kernel kills it when its maker dies.
    Tied,
    /// It has to outlive its maker, so no signal but SIGKILL ends it and the OOM killer passes it over.
    Lasting,
}

/// What one process gets from its maker.
#[derive(Default)]
pub struct Given<'a> {
    pub streams: [Option<BorrowedFd<'a>>; 3],
    /// Every other descriptor is closed. `None` closes nothing.
    pub kept: Option<Vec<RawFd>>,
    /// The new namespaces and the v2 cgroup that it is born into.
    pub namespaces: Option<CloneFlags>,
    pub cgroup: Option<BorrowedFd<'a>>,
}

impl Given<'_> {
    pub fn only(kept: &[BorrowedFd]) -> Self {
        Self {
            kept: Some(kept.iter().map(AsRawFd::as_raw_fd).collect()),
            ..Self::default()
        }
    }
}

impl Helper {
    /// Returns once the process is in its jail, where it goes on to do `work`.
    pub fn start(&self, given: Given, work: impl FnOnce() -> Result<()>) -> Result<Child> {
        let life = |channel: Channel| {
            let jailed = self.enter_jail();
            // A lasting helper's work begins just when its maker is no longer there to be told.
            let is_on_guard = jailed.is_ok() && self.life == Life::Lasting;
            channel.conclude(jailed).or(is_on_guard.then_some(()))?;
            drop(channel);
            work().map_err(log::error).ok().map(|()| 0)
        };
        self.fork(given, life)?.ready()
    }

    /// Has the process do `work`, and returns the result once it has exited.
    pub fn call<T: Serialize + DeserializeOwned>(
        &self,
        given: Given,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let life = |channel: Channel| channel.give_result(self.enter_jail().and_then(|()| work()));
        self.fork(given, life)?.result()
    }

    /// For a process that has work to do before it is ready. It calls [`Self::enter_jail`] itself, and
    /// returns its exit status, or `None` after a failure.
    pub fn fork(&self, given: Given, life: impl FnOnce(Channel) -> Option<u8>) -> Result<Starting> {
        let (ours, theirs) = Channel::pair()?;
        let maker = (self.life == Life::Tied).then(getpid);
        let child = || {
            log::stop_diverting();
            let status = match self.settle(&given, maker, &theirs) {
                Ok(()) => life(theirs),
                Err(error) => theirs.conclude(Err(error).context(self.name)),
            };
            status.unwrap_or(u8::MAX)
        };
        let flags = given.namespaces.unwrap_or(CloneFlags::empty());
        let born = sys::process::clone(flags, given.cgroup, ours, child);
        let (pid, channel) = born.with_context(|| format!("start {}", self.name))?;
        Ok(Starting {
            name: self.name,
            child: Child(pid),
            channel,
        })
    }

    pub fn enter_jail(&self) -> Result<()> {
        self.enter_jail_with(None)
    }

    /// The jail holds `target`, a folder or a file of the host's, at [`jail::TARGET`].
    pub fn enter_jail_with(&self, target: Option<&Path>) -> Result<()> {
        let enter = |calls| {
            jail::enter(
                &[calls, self.more_calls].concat(),
                self.capabilities,
                target,
            )
        };
        let entered = self.jail.map_or(Ok(()), enter);
        entered.with_context(|| format!("confine {}", self.name))
    }

    pub(super) fn settle(
        &self,
        given: &Given,
        maker: Option<Pid>,
        channel: &Channel,
    ) -> Result<()> {
        if let Some(maker) = maker {
            prctl::set_pdeathsig(Signal::SIGKILL).context("tie it to its maker")?;
            // From a new pid namespace no parent shows. If it has ended, the report to it fails instead.
            let parents = [maker, Pid::from_raw(0)];
            ensure!(parents.contains(&getppid()), "its maker has ended");
        }
        self.title.map_or(Ok(()), prctl::set_name)?;
        if self.own_session {
            rustix::process::setsid().context("start a session")?;
            sys::process::reset_signals().context("reset the signals")?;
        }
        if self.life == Life::Lasting {
            SigSet::all().thread_block().context("block the signals")?;
            std::env::set_current_dir("/").context("leave the working folder")?;
            // It takes CAP_SYS_RESOURCE. Without that, this is still among the host's smallest processes.
            let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
        }
        if self.null_streams {
            release_streams()?;
        }
        for (number, stream) in (0..).zip(given.streams) {
            let placed = stream.map_or(Ok(()), |stream| sys::fd::place(stream, number));
            placed.context("set a standard stream")?;
        }
        let Some(kept) = &given.kept else {
            return Ok(());
        };
        let kept = [kept, &[channel.as_fd().as_raw_fd()][..]].concat();
        sys::fd::keep_only(3, kept).context("close its maker's descriptors")
    }
}

/// `/dev/null`, for reading and writing.
pub fn null() -> Result<OwnedFd> {
    let null = File::options().read(true).write(true).open("/dev/null");
    Ok(null.context("open /dev/null")?.into())
}

/// Lets go of the standard streams.
pub fn release_streams() -> Result<()> {
    let null = null()?;
    let released = (0..3).try_for_each(|number| sys::fd::place(null.as_fd(), number));
    released.context("close the standard streams")
}
