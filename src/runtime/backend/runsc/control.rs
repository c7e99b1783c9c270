//! Calls to a running guest, over the socket that runsc's own commands use.
//!
//! Running `runsc wait`, `kill` and `exec` instead would keep a 20 MiB process beside every
//! container and every exec, and the monitor could never give up the right to start programs.
//! A call is one JSON object each way. The guest may have been broken into, so an answer is
//! bounded in size and in time.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use base::error::{Context, Result, bail, ensure};
use base::{socket, text};

/// The launcher's environment. Without a HOME, gVisor reads the image's passwd file, which may never end.
pub(super) const ENVIRONMENT: [&str; 1] = ["HOME=/"];
/// Stands for all containers, where a call takes a container's name.
pub(super) const EVERY_CONTAINER: &str = "";
const LONGEST_ANSWER: u64 = 4 << 20;
/// A call shares the container's CPU quota with a workload that may be using all of it.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Who gets a signal. The numbers are gVisor's.
#[derive(Clone, Copy)]
pub enum Delivery {
    Process = 0,
    Container = 1,
    ForegroundGroup = 2,
}

/// A container's first process, or one that `exec` added.
#[derive(Clone, Debug)]
pub struct Task {
    pub container: String,
    /// The pid in the guest. 0 stands for the first process.
    pub pid: i32,
}

impl Task {
    pub fn first(container: String) -> Self {
        Self { container, pid: 0 }
    }
}

#[derive(Deserialize)]
struct Answer<T> {
    success: bool,
    #[serde(default)]
    err: String,
    result: Option<T>,
}

#[derive(Deserialize)]
struct GuestProcess {
    #[serde(default)]
    threads: Vec<i32>,
}

pub struct Control(UnixStream);

impl Control {
    pub fn connect(path: &Path) -> Result<Self> {
        let control = Self(socket::connect(path).or_not_running("reach gVisor")?);
        control.set_patience(PATIENCE)?;
        Ok(control)
    }

    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        let limit = Some(patience);
        self.0.set_read_timeout(limit)?;
        let set = self.0.set_write_timeout(limit);
        set.context("set a time limit on gVisor's socket")
    }

    /// A guest does not exit while a connection is open, in this process or in a child.
    pub fn close(&self) {
        // It fails only if the guest has gone already.
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    pub fn signal(&self, task: &Task, signal: i32, to: Delivery) -> Result<()> {
        let argument =
            json!({"CID": task.container, "PID": task.pid, "Signo": signal, "Mode": to as u8});
        self.tell("Signal", argument, &[])
    }

    /// Asks for the task's exit status. The socket is readable once [`Control::exit_status`] has it.
    pub fn await_exit(&self, task: &Task) -> Result<()> {
        let (method, argument) = match task.pid {
            0 => ("Wait", json!(task.container)),
            pid => ("WaitPID", json!({"CID": task.container, "PID": pid})),
        };
        self.send(method, argument, &[])
    }

    /// As a shell reports it: 128 more than the number of a fatal signal.
    pub fn exit_status(&self) -> Result<u8> {
        let status = self.receive()?.context("gVisor sent no exit status")?;
        Ok(base::process::exit_status(status))
    }

    /// Starts `command` in a container as the guest's root. `files` become
    /// its descriptors from 0 up.
    pub fn execute(
        &self,
        container: &str,
        command: &[String],
        capabilities: u64,
        files: &[BorrowedFd],
        terminal: bool,
    ) -> Result<Task> {
        let argument = json!({
            "ContainerID": container,
            "argv": command,
            "envv": ENVIRONMENT,
            "wd": "/",
            "KUID": 0,
            "KGID": 0,
            "Capabilities": {
                "PermittedCaps": capabilities,
                "EffectiveCaps": capabilities,
                "BoundingCaps": capabilities,
            },
            "StdioIsPty": terminal,
            "GuestFDs": (0..files.len()).collect::<Vec<_>>(),
        });
        self.send("ExecuteAsync", argument, files)?;
        let pid = self.receive()?.filter(|&pid| pid > 0);
        Ok(Task {
            container: container.into(),
            pid: pid.context("gVisor named no process")?,
        })
    }

    pub fn threads(&self, container: &str) -> Result<usize> {
        self.send("Processes", json!(container), &[])?;
        let processes: Option<Vec<GuestProcess>> = self.receive()?;
        Ok(processes.iter().flatten().map(|it| it.threads.len()).sum())
    }

    /// Announces a container that is to share the guest and have this terminal.
    pub fn add_with_terminal(&self, container: &str, terminal: BorrowedFd) -> Result<()> {
        let argument = json!({"CID": container});
        self.tell("CreateSubcontainer", argument, &[terminal])
    }

    /// Kills and forgets a container that shares another's guest.
    pub fn remove(&self, container: &str) -> Result<()> {
        self.tell("DestroySubcontainer", json!(container), &[])
    }

    fn tell(&self, method: &str, argument: Value, files: &[BorrowedFd]) -> Result<()> {
        self.send(method, argument, files)?;
        self.receive::<IgnoredAny>().map(drop)
    }

    fn send(&self, method: &str, argument: Value, files: &[BorrowedFd]) -> Result<()> {
        let call =
            json!({"method": format!("containerManager.{method}"), "arg": argument}).to_string();
        socket::send(self.as_fd(), call.as_bytes(), files)
            .map_err(io::Error::from)
            .and_then(|sent| (&self.0).write_all(&call.as_bytes()[sent..]))
            .or_not_running("call gVisor")
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let reader = BufReader::with_capacity(1024, (&self.0).take(LONGEST_ANSWER));
        let answer = match Answer::deserialize(&mut serde_json::Deserializer::from_reader(reader)) {
            Ok(answer) => answer,
            Err(error) if error.io_error_kind() == Some(io::ErrorKind::WouldBlock) => {
                bail!("gVisor does not answer")
            }
            Err(error) if error.is_eof() || error.is_io() => {
                return None.or_not_running("gVisor has ended");
            }
            Err(error) => return Err(error).context("read gVisor's answer"),
        };
        ensure!(answer.success, "gVisor: {}", text::from_guest(&answer.err));
        Ok(answer.result)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
