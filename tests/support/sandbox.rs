//! A lasting sandbox, in the hands of root or of an ordinary user.

use std::ffi::OsStr;
use std::path::PathBuf;

use serde_json::Value;

use super::{Cmd, Output, Runtime, host, programs};

/// It is deleted on drop.
pub struct Sandbox {
    pub name: String,
    /// The binary with its global options.
    stockade: Cmd,
}

impl Sandbox {
    /// `options` are separated by spaces.
    #[track_caller]
    pub fn create(stockade: Cmd, name: String, options: &str) -> Self {
        let create = stockade.clone().args(["sandbox", "create", &name]);
        assert_eq!(create.args(options.split_whitespace()).run().ok(), name);
        Self { name, stockade }
    }

    /// `stockade sandbox VERB NAME ARGS`.
    pub fn cmd(&self, verb: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        self.stockade
            .clone()
            .args(["sandbox", verb, &self.name])
            .args(args)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.cmd("exec", ["--", "bash", "-c", script]).run()
    }

    /// Runs the script with these options, and returns what `--result` wrote too.
    #[track_caller]
    pub fn result(&self, options: &str, script: &str) -> (Output, Value) {
        let exec = self.cmd("exec", options.split_whitespace());
        with_result(exec, &["bash", "-c", script])
    }

    /// Its row in `sandbox list`.
    #[track_caller]
    pub fn row(&self) -> Value {
        let rows = self
            .stockade
            .clone()
            .args(["sandbox", "list", "--format", "json"])
            .run()
            .json();
        let mut rows = rows.as_array().unwrap().iter();
        rows.find(|it| it["name"] == *self.name)
            .cloned()
            .unwrap_or_default()
    }

    /// The same as [`Self::sh`], for an image that has no bash.
    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        self.cmd("exec", ["--", "sh", "-c", script]).run()
    }

    #[track_caller]
    pub fn stop(&self) {
        self.cmd("stop", [""; 0]).run().ok();
    }

    #[track_caller]
    pub fn fork(&self, count: usize) -> Vec<Self> {
        let names = self.cmd("fork", ["--count", &count.to_string()]).run().ok();
        Vec::from_iter(names.lines().map(|name| Self {
            name: name.into(),
            stockade: self.stockade.clone(),
        }))
    }

    /// How many of its processes have this name.
    #[track_caller]
    pub fn count(&self, name: &str) -> usize {
        let names = self.sh("cat /proc/[0-9]*/comm 2>/dev/null; true").ok();
        names.lines().filter(|it| *it == name).count()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.cmd("delete", [""; 0]).run();
    }
}

/// Completes a `do` or a `sandbox exec` with `--result` and the command.
#[track_caller]
pub fn with_result(start: Cmd, command: &[&str]) -> (Output, Value) {
    let file: PathBuf = programs::scratch().join(host::unique_name());
    host::write(&file, "", 0o666);
    let output = start
        .arg("--result")
        .arg(&file)
        .arg("--")
        .args(command)
        .run();
    let result = host::read(&file)
        .parse()
        .unwrap_or_else(|error| panic!("{error}: {output}"));
    (output, result)
}

impl Runtime {
    /// The binary with all its global options.
    pub fn stockade(&self) -> Cmd {
        self.cmd([""; 0])
    }

    /// A lasting sandbox's own folder.
    pub fn home_of(&self, sandbox: &Sandbox) -> PathBuf {
        self.root().join(format!("{}@sandbox", sandbox.name))
    }

    /// The pid of a lasting sandbox's supervisor.
    pub fn supervisor_of(&self, sandbox: &Sandbox) -> u32 {
        let description = host::read(self.home_of(sandbox).join("sandbox.json"));
        let pid = description.parse::<Value>().unwrap()["watcher"]["pid"].as_u64();
        pid.unwrap() as u32
    }

    #[track_caller]
    pub fn sandbox(&self, options: &str) -> Sandbox {
        Sandbox::create(self.stockade(), self.new_id(), options)
    }
}
