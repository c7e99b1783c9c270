//! What a monitor and the launcher say to each other, over one pipe each way.
//!
//! The launcher reports that it is there, and waits. The monitor makes sure that it can watch and
//! kill it, and only then sends its order. Executing the workload closes the launcher's pipe.
//!
//! A container keeps the launcher that it started with, so after an upgrade these messages pass
//! between two releases. Like the stored record, they may only gain fields that have a default.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use super::control::PATIENCE;
use super::guest_limits::{GuestLimits, ProcessCap};
use crate::store::format::Layers;
use base::error::{Context, Failure, Result, bail, ensure};
use base::{log, poll, text};
use bundle::{Process, Spec};

/// The names of the two pipes, for a launcher that finds them in a folder.
pub const REQUEST: &str = "request";
pub const REPORTS: &str = "reports";

/// The launcher's first byte.
pub const PRESENT: u8 = b'\n';

const LONGEST_REPORTS: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Launch(Box<Launch>),
    /// For `update`.
    SetLimits(GuestLimits, Option<ProcessCap>),
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub process: Process,
    pub layers: Layers,
    /// Only what applies inside the guest. For an exec, only what applies to a process.
    pub spec: Spec,
    pub process_cap: ProcessCap,
    /// The CPU quota that binds the process, as a number of CPUs.
    #[serde(default)]
    pub cpus: Option<f64>,
    /// What only a container's first process does.
    pub setup: Option<Setup>,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// For the state that hooks get.
    pub id: String,
    pub bundle: std::path::PathBuf,
    /// Paths beneath `/proc`, and their values.
    pub sysctls: Vec<(String, String)>,
    pub limits: GuestLimits,
    pub mounts_tmp: bool,
    #[serde(default)]
    pub mounts_queues: bool,
    /// Whether the bundle mounts nothing beneath `/proc`.
    #[serde(default)]
    pub owns_proc: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Warning(String),
    /// All that remains is to execute the workload, if there is one. A failure may still follow.
    Done,
    Failed(Failure),
}

/// The monitor's ends of the pipes. They don't block.
pub struct Handshake {
    pub request: File,
    pub reports: File,
}

impl Handshake {
    /// `ended` is readable if the launcher has died.
    pub fn await_launcher(&self, ended: BorrowedFd) -> Result<()> {
        let reports = poll::input(self.reports.as_fd());
        await_ready(reports, Some(ended), Some(Instant::now()))?;
        let mut first = [0];
        let present = matches!((&self.reports).read(&mut first), Ok(1)) && first == [PRESENT];
        ensure!(present, "Stockade's launcher did not start in gVisor");
        Ok(())
    }

    /// Returns once the order is done, or the workload has been executed.
    pub fn send(mut self, order: &Order, ended: BorrowedFd) -> Result<()> {
        // A hook may take as long as it likes.
        let has_hooks = matches!(order, Order::Launch(request) if !request.spec.hooks.start_container.is_empty());
        let since = (!has_hooks).then(Instant::now);
        let bytes = serde_json::to_vec(order)?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            await_ready(poll::room(self.request.as_fd()), Some(ended), since)?;
            let count = self.request.write(rest).context("instruct the launcher")?;
            rest = &rest[count..];
        }
        drop(self.request);

        let mut reports = Vec::new();
        let mut chunk = [0; 1024];
        loop {
            await_ready(poll::input(self.reports.as_fd()), None, since)?;
            let count = self.reports.read(&mut chunk);
            match count.context("hear from the launcher")? {
                0 => return conclude(&reports),
                count => reports.extend(&chunk[..count]),
            }
            ensure!(
                reports.len() <= LONGEST_REPORTS,
                "the launcher's report is too long"
            );
        }
    }
}

fn conclude(reports: &[u8]) -> Result<()> {
    let mut done = false;
    for report in serde_json::Deserializer::from_slice(reports).into_iter() {
        match report.context("read the launcher's report")? {
            Report::Warning(text) => log::warn(text::from_guest(&text)),
            Report::Done => done = true,
            Report::Failed(failure) => return Err(failure.distrust()),
        }
    }
    ensure!(done, "the process died in gVisor before it could start");
    Ok(())
}

/// Fails if `ended` is readable and `pipe` isn't ready, or if patience runs out, counted from `since`.
fn await_ready(pipe: PollFd, ended: Option<BorrowedFd>, since: Option<Instant>) -> Result<()> {
    let left = since.map(|since| PATIENCE.saturating_sub(since.elapsed()));
    match poll::ready([pipe].into_iter().chain(ended.map(poll::input)), left)?[..] {
        [true, ..] => Ok(()),
        [_, true] => None.or_not_running("it ended before the process could start"),
        _ => bail!("gVisor does not answer"),
    }
}
