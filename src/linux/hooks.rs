//! Runs a bundle's hooks, each with the container's state on its standard input.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::unistd::Pid;
use oci_spec::runtime::{ContainerState, State};

use base::error::{Context, Result, bail, ensure};
use base::process::Child;
use base::{fd, log};
use bundle::{Hook, Hooks, OCI_VERSION};

/// How much of a failed hook's output goes into the error.
const OUTPUT_LIMIT: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

/// The container that hooks and a seccomp agent are told about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub annotations: &'a BTreeMap<String, String>,
    pub hooks: &'a Hooks,
}

impl Subject<'_> {
    pub fn state(&self, status: ContainerState, pid: Option<Pid>) -> State {
        let annotations = self.annotations.clone().into_iter().collect();
        let mut state = State::default();
        state
            .set_version(OCI_VERSION.into())
            .set_id(self.id.into())
            .set_status(status)
            .set_pid(pid.map(Pid::as_raw))
            .set_bundle(self.bundle.into())
            .set_annotations((!self.annotations.is_empty()).then_some(annotations));
        state
    }

    /// Runs one stage in order, and stops at a failure. After `poststop` there is nothing left to
    /// stop, so there a failure is only logged.
    pub fn run(&self, stage: Stage, pid: Option<Pid>) -> Result<()> {
        self.run_with(stage, pid, None)
    }

    /// Whether there are hooks for [`Self::run_when_mounted`].
    pub fn waits_when_mounted(&self) -> bool {
        !self.hooks.prestart.is_empty() || !self.hooks.create_runtime.is_empty()
    }

    /// The stages that the runtime runs between a container's mounts and its change of root.
    pub fn run_when_mounted(&self, pid: Pid) -> Result<()> {
        self.run(Stage::Prestart, Some(pid))?;
        self.run(Stage::CreateRuntime, Some(pid))
    }

    /// The stage that runs from the image, in the confined process that is to become the workload.
    pub fn run_before_exec(&self, env: &[CString]) -> Result<()> {
        if self.hooks.start_container.is_empty() {
            return Ok(());
        }
        self.run_with(Stage::StartContainer, Some(Pid::this()), Some(env))
    }

    /// As under runc, a hook with no environment of its own gets `env`, or else the runtime's.
    fn run_with(&self, stage: Stage, pid: Option<Pid>, env: Option<&[CString]>) -> Result<()> {
        use ContainerState::{Created, Creating, Running, Stopped};
        let (name, hooks, status) = match stage {
            Stage::Prestart => ("prestart", &self.hooks.prestart, Creating),
            Stage::CreateRuntime => ("createRuntime", &self.hooks.create_runtime, Creating),
            Stage::CreateContainer => ("createContainer", &self.hooks.create_container, Creating),
            Stage::StartContainer => ("startContainer", &self.hooks.start_container, Created),
            Stage::Poststart => ("poststart", &self.hooks.poststart, Running),
            Stage::Poststop => ("poststop", &self.hooks.poststop, Stopped),
        };
        for (index, hook) in hooks.iter().enumerate() {
            let state = serde_json::to_vec(&self.state(status, pid))?;
            // Those that run in the runtime's namespaces start in the bundle, as under runc.
            let inside = matches!(stage, Stage::CreateContainer | Stage::StartContainer);
            let folder = Some(self.bundle).filter(|bundle| !inside && bundle.is_dir());
            let ran = run(hook, &state, folder, env);
            match ran.with_context(|| format!("error running {name} hook #{index}")) {
                Err(error) if stage == Stage::Poststop => log::warn(error),
                result => result?,
            }
        }
        Ok(())
    }
}

/// Files in memory stand in for pipes, so that a hook can't block the runtime by not reading, or by
/// leaving a daemon behind that holds its output.
fn run(hook: &Hook, state: &[u8], folder: Option<&Path>, env: Option<&[CString]>) -> Result<()> {
    let (input, output) = (fd::scratch()?, fd::scratch()?);
    input.write_all_at(state, 0)?;
    let mut command = Command::new(&hook.path);
    if let [name, rest @ ..] = hook.args.as_slice() {
        command.arg0(name).args(rest);
    }
    let variables = match hook.env.is_empty() {
        true => env.map(|it| Vec::from_iter(it.iter().flat_map(|entry| entry.to_str()))),
        false => Some(hook.env.iter().map(String::as_str).collect()),
    };
    if let Some(variables) = variables {
        let pairs = variables.iter().filter_map(|it| it.split_once('='));
        command.env_clear().envs(pairs);
    }
    command
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    sys::process::unblock_signals_in(&mut command);
    if let Some(folder) = folder {
        command.current_dir(folder);
    }
    let child = Child::spawn(&mut command)?;
    if let Some(seconds) = hook.timeout {
        let is_done = child.exits_within(Duration::from_secs(seconds.unsigned_abs()))?;
        ensure!(is_done, "hook ran past specified timeout of {seconds}s");
    }
    let status = child.reap()?;
    if status.success() {
        return Ok(());
    }
    let ending = match status.signal() {
        Some(libc::SIGSYS) => "signal: bad system call, denied by seccomp".into(),
        _ => status.to_string(),
    };
    bail!("{ending}, output: {:?}", fd::text(&output, OUTPUT_LIMIT)?)
}
