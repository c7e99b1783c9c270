//! The runtime's side of making a process: it forks, answers, and cleans up after a failure.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::CloneFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use oci_spec::runtime::{ContainerProcessState, ContainerState};

use super::channel::{Channel, Message};
use crate::backend::Spawned;
use crate::bundle::OCI_VERSION;
use crate::error::{Context, Error, Result};
use crate::hooks::Subject;
use crate::plan::ProcessPlan;
use crate::{host, log, socket, sys};

/// Dropping it before `finish` has succeeded kills the process.
pub struct Supervisor {
    pub channel: Channel,
    /// The child that is to become the workload, as far as is known. `None` once it is reaped.
    pid: Option<Pid>,
}

impl Supervisor {
    /// `child` gets its end of the channel, and reports its own failure through it.
    pub fn fork(
        flags: CloneFlags,
        cgroup: Option<BorrowedFd>,
        child: impl FnOnce(Channel) -> u8,
    ) -> Result<Self> {
        let (ours, theirs) = Channel::pair()?;
        let mut ours = Some(ours);
        let pid = sys::process::clone(flags, cgroup, || {
            // With this copy closed, the child notices if the runtime dies.
            ours = None;
            child(theirs)
        });
        let pid = pid.context("start the container's process")?;
        Ok(Self {
            channel: ours.context("lost the channel")?,
            pid: Some(pid),
        })
    }

    pub fn pid(&self) -> Result<Pid> {
        self.pid.context("the container's process is gone")
    }

    /// Serves the child until it is ready. `handle` gets the messages that wait for an answer,
    /// with the child's pid, and returns the descriptor to answer with.
    pub fn finish(
        mut self,
        plan: &ProcessPlan,
        subject: Option<(Subject, ContainerState, Option<Pid>)>,
        mut handle: impl FnMut(Message, Option<OwnedFd>, Pid) -> Result<Option<OwnedFd>>,
    ) -> Result<Spawned> {
        let mut terminal = None;
        loop {
            let pid = self.pid()?;
            let Some((message, fd)) = self.channel.receive()? else {
                self.pid = None;
                return Err(died(host::wait(pid)?));
            };
            match message {
                Message::Ready => {
                    self.pid = None;
                    return Ok(Spawned { pid, terminal });
                }
                Message::Failed(error) => return Err(error),
                Message::Warning(text) => log::warn(text),
                Message::Terminal => terminal = fd,
                Message::Listener => {
                    let (subject, status, init) =
                        subject.context("only a container can have a seccomp agent")?;
                    let state = subject.state(status, init.or(Some(pid)));
                    hand_to_agent(
                        plan,
                        state,
                        pid,
                        fd.context("the seccomp listener was lost")?,
                    )?;
                }
                Message::Forked(real) => {
                    self.pid = Some(Pid::from_raw(real));
                    host::wait(pid)?;
                    handle(message, None, Pid::from_raw(real))?;
                    self.channel.answer(None)?;
                }
                _ => self
                    .channel
                    .answer(handle(message, fd, pid)?.as_ref().map(AsFd::as_fd))?,
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // It is an unreaped child, so its pid is still its own. A frozen one can't die yet, and is
        // left to whoever destroys its cgroup.
        if let Some(pid) = self.pid
            && let Ok(child) = host::Running::open(pid)
            && kill(pid, Signal::SIGKILL).is_ok()
            && child.exits_within(std::time::Duration::from_secs(2)) == Ok(true)
        {
            let _ = host::wait(pid);
        }
    }
}

fn died(status: u8) -> Error {
    Error::new(match i32::from(status) - 128 {
        libc::SIGKILL => {
            "container init was OOM-killed (memory limit too low?), or killed from outside".into()
        }
        libc::SIGSYS => {
            "the container's process was killed by its seccomp filter before it could start".into()
        }
        _ => format!("the container's process ended with status {status} before it could start"),
    })
}

fn hand_to_agent(
    plan: &ProcessPlan,
    state: oci_spec::runtime::State,
    pid: Pid,
    listener: OwnedFd,
) -> Result<()> {
    let agent = plan
        .filter
        .as_ref()
        .and_then(|filter| filter.listener())
        .context("no seccomp agent is set")?;
    let mut message = ContainerProcessState::default();
    message
        .set_version(OCI_VERSION.into())
        .set_fds(vec!["seccompFd".into()])
        .set_pid(pid.as_raw())
        .set_metadata(Some(agent.metadata.clone()).filter(|metadata| !metadata.is_empty()))
        .set_state(state);
    socket::deliver(
        Path::new(&agent.path),
        &serde_json::to_vec(&message)?,
        listener.as_fd(),
    )
    .context("failed to connect with seccomp agent specified in the seccomp profile")
}
