//! What a process that is becoming a container needs of the runtime that made it.

use std::os::fd::{AsFd, OwnedFd};

use nix::unistd::Pid;
use oci_spec::runtime::{ContainerProcessState, State};
use serde::{Deserialize, Serialize};

use crate::plan::ProcessPlan;
use base::error::{Context, Result};
use base::socket;
use bundle::{NamespaceKind, OCI_VERSION};
use linux::enforce::rootfs::Source;

#[derive(Serialize, Deserialize)]
pub enum Need {
    /// The user or time namespace exists, and waits for its mappings and offsets.
    Mappings,
    /// The first child has made the real process.
    Forked,
    /// Comes with this namespace of the process, and is not answered.
    Held(NamespaceKind),
    /// Answered with a descriptor.
    Open(Source),
    /// Comes with the detached copy of the bind with this index, which waits for its mappings.
    Idmap(usize),
    /// The mounts are made, and wait for the runtime's hooks.
    Mounted,
    /// Comes with the seccomp listener, and is not answered.
    Listener,
}

pub fn hand_to_agent(
    plan: &ProcessPlan,
    state: Option<State>,
    pid: Pid,
    listener: Option<OwnedFd>,
) -> Result<()> {
    let agent = plan.filter.as_ref().and_then(|it| it.listener.as_ref());
    let agent = agent.context("no seccomp agent is set")?;
    let mut message = ContainerProcessState::default();
    message
        .set_version(OCI_VERSION.into())
        .set_fds(vec!["seccompFd".into()])
        .set_pid(pid.as_raw())
        .set_metadata(Some(agent.metadata.clone()).filter(|metadata| !metadata.is_empty()))
        .set_state(state.context("only a container can have a seccomp agent")?);
    let listener = listener.context("the seccomp listener was lost")?;
    let bytes = serde_json::to_vec(&message)?;
    socket::deliver(agent.path.as_ref(), &bytes, listener.as_fd())
        .context("failed to connect with seccomp agent specified in the seccomp profile")
}
