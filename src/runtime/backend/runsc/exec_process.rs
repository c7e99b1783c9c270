//! Starts one more process in a running container.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FlockOperation, flock};

use super::control::{Control, EVERY_CONTAINER, Task};
use super::guest_limits::{GuestLimits, ProcessCap};
use super::handshake::{Handshake, Order};
use super::kill_switch::KillSwitch;
use super::workload::{Origin, Tie, Watched};
use super::{STARTED, connect, guest_id, launcher, process_cap, with_owner};
use crate::backend::Exec;
use crate::backend::monitor::Stdio;
use crate::plan::ProcessPlan;
use crate::store::Container;
use base::error::{Cause, Context, Result};

pub struct ExecProcess<'a> {
    pub container: &'a Container,
    pub exec: Exec<'a>,
}

impl Origin for ExecProcess<'_> {
    fn launch(&mut self, stdio: Stdio) -> Result<Watched> {
        let Self { container, exec } = *self;
        let control = connect(container)?;
        let cap = process_cap(container, container.record.resources())?;
        let streams = stdio.each_ref().map(AsFd::as_fd);
        // Execs take turns, so that two can't both count the threads and then take the last place.
        let lock = with_owner(container, |owner| owner.folder.path().join(STARTED))?;
        let turn = File::open(lock).or_not_running("find its guest")?;
        flock(&turn, FlockOperation::LockExclusive).context("wait for another exec")?;
        cap.ensure_room(control.threads(EVERY_CONTAINER)?)?;
        let (task, handshake) = start_launcher(&control, container, streams, Some(exec.plan))?;
        drop(turn);
        drop(stdio);
        let tie = Tie::Exec(KillSwitch::arm(&control, &task)?);
        let watched = Watched::new(container, task, tie)?;
        handshake.await_launcher(watched.ended())?;
        let order = launcher::request(exec.confined, cap, None);
        handshake.send(&order, watched.ended())?;
        Ok(watched)
    }
}

/// Has the launcher change the limits of a running container in the guest.
pub fn set_limits(
    container: &Container,
    limits: GuestLimits,
    cap: Option<ProcessCap>,
) -> Result<()> {
    let control = connect(container)?;
    let (unused, _) = std::io::pipe().context("make a pipe")?;
    let (task, handshake) = start_launcher(&control, container, [unused.as_fd(); 3], None)?;
    control.await_exit(&task)?;
    handshake.await_launcher(control.as_fd())?;
    handshake.send(&Order::SetLimits(limits, cap), control.as_fd())?;
    control.exit_status().map(drop)
}

/// Starts a launcher in the container, to become the process of `plan`, or with no plan to set limits.
fn start_launcher(
    control: &Control,
    container: &Container,
    streams: [BorrowedFd; 3],
    plan: Option<&ProcessPlan>,
) -> Result<(Task, Handshake)> {
    let pipe = || std::io::pipe().context("make a pipe");
    let (their_request, request) = pipe()?;
    let (reports, their_reports) = pipe()?;
    for end in [request.as_fd(), reports.as_fd()] {
        rustix::io::ioctl_fionbio(end, true).context("set up a pipe")?;
    }
    let folder = container.folder.read(STARTED)?;
    let folder = folder.ok_or(Cause::NotRunning(None))?;
    let command = launcher::command(&String::from_utf8_lossy(&folder));
    let files = [
        &streams[..],
        &[their_request.as_fd(), their_reports.as_fd()],
    ]
    .concat();
    let id = guest_id(&container.record);
    let kept = plan.map(|it| it.credentials.capabilities);
    let capabilities = launcher::capabilities(kept.unwrap_or_default());
    let terminal = plan.is_some_and(|it| it.terminal.is_some());
    let task = control.execute(&id, &command, capabilities, &files, terminal)?;
    let [request, reports] = [OwnedFd::from(request), reports.into()].map(File::from);
    Ok((task, Handshake { request, reports }))
}
