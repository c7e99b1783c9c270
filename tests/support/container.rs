//! Containers and processes that outlive the command that made them.

use std::{ffi::OsStr, fs, ops::Deref, path::PathBuf};

use serde_json::Value;

use super::{Bundle, Cmd, Output, Running, Runtime, host, poll, programs, wait_until};

/// A process that a detaching command left behind, adopted by a shim as under an engine.
pub struct Detached {
    /// From the pid file.
    pub pid: u32,
    /// The command that made it, whose stdio it has.
    pub io: Running,
    exit_record: PathBuf,
}

impl Detached {
    /// Runs `command --pid-file FILE REST...`, which must succeed.
    #[track_caller]
    fn spawn(runtime: &Runtime, command: Cmd, rest: &[&str]) -> Self {
        let (exits, pid_file) = (runtime.path("exits"), runtime.path(&host::unique_name()));
        let shim = Cmd::new(programs::probe()).arg("shim").arg(&exits);
        let command = command.arg("--pid-file").arg(&pid_file).args(rest);
        let mut io = command.under(shim).spawn();
        io.wait().ok();
        let pid = host::read(pid_file);
        Self {
            exit_record: exits.join(&pid),
            pid: pid.parse().unwrap(),
            io,
        }
    }

    /// Waits for the process to end, and returns the status that an engine would see.
    #[track_caller]
    pub fn wait(&self) -> Output {
        match poll(|| fs::read_link(&self.exit_record).ok()) {
            Some(code) => self.io.output(code.to_str().unwrap().parse().unwrap()),
            None => panic!("process {} did not end: {}", self.pid, self.io.output(0)),
        }
    }

    /// Waits until the process has written `part` to stdout.
    #[track_caller]
    pub fn wait_for(&self, part: &str) -> String {
        self.io.stdout.wait_for(part)
    }
}

/// Deleted by force on drop. Derefs to its first process.
pub struct Container<'a> {
    pub id: String,
    pub init: Detached,
    runtime: &'a Runtime,
}

impl<'a> Container<'a> {
    #[track_caller]
    pub fn launch(runtime: &'a Runtime, command: Cmd, bundle: &Bundle, id: String) -> Self {
        let command = command.arg("--bundle").arg(bundle.write(&id));
        let init = Detached::spawn(runtime, command, &[&id]);
        Self { id, init, runtime }
    }

    /// `VERB FLAGS ID`, to which more arguments can be added.
    pub fn cmd(&self, verb: &str, flags: &[&str]) -> Cmd {
        self.runtime.cmd([verb]).args(flags).arg(&self.id)
    }

    #[track_caller]
    pub fn call(&self, verb: &str, flags: &[&str]) -> Output {
        self.cmd(verb, flags).run()
    }

    #[track_caller]
    pub fn kill(&self, signal: &str) -> Output {
        self.cmd("kill", &[]).arg(signal).run()
    }

    #[track_caller]
    pub fn exec(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.cmd("exec", &[]).args(args).run()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.exec(["sh", "-c", script])
    }

    #[track_caller]
    pub fn exec_detached(&self, flags: &[&str], args: &[&str]) -> Detached {
        let command = self.runtime.cmd(["exec", "--detach"]).args(flags);
        Detached::spawn(self.runtime, command, &[&[self.id.as_str()], args].concat())
    }

    /// Writes a file for `exec --process`, and returns its path.
    pub fn process_file(&self, process: &Value) -> String {
        let path = self.runtime.path(&host::unique_name());
        host::write(&path, process.to_string(), 0o644);
        path.display().to_string()
    }

    #[track_caller]
    pub fn state(&self) -> Value {
        self.call("state", &[]).json()
    }

    #[track_caller]
    pub fn status(&self) -> String {
        self.state()["status"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn wait_for_status(&self, status: &str) {
        wait_until(&format!("the container is {status}"), || {
            self.status() == status
        });
    }

    /// The path by which another bundle can join one of this container's namespaces.
    pub fn namespace(&self, kind: &str) -> String {
        format!("/proc/{}/ns/{kind}", self.pid)
    }

    /// Reads a file of the container's cgroup, by its name on v1 or on v2.
    #[track_caller]
    pub fn cgroup_value(&self, v1: &str, v2: &str) -> String {
        let file = if host::has_cgroup_v2() { v2 } else { v1 };
        let controller = file.split('.').next().unwrap();
        host::read(host::cgroup_of(self.pid, controller).join(file))
    }
}

impl Deref for Container<'_> {
    type Target = Detached;

    fn deref(&self) -> &Detached {
        &self.init
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let deleted = self.call("delete", &["--force"]);
        if !std::thread::panicking() {
            deleted.ok();
        }
    }
}
