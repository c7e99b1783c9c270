//! Running programs. Every wait has a time limit, and none waits for a pipe to close, because a
//! detached container keeps its caller's pipes open.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt,
    io::Write,
    ops::Index,
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, ChildStdin, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
};

use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
};
use serde_json::Value;

use super::{Terminal, host, poll};

#[derive(Clone, Default)]
#[must_use]
pub struct Cmd {
    words: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    folder: Option<PathBuf>,
    input: Vec<u8>,
}

impl Cmd {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::default().arg(program)
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.words
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Its words, with spaces between them and no quotes.
    pub fn line(&self) -> String {
        self.words.join(OsStr::new(" ")).display().to_string()
    }

    /// Replaces the program, and keeps the arguments.
    pub fn program(mut self, program: impl AsRef<OsStr>) -> Self {
        self.words[0] = program.as_ref().into();
        self
    }

    /// Runs this command as the last arguments of another, such as `strace` or `setpriv`.
    pub fn under(mut self, outer: Cmd) -> Self {
        self.words.splice(..0, outer.words);
        self
    }

    /// Runs shell code first, in the same process: `exec 3<file` passes a descriptor.
    pub fn after(self, script: &str) -> Self {
        let script = format!("set -e; {script}; exec \"$@\"");
        self.under(Cmd::new("bash").args(["-c", &script, "bash"]))
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn in_folder(mut self, folder: impl AsRef<Path>) -> Self {
        self.folder = Some(folder.as_ref().into());
        self
    }

    /// What `run` writes to stdin before closing it.
    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    #[track_caller]
    pub fn run(mut self) -> Output {
        let input = std::mem::take(&mut self.input);
        let mut running = self.spawn();
        if !input.is_empty() {
            let mut stdin = running.stdin.take().unwrap();
            thread::spawn(move || stdin.write_all(&input));
        }
        running.close_stdin();
        running.wait()
    }

    /// Starts with a pipe for each of stdin, stdout and stderr.
    pub fn spawn(self) -> Running {
        self.spawn_with(Stdio::piped)
    }

    /// Starts in a new session, with `terminal` as its stdio and its controlling terminal.
    pub fn spawn_on(self, terminal: &Terminal) -> Running {
        self.under(Cmd::new("setsid").arg("--ctty"))
            .spawn_with(|| terminal.open_slave().into())
    }

    /// For a caller that gives it streams of its own.
    pub fn command(self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(self.env);
        command.current_dir(self.folder.unwrap_or("/".into()));
        command
    }

    fn spawn_with(self, stdio: impl Fn() -> Stdio) -> Running {
        let line = self.line();
        let mut command = self.command();
        command.stdin(stdio()).stdout(stdio()).stderr(stdio());
        let mut child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{line}: {error}"));
        Running {
            stdin: child.stdin.take(),
            stdout: child.stdout.take().map(Stream::new).unwrap_or_default(),
            stderr: child.stderr.take().map(Stream::new).unwrap_or_default(),
            child,
            line,
        }
    }
}

/// A started command. It is killed on drop.
pub struct Running {
    pub stdout: Stream,
    pub stderr: Stream,
    stdin: Option<ChildStdin>,
    child: Child,
    line: String,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: host::Signal) {
        host::kill(self.pid(), signal);
    }

    pub fn send(&self, text: &str) {
        self.stdin
            .as_ref()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let status = poll(|| self.child.try_wait().unwrap());
        let code = status.and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
        let output = self.output(code.unwrap_or(-1));
        // A second panic, from a clean-up, would abort every test.
        assert!(code.is_some() || thread::panicking(), "timed out: {output}");
        output
    }

    /// All that was written so far, as the output of something that ended with `code`.
    pub(super) fn output(&self, code: i32) -> Output {
        Output {
            code,
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
            line: self.line.clone(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            poll(|| self.child.try_wait().transpose());
        }
    }
}

/// Everything read so far from a pipe or a terminal.
#[derive(Clone, Default)]
pub struct Stream {
    source: Option<Arc<OwnedFd>>,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Stream {
    pub fn new(source: impl Into<OwnedFd>) -> Self {
        let source = Arc::new(source.into());
        rustix::io::ioctl_fionbio(&source, true).unwrap();
        let stream = Self {
            source: Some(source.clone()),
            bytes: Arc::default(),
        };
        // Keeps the writer from blocking while the test is busy elsewhere.
        let reader = stream.clone();
        thread::spawn(move || {
            while reader.drain() {
                let _ = rustix::event::poll(&mut [PollFd::new(&source, PollFlags::IN)], None);
            }
        });
        stream
    }

    /// Takes what is there now, and says whether more can come.
    fn drain(&self) -> bool {
        let Some(source) = &self.source else {
            return false;
        };
        let mut bytes = self.bytes.lock().unwrap();
        let mut block = [0; 16384];
        loop {
            match rustix::io::read(source, &mut block) {
                Ok(count @ 1..) => bytes.extend(&block[..count]),
                Err(Errno::INTR) => {}
                other => return other == Err(Errno::AGAIN),
            }
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.drain();
        self.bytes.lock().unwrap().clone()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }

    /// Waits until `part` has been written, and returns all the text.
    #[track_caller]
    pub fn wait_for(&self, part: &str) -> String {
        poll(|| Some(self.text()).filter(|text| text.contains(part)))
            .unwrap_or_else(|| panic!("timed out waiting for {part:?} in:\n{}", self.text()))
    }

    /// Waits until every writer has closed its end, and returns all the text.
    #[track_caller]
    pub fn wait_for_end(&self) -> String {
        super::wait_until("the stream ends", || !self.drain());
        self.text()
    }
}

/// How a command ended. Death by a signal is 128 plus its number.
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    line: String,
}

impl Output {
    /// Asserts success, and returns stdout without the final newline.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected status {code}: {self}");
        self
    }

    /// Asserts a failure that isn't a crash, with `part` in stderr.
    #[track_caller]
    pub fn fails(&self, part: &str) -> &Self {
        let as_expected = self.stderr.contains(part) && !self.stderr.contains("panicked");
        assert!(
            self.code != 0 && as_expected,
            "expected a failure with {part:?}: {self}"
        );
        self
    }

    /// Asserts a refusal that names the tier and the cause, with no output from the workload.
    #[track_caller]
    pub fn refused(&self, tier: &str, cause: &str) -> &Self {
        assert!(self.stdout.is_empty(), "expected a refusal: {self}");
        self.fails("refused").fails(tier).fails(cause)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// Asserts success, and reads stdout as the prober's `KEY=VALUE` lines.
    #[track_caller]
    pub fn report(&self) -> Report {
        let text = self.ok();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Report(
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }
}

impl fmt::Display for Output {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "`{}` gave status {}", self.line, self.code)?;
        write!(
            out,
            "--- stdout\n{}--- stderr\n{}",
            self.stdout, self.stderr
        )
    }
}

/// The prober's findings: `assert_eq!(&report["uid"], "0")`.
#[derive(Debug, PartialEq)]
pub struct Report(pub BTreeMap<String, String>);

impl Report {
    /// The rest of each key that starts with `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<&str> {
        let keys = self.0.keys();
        keys.filter_map(|key| key.strip_prefix(prefix)).collect()
    }

    #[track_caller]
    pub fn number(&self, key: &str) -> u64 {
        self[key].parse().unwrap()
    }

    /// Asserts each of these values.
    #[track_caller]
    pub fn has(&self, expected: &[(&str, &str)]) -> &Self {
        for (key, value) in expected {
            assert_eq!(&self[key], *value, "{key} in {self:#?}");
        }
        self
    }
}

impl Index<&str> for Report {
    type Output = str;

    #[track_caller]
    fn index(&self, key: &str) -> &str {
        match self.0.get(key) {
            Some(value) => value,
            None => panic!("no {key} in {self:#?}"),
        }
    }
}
