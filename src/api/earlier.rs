//! Serves a sandbox that an earlier release left running, through that release's command line.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use serde_json::Value;

use crate::exchange::{Exchange, OUTPUT_DROPPED};
use base::error::{Cause, Context, Error, Result, bail, ensure};
use base::process::{Channel, Child, Running};
use base::variables;
use base::{fd, log, poll};
use runtime::backend::protocol::Request;
use runtime::store::Store;
use sandbox::earlier::Earlier;
use sandbox::{Home, Invocation};

pub struct EarlierSandbox<'a> {
    pub binary: Earlier,
    pub store: &'a Store,
    pub name: &'a str,
    pub user: Option<String>,
    pub exchange: &'a Exchange,
}

impl EarlierSandbox<'_> {
    fn command(&self, verb: &str) -> Command {
        let mut command = self.binary.command();
        command.arg("--root").arg(self.store.root());
        command.args(["sandbox", verb]);
        command.args(self.user.iter().map(|it| format!("--user={it}")));
        command
    }

    pub fn exec(
        &self,
        invocation: Invocation,
        has_terminal: bool,
        steering: Channel,
    ) -> Result<Value> {
        let name = self.name;
        if has_terminal {
            bail!("an earlier release made {name}, so it gives no terminal");
        }
        if invocation.shell.is_some() {
            bail!("an earlier release made {name}, so it has no shell sessions");
        }
        let home = Home::get(self.store, name)?;
        let result = home.folder.path().join(sandbox::new_name("result-")?);
        let mut command = self.command("exec");
        command.args(["--quiet", "--die-with-parent"]);
        command.arg("--result").arg(&result);
        let _variables = pass_variables(&mut command, &invocation.env)?;
        let workdir = invocation.workdir;
        command.args(workdir.map(|it| joined("--workdir", it.as_ref())));
        if let Some(timeout) = invocation.timeout {
            command.arg(format!("--timeout={}", timeout.as_secs_f64()));
            command.arg(format!("--grace={}", invocation.grace.as_secs_f64()));
        }
        command.args(["--", self.name]).args(invocation.command);
        let status = self.exchange.with_streams(b"", |[input, output, errors]| {
            let child = Child::spawn(command.stdin(input).stdout(output).stderr(errors));
            drop(command);
            steer(child?, steering)
        });
        let report = fs::read(&result).and_then(|it| fs::remove_file(&result).map(|()| it));
        let report = report.ok().and_then(|it| serde_json::from_slice(&it).ok());
        let mut report: Value = report.context("the earlier release gave no result")?;
        let (status, is_whole) = status?;
        ensure!(is_whole || report["ended"] == "timeout", "{OUTPUT_DROPPED}");
        report["status"] = status.into();
        Ok(report)
    }

    pub fn put(&self, source: Option<&Path>, path: OsString) -> Result<()> {
        let mut command = self.command("put");
        if source.is_none() {
            // That release would take the early end of a pipe for the end of the file.
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let made = rustix::fs::open("/var/tmp", flags, Mode::from(0o600));
            let mut whole = File::from(made.context("make a file in /var/tmp")?);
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
        // A pipe would fill up with warnings while this thread waits for the output.
        let errors = fd::scratch()?;
        command.args(["--", self.name]).args(paths);
        command.stdout(Stdio::piped()).stderr(errors.try_clone()?);
        let child = command.spawn();
        let mut child = child.context("run the earlier release's binary")?;
        let copied = child.stdout.take().map(|mut it| io::copy(&mut it, output));
        let status = child.wait()?;
        copied.transpose()?;
        let text = fd::text(&errors, errors.metadata()?.len() as usize)?.replace("stockade: ", "");
        if !status.success() {
            return Err(failure(&text));
        }
        text.lines().for_each(log::warn);
        Ok(())
    }
}

/// Every user can read a command line, and the environment would steer the binary itself. So the variables go in a
/// file, which lasts while the result is held. Only those that the file's lines can't hold go in the environment.
fn pass_variables(command: &mut Command, env: &[OsString]) -> Result<File> {
    let mut file = fd::scratch()?;
    for (name, value) in BTreeMap::from_iter(env.iter().filter_map(variables::split)) {
        let is_word = |it: &u8| it.is_ascii_alphanumeric() || *it == b'_';
        let is_line = !value.as_bytes().iter().any(|it| b"\r\n".contains(it));
        if is_line && name.as_bytes().iter().all(is_word) {
            file.write_all(&[name.as_bytes(), b"=", value.as_bytes(), b"\n"].concat())?;
        } else {
            command.env(name, value).arg(joined("--env", name));
        }
    }
    let (pid, number) = (std::process::id(), file.as_raw_fd());
    command.arg(format!("--env-file=/proc/{pid}/fd/{number}"));
    Ok(file)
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
    let known = (1..=libc::EHWPOISON).find_map(with_errno);
    known.unwrap_or_else(|| Error::new(text))
}

fn joined(flag: &str, value: &OsStr) -> OsString {
    [flag.as_ref(), value].join(OsStr::new("="))
}

/// A file called `-` is not a standard stream.
fn host_path(path: Option<&Path>) -> OsString {
    path.map_or("-".into(), |it| Path::new(".").join(it).into())
}
