//! The cases that every release of Docker runs, and the client that they use.

mod egress;
mod lifecycle;
mod limits;
mod network;
mod refusals;
mod storage;

use std::fmt::Display;

use crate::rig::{self, BUSYBOX, Cmd, IDLE};

pub fn docker(words: impl AsRef<str>) -> Cmd {
    rig::start("docker", crate::RELEASE);
    Cmd::new("docker").words(words)
}

/// `docker run --rm` of busybox, up to its command. It has no network unless `options` name one.
pub fn run(handler: impl Display, options: &str) -> Cmd {
    launch(handler, &format!("--rm {options}"))
}

/// Most of Docker's time for a container goes into its network.
fn launch(handler: impl Display, options: &str) -> Cmd {
    let network = if options.contains("--network") {
        ""
    } else {
        "--network none"
    };
    docker(format!(
        "run --runtime {handler} {network} {options} {BUSYBOX}"
    ))
}

/// A detached container, removed when dropped.
pub struct Container {
    pub name: String,
}

impl Container {
    pub fn start(handler: impl Display, options: &str, script: &str) -> Self {
        let name = rig::unique("container");
        let container = Self { name };
        let options = format!("--detach --name {} {options}", container.name);
        launch(handler, &options).sh(script).ok();
        container
    }

    /// One that has run `script`, and now waits.
    pub fn idle_after(handler: impl Display, options: &str, script: &str) -> Self {
        let container = Self::start(handler, options, &format!("{script}\n{IDLE}"));
        container.await_log("ready");
        container
    }

    pub fn idle(handler: impl Display, options: &str) -> Self {
        Self::idle_after(handler, options, "")
    }

    /// `docker WORDS NAME`
    pub fn docker(&self, words: &str) -> Cmd {
        docker(words).arg(&self.name)
    }

    pub fn exec(&self, script: &str) -> Cmd {
        self.docker("exec").sh(script)
    }

    pub fn inspect(&self, template: &str) -> String {
        docker("inspect --format")
            .arg(template)
            .arg(&self.name)
            .ok()
    }

    pub fn await_log(&self, wanted: &str) -> String {
        rig::await_text(wanted, || {
            let running = self.inspect("{{.State.Running}}") == "true";
            let logs = self.docker("logs").exits(0);
            assert!(running || logs.stdout.contains(wanted), "it ended: {logs}");
            logs.stdout
        })
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let removal = self.docker("rm --force").run();
        assert!(removal.code == 0 || std::thread::panicking(), "{removal}");
    }
}
