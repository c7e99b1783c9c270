//! Runs a client of an engine, with a time limit.

use std::fmt;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use super::{BIN, patience};

#[must_use]
pub struct Cmd {
    args: Vec<String>,
    input: String,
}

pub struct Outcome {
    command: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Cmd {
    pub fn new(words: impl AsRef<str>) -> Self {
        let empty = Self {
            args: Vec::new(),
            input: String::new(),
        };
        empty.words(words)
    }

    /// Adds an argument for each word.
    pub fn words(mut self, words: impl AsRef<str>) -> Self {
        self.args
            .extend(words.as_ref().split_whitespace().map(String::from));
        self
    }

    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub fn sh(self, script: impl Into<String>) -> Self {
        self.words("sh -c").arg(script)
    }

    pub fn input(self, text: impl Into<String>) -> Self {
        Self {
            input: text.into(),
            ..self
        }
    }

    /// Gives the client a terminal, which the input is typed into.
    pub fn on_terminal(self) -> Self {
        let quote = |arg: &String| format!("'{}'", arg.replace('\'', r"'\''"));
        let line = self.args.iter().map(quote).collect::<Vec<_>>().join(" ");
        let script = Self::new("script --quiet --return /dev/null --command");
        script.arg(line).input(self.input)
    }

    /// Starts the client with a pipe for each standard stream.
    pub fn spawn(&self) -> Child {
        Command::new("timeout")
            .args(["--kill-after=5", &patience().as_secs().to_string()])
            .args(&self.args)
            .env("PATH", format!("{BIN}:{}", std::env::var("PATH").unwrap()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn run(&self) -> Outcome {
        let mut child = self.spawn();
        // A client that fails early reads nothing, and its status says more than this error would.
        let _ = child.stdin.take().unwrap().write_all(self.input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        Outcome {
            command: self.args.join(" "),
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The output of a client that must end with `code`.
    #[track_caller]
    pub fn exits(&self, code: i32) -> Outcome {
        let outcome = self.run();
        assert_eq!(outcome.code, code, "{outcome}");
        outcome
    }

    /// The trimmed standard output of a client that must succeed.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout
    }

    /// Checks that the client fails, with each of `words` in its error.
    #[track_caller]
    pub fn fails_with(&self, words: &[&str]) {
        let outcome = self.run();
        let said = words.iter().all(|word| outcome.stderr.contains(word));
        assert!(outcome.code != 0 && said, "wanted {words:?} from {outcome}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            command,
            code,
            stdout,
            stderr,
        } = self;
        write!(
            out,
            "`{command}`, which exited {code}\nstdout: {stdout}\nstderr: {stderr}"
        )
    }
}
