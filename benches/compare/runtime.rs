//! The runtimes under comparison, and how one call is timed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;
use std::{env, io};

use serde_json::Value;

use crate::Result;
use crate::bundle::SCRATCH;

pub const NO_NETWORK: &str = "--network=none";

#[derive(Clone)]
pub struct Runtime {
    pub name: String,
    pub program: PathBuf,
    pub options: Vec<String>,
}

impl Runtime {
    /// With every protection and the audit log on.
    pub fn stockade(tier: &str) -> Result<Self> {
        let built =
            env::var("STOCKADE_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_stockade").into());
        Self::new(
            &format!("stockade {tier}"),
            "stockade",
            &install(Path::new(&built))?,
            &["--tier", tier],
        )
    }

    pub fn peer(name: &str) -> Result<Self> {
        // conda-forge's crun has neither eBPF nor systemd, so on cgroup v2 it is Debian's.
        let is_v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = (is_v2 && name == "crun")
            .then(|| "/usr/bin".into())
            .into_iter()
            .chain(env::split_paths(&path));
        let program = folders
            .map(|folder: PathBuf| folder.join(name))
            .find(|program| program.exists());
        let program =
            program.ok_or_else(|| format!("{name} is missing: run scripts/setup peers bench"))?;
        // On a current kernel, runsc 20240729 takes every network namespace for the host's, and refuses it.
        let flags = (name == "runsc").then_some(NO_NETWORK);
        Self::new(name, name, &program, flags.as_slice())
    }

    /// The same under a policy with this text.
    pub fn under(&self, name: &str, policy: &str) -> Result<Self> {
        let (mut runtime, path) = (self.clone(), format!("{SCRATCH}/{name}.toml"));
        fs::write(&path, policy)?;
        runtime.options.push(format!("--policy={path}"));
        Ok(runtime)
    }

    /// Calls it with these words, which are separated by spaces.
    pub fn time(&self, words: &str) -> Result<f64> {
        time(self.command(&[]).args(words.split(' ')))
    }

    pub fn pid_of(&self, id: &str) -> Result<String> {
        let state: Value = succeed(&mut self.command(&["state", id]))?.parse()?;
        Ok(state["pid"].to_string())
    }

    fn new(name: &str, family: &str, program: &Path, options: &[&str]) -> Result<Self> {
        let mut options: Vec<String> = options.iter().map(|&option| option.into()).collect();
        options.push(format!("--root=/run/compare/{family}"));
        if env::var_os("STOCKADE_TEST_SYSTEMD").is_some() {
            options.push("--systemd-cgroup".into());
        }
        Ok(Self {
            name: name.into(),
            program: program.canonicalize()?,
            options,
        })
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.options).args(arguments);
        command
    }

    /// `run` or `create`, with a new id, which is returned too.
    pub fn launch(&self, verb: &str, bundle: &Path) -> (Command, String) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("compare-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut command = self.command(&[verb, "--bundle"]);
        command.arg(bundle).arg(&id);
        (command, id)
    }

    pub fn time_run(&self, bundle: &Path) -> Result<f64> {
        time(&mut self.launch("run", bundle).0)
    }

    /// Leaves a container running, and returns its id.
    pub fn start(&self, bundle: &Path) -> Result<String> {
        let (mut create, id) = self.launch("create", bundle);
        time(&mut create)?;
        time(&mut self.command(&["start", &id]))?;
        Ok(id)
    }

    pub fn delete(&self, id: &str) -> Result<f64> {
        time(&mut self.command(&["delete", "--force", id]))
    }

    pub fn version(&self) -> Result<String> {
        let text = succeed(Command::new(&self.program).arg("--version"))?;
        Ok(text.lines().next().unwrap_or_default().into())
    }
}

/// A copy beside the original, as installing makes one. The linker writes a page at a time, which
/// leaves its file cached in pieces that are slower to map than those of any installed program.
fn install(built: &Path) -> Result<PathBuf> {
    static COPY: OnceLock<PathBuf> = OnceLock::new();
    let copy = built.with_file_name("installed/stockade");
    if COPY.get().is_none() {
        let programs =
            ["stockade", "stockade-gateway", "stockade-pull"].map(|it| built.with_file_name(it));
        succeed(
            Command::new("install")
                .arg("-Dt")
                .arg(copy.with_file_name(""))
                .args(programs),
        )?;
    }
    Ok(COPY.get_or_init(|| copy).clone())
}

/// Milliseconds from before the spawn to after the exit. A failure is an error, never a sample.
pub fn time(command: &mut Command) -> Result<f64> {
    // A file, since a container that lives on would keep a pipe open.
    let errors = format!("{SCRATCH}/errors-{:?}", std::thread::current().id());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&errors)?);
    let started = Instant::now();
    let status = command.status()?;
    let elapsed = started.elapsed().as_secs_f64() * 1e3;
    if !status.success() {
        return Err(format!("{command:?}: {status}: {}", fs::read_to_string(errors)?).into());
    }
    Ok(elapsed)
}

/// The standard output of a command that has to succeed.
pub fn succeed(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .map_err(|error: io::Error| format!("{command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
