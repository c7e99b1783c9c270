//! Serves a sandbox that an earlier release left running, through that release's command line.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::exchange::Exchange;
use base::error::{Cause, Context, Error, Result, ensure};
use base::process::{Channel, Child, Running};
use base::{log, poll};
use runtime::backend::protocol::Request;
use runtime::store::Store;
use sandbox::earlier::Earlier;
use sandbox::{Home, Invocation, environment};

pub struct EarlierSandbox<'a> {
    binary: Earlier,
    store: &'a Store,
    name: &'a str,
    user: Option<String>,
    exchange: &'a Exchange,
}

impl<'a> EarlierSandbox<'a> {
    pub fn find(
        store: &'a Store,
        name: &'a str,
        user: &Option<String>,
        exchange: &'a Exchange,
    ) -> Option<Self> {
        let (binary, user) = (Earlier::of_sandbox(store, name).ok()??, user.clone());
        Some(Self {
            binary,
            store,
            name,
            user,
            exchange,
        })
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = self.binary.command();
        command
            .arg("--root")
            .arg(self.store.root())
            .args(["sandbox", verb]);
        command.args(self.user.iter().map(|it| format!("--user={it}")));
        command
    }

    pub fn exec(
        &self,
        invocation: Invocation,
        has_terminal: bool,
        steering: Channel,
    ) -> Result<Value> {
        ensure!(
            !has_terminal,
            "an earlier release made {}, so it gives no terminal",
            self.name
        );
        let result = Home::get(self.store, self.name)?
            .folder
            .path()
            .join(sandbox::new_name("result-")?);
        let mut command = self.command("exec");
        command
            .args(["--quiet", "--die-with-parent", "--result"])
            .arg(&result);
        // Every user can read a command line, so the values go in the environment.
        for (name, value) in invocation.env.iter().filter_map(environment::split) {
            command.env(name, value).arg(joined("--env", name));
        }
        command.args(
            invocation
                .workdir
                .map(|it| joined("--workdir", it.as_ref())),
        );
        if let Some(timeout) = invocation.timeout {
            command.arg(format!("--timeout={}", timeout.as_secs_f64()));
            command.arg(format!("--grace={}", invocation.grace.as_secs_f64()));
        }
        command.args(["--", self.name]).args(invocation.command);
        let status = self.exchange.with_streams(|[input, output, errors]| {
            let child = Child::spawn(command.stdin(input).stdout(output).stderr(errors));
            drop(command);
            steer(child?, steering)
        });
        let report = fs::read(&result).and_then(|it| fs::remove_file(&result).map(|()| it));
        let report = report.ok().and_then(|it| serde_json::from_slice(&it).ok());
        let mut report: Value = report.context("the earlier release gave no result")?;
        report["status"] = status?.into();
        Ok(report)
    }

    pub fn put(&self, source: Option<&Path>, path: OsString) -> Result<()> {
        let mut command = self.command("put");
        if source.is_none() {
            // That release would take the early end of a pipe for the end of the file.
            let mut options = File::options();
            options
                .read(true)
                .write(true)
                .mode(0o600)
                .custom_flags(libc::O_TMPFILE);
            let mut whole = options
                .open("/var/tmp")
                .context("make a file in /var/tmp")?;
            io::copy(&mut self.exchange.input(), &mut whole)?;
            whole.rewind()?;
            command.stdin(whole);
        }
        self.call(command, &[host_path(source), path], &mut io::sink())
    }

    pub fn get(
        &self,
        path: OsString,
        target: Option<&Path>,
        only_file: bool,
        output: &mut dyn Write,
    ) -> Result<()> {
        let mut command = self.command("get");
        command.args(only_file.then_some("--file"));
        self.call(command, &[path, host_path(target)], output)
    }

    pub fn list(&self, path: OsString) -> Result<Value> {
        let (mut command, mut json) = (self.command("ls"), Vec::new());
        command.arg("--format=json");
        self.call(command, &[path], &mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }

    fn call(&self, mut command: Command, paths: &[OsString], output: &mut dyn Write) -> Result<()> {
        command
            .args(["--", self.name])
            .args(paths)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .context("run the earlier release's binary")?;
        let copied = child.stdout.take().map(|mut it| io::copy(&mut it, output));
        let ended = child.wait_with_output()?;
        copied.transpose()?;
        let text = String::from_utf8_lossy(&ended.stderr).replace("stockade: ", "");
        if !ended.status.success() {
            return Err(failure(text.trim_end()));
        }
        text.lines().for_each(log::warn);
        Ok(())
    }
}

/// Passes the client's signals on, and returns the exit status. That release takes SIGALRM for the timeout.
fn steer(child: Child, steering: Channel) -> Result<u8> {
    let process = Running::open(child.pid())?;
    while !poll::ready([process.as_fd(), steering.as_fd()].map(poll::input), None)?[0] {
        match steering.receive()? {
            Some(Request::Signal(number) | Request::SignalGroup(number)) => {
                process.signal(number)?
            }
            Some(_) => {}
            None => return process.signal(libc::SIGALRM).and_then(|()| child.wait()),
        }
    }
    child.wait()
}

/// That release gives an errno only as the last words of its message, and those can no longer change.
fn failure(text: &str) -> Error {
    let with_errno = |errno| {
        let operation = text.strip_suffix(&format!(": {}", Cause::Os(errno)))?;
        Err::<(), _>(Cause::Os(errno)).context(operation).err()
    };
    (1..=libc::EHWPOISON)
        .find_map(with_errno)
        .unwrap_or_else(|| Error::new(text))
}

fn joined(flag: &str, value: &OsStr) -> OsString {
    [flag.as_ref(), value].join(OsStr::new("="))
}

/// A file called `-` is not a standard stream.
fn host_path(path: Option<&Path>) -> OsString {
    path.map_or("-".into(), |it| Path::new(".").join(it).into())
}
