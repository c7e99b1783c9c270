//! Starts a helper as a new run of this program, which has none of its maker's memory or environment.
//!
//! A fork would hold every secret that its maker has read. So a helper that goes on to read what a workload sends
//! starts this way, and knows only its [`Job`]. Unlike a fork, this also works from a process that has threads.

use std::env;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use nix::sched::CloneFlags;
use nix::unistd::{Pid, getegid, geteuid};
use rustix::process::{Resource, Rlimit, getrlimit};
use rustix::stdio::{stderr, stdin, stdout};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::descriptors::{LIMIT_OF_JOBS, restore_limit};
use super::{Channel, Child, Given, Helper, Life, Starting, jail};
use crate::error::{Context, Result, unless};
use crate::{input, log};

/// The hidden command. The job's name follows it.
pub const COMMAND: &str = "helper";

/// The path that this binary was started from, once `/proc/self/exe` leads to a protected copy instead.
pub static PROTECTED_BINARY: OnceLock<PathBuf> = OnceLock::new();

/// All that a helper is told. The `cli` crate lists every job.
pub trait Job: Serialize + DeserializeOwned {
    const NAME: &str;

    fn helper(&self) -> Helper;

    /// The helper's whole life, as for [`Helper::fork`]. `descriptors` are those that [`Self::spawn`] was given.
    fn run(self, descriptors: Vec<OwnedFd>, maker: Channel) -> Option<u8>;

    /// `label` shows in `ps`. Of `given`, `kept` is not used. With a new user namespace, the helper is its root.
    fn spawn(&self, label: &str, given: Given, descriptors: &[BorrowedFd]) -> Result<Starting> {
        let helper = self.helper();
        let (channel, theirs) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("stockade").args([COMMAND, Self::NAME, label]);
        command.stdin(OwnedFd::from(theirs));
        if helper.jail.is_some() {
            // They say where programs are, and where an ordinary user's data is.
            let kept = ["PATH", "HOME", "XDG_DATA_HOME"]
                .map(|name| env::var_os(name).map(|it| (name, it)));
            command.env_clear().envs(kept.into_iter().flatten());
        }
        let child = execute(command, &given).with_context(|| format!("start {}", helper.name))?;
        let start = Start {
            job: self,
            maker: std::process::id() as i32,
            binary: PROTECTED_BINARY.get().map(Into::into),
            log: log::settings(),
            most_descriptors: LIMIT_OF_JOBS.get().copied(),
        };
        let null = helper.null_streams.then(super::helper::null).transpose()?;
        let inherited = [stdin(), stdout(), stderr()];
        let own = null.as_ref().map_or(inherited, |it| [it.as_fd(); 3]);
        let streams = [0, 1, 2].map(|number| given.streams[number].unwrap_or(own[number]));
        // If it has died, its silence says why.
        let sent = channel.send_with(&start, &[&streams, descriptors].concat());
        unless(&[libc::EPIPE, libc::ECONNRESET], sent)
            .with_context(|| format!("instruct {}", helper.name))?;
        Ok(Starting {
            name: helper.name,
            child,
            channel,
        })
    }
}

/// The first message. It brings the three standard streams, and then the job's descriptors.
#[derive(Serialize, Deserialize)]
struct Start<J> {
    job: J,
    maker: i32,
    binary: Option<OsString>,
    log: log::Settings,
    most_descriptors: Option<u64>,
}

fn execute(mut command: Command, given: &Given) -> Result<Child> {
    if given.namespaces.is_none() && given.cgroup.is_none() {
        return Child::spawn(&mut command);
    }
    let flags = given.namespaces.unwrap_or(CloneFlags::empty());
    let own = [geteuid().as_raw(), getegid().as_raw()];
    let child = || {
        // Only the namespace's root keeps its capabilities through `execve`.
        let has_users = flags.contains(CloneFlags::CLONE_NEWUSER);
        let mapped = has_users.then(|| jail::map_own_ids([0, 0], own));
        let unmapped = mapped.and_then(Result::err);
        log::error(unmapped.unwrap_or_else(|| command.exec().into()));
        u8::MAX
    };
    let (pid, _) = sys::process::clone(flags, given.cgroup, (), child)?;
    Ok(Child(pid))
}

/// The entry point of a process that [`Job::spawn`] has started. Returns its exit status.
pub fn main<J: Job>() -> Result<u8> {
    // An engine may have left descriptors open in the maker.
    for path in input::list("/proc/self/fd")? {
        let number = path.file_name().and_then(|it| it.to_str()?.parse().ok());
        drop(number.map(sys::fd::adopt));
    }
    let maker = Channel::from(UnixStream::from(stdin().try_clone_to_owned()?));
    let heard = maker.receive_with::<Start<J>>().ok().flatten();
    let (start, mut streams) = heard
        .filter(|(_, fds)| fds.len() >= 3)
        .context("only Stockade runs this command")?;
    let descriptors = streams.split_off(3);
    start.binary.map(|it| PROTECTED_BINARY.set(it.into()));
    log::restore(start.log);
    if let current @ Some(_) = start.most_descriptors {
        let maximum = getrlimit(Resource::Nofile).maximum;
        restore_limit(Rlimit { current, maximum })?;
    }
    let helper = start.job.helper();
    let given = Given {
        streams: [0, 1, 2].map(|number| Some(streams[number].as_fd())),
        ..Given::default()
    };
    let tied_to = (helper.life == Life::Tied).then_some(Pid::from_raw(start.maker));
    if let Err(error) = helper.settle(&given, tied_to, &maker) {
        let status = maker.conclude(Err(error).context(helper.name));
        return Ok(status.unwrap_or(u8::MAX));
    }
    drop(streams);
    if helper.jail.is_some() {
        jail::declare_free_of_secrets();
    }
    // Until it is ready, its warnings are its maker's.
    let copy = Channel::from(UnixStream::from(maker.as_fd().try_clone_to_owned()?));
    log::divert_warnings(move |text| drop(copy.warn(text)));
    Ok(start.job.run(descriptors, maker).unwrap_or(u8::MAX))
}
