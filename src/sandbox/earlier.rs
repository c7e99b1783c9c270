//! A sandbox that an earlier release made and still runs. Its init and its parent speak that release's protocols,
//! so a command for it goes to that release's binary, which its parent is still running.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::Home;
use crate::format::{self, SANDBOX_VERSION};
use base::error::{Context, Result};
use base::fd;
use base::process::Running;
use runtime::store::Store;

/// An earlier release's binary.
pub struct Earlier(File);

impl Earlier {
    /// `None` if there is no such sandbox, or if it is this release's to serve.
    pub fn of_sandbox(store: &Store, name: &str) -> Result<Option<Self>> {
        let description = Home::find(store, name)?.map_or(Ok(None), |it| it.description())?;
        let earlier = description.filter(|it| it.version < SANDBOX_VERSION);
        let supervisor = format::find(&earlier.and_then(|it| it.supervisor))?;
        supervisor.as_ref().map(Self::behind).transpose()
    }

    pub fn behind(process: &Running) -> Result<Self> {
        let open = || Ok(Self(File::open(format!("/proc/{}/exe", process.pid))?));
        let opened = process.inspect(open);
        opened.context("open the earlier release's binary")
    }

    /// It takes that release's command line, and can be run for as long as this is held.
    pub fn command(&self) -> Command {
        let mut command = Command::new(fd::path(&self.0));
        command.arg0("stockade");
        command
    }

    /// Runs it in this process's place, with this process's command line. Returns only if that fails.
    pub fn take_over(self) -> Result<u8> {
        let (mut command, mut words) = (self.command(), std::env::args_os());
        command.arg0(words.next().unwrap_or_default()).args(words);
        Err(command.exec()).context("run the earlier release's binary")
    }
}
