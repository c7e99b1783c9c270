//! The options that `do`, `sandbox create` and `pool fill` share, and those that `do` and `sandbox exec` do.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::global::Selection;
use super::result_file::ResultFile;
use base::error::{Context, Result, ensure};
use base::process::{Ending, How};
use base::{fd, log, text, units};
use bundle::ContainerPath;
use egress::Rule;
use egress::secret;
use egress::secret::Grant;
use files::image;
use sandbox::{Base, Invocation, Options, Report, Volume, environment};

/// What a claim can't change of a pool's member.
pub const FIXED: [&str; 6] = ["rootfs", "image", "volume", "memory", "pids", "cpus"];

#[derive(clap::Args)]
#[group(id = "request")]
#[command(about = None, long_about = None)]
pub struct SandboxFlags {
    #[command(flatten)]
    pub selection: Selection,
    /// Use this image in place of the host's programs: one that Docker, podman or containerd has, or the path of an OCI layout or a `docker save` archive
    #[arg(long, value_name = "REF", conflicts_with = "rootfs")]
    image: Option<String>,
    /// Use this folder, which is not changed, in place of the host's programs
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Show a file or folder of the host. `nolock` says that no file lock matters there, so others may write it too
    #[arg(short, long, value_name = "SRC:DST[:ro|:nolock]")]
    volume: Vec<Volume>,
    /// Put this folder at /work, as the command's own. What it makes there belongs to the folder's owner
    #[arg(long, value_name = "DIR[:ro]", value_parser = Volume::workspace)]
    workspace: Option<Volume>,
    #[command(flatten)]
    variables: Variables,
    /// Let it reach this host, such as example.com, *.example.com, db:5432 or public. `none` seals it
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Let it use the caller's variable NAME in request headers to these hosts, over HTTPS, and never read it
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
    /// The working folder [default: the image's, or /work]
    #[arg(short, long, value_name = "DIR", value_parser = folder)]
    workdir: Option<ContainerPath>,
    /// The memory limit, such as 512m [default: the tier's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| units::memory(text, "that"))]
    memory: Option<u64>,
    /// The most processes and threads, one of them the sandbox's init [default: the tier's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=4 << 20))]
    pids: Option<u32>,
    /// The most CPU time, in CPUs, such as 1.5 [default: the tier's]
    #[arg(long, value_name = "N", value_parser = units::cpus)]
    cpus: Option<f64>,
}

#[derive(clap::Args)]
#[group(id = "variables")]
#[command(about = None, long_about = None)]
pub struct Variables {
    /// Set an environment variable. With no value, pass the caller's on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Set the variables that this file has, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Set the variables that this file has, each with a NUL after it. --secret looks for its value here first
    #[arg(long, value_name = "FILE")]
    env0: Vec<PathBuf>,
}

impl Variables {
    /// Each as `NAME=VALUE`, with the values of `secrets` last.
    pub fn gather(self, secrets: &[Grant]) -> Result<Vec<OsString>> {
        let mut given = Vec::new();
        for path in &self.env0 {
            let read = environment::read_terminated(path);
            given.extend(read.with_context(|| format!("--env0 {}", path.display()))?);
        }
        let mut all = environment::gather(&self.env_file, [given.clone(), self.env].concat())?;
        for grant in secrets {
            all.push(environment::secret(&grant.name, &given).context("--secret")?);
        }
        Ok(all)
    }
}

impl SandboxFlags {
    pub fn resolve(self) -> Result<Options> {
        let base = match (self.image, self.rootfs) {
            // A pool is refilled from another working folder.
            (Some(path), _) if image::is_path(&path) => Base::Image(
                std::path::absolute(&path)?
                    .to_str()
                    .context("--image: its path is not UTF-8")?
                    .into(),
            ),
            (Some(name), _) => Base::Image(name),
            (_, Some(root)) => Base::Folder(
                fd::real_path(&root, fd::Links::Systems)
                    .with_context(|| format!("--rootfs {}", root.display()))?,
            ),
            _ => Base::HostPrograms,
        };
        let secrets = secret::list(self.secret.iter().map(String::as_str)).context("--secret")?;
        let env = self.variables.gather(&secrets)?;
        Ok(Options {
            base,
            env,
            secrets,
            volumes: self.volume,
            workspace: self.workspace,
            workdir: self.workdir,
            memory: self.memory,
            pids: self.pids,
            cpus: self.cpus,
            allow: allowed(&self.allow).context("--allow")?,
            ..Options::default()
        })
    }
}

#[derive(clap::Args)]
#[group(id = "running")]
#[command(about = None, long_about = None)]
pub struct CommandFlags {
    /// Kill all that the command started after this long, such as 90s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// At the timeout send SIGTERM, and kill only this much later
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = grace, requires = "timeout")]
    grace: Duration,
    /// Write how it ended to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub result: Option<PathBuf>,
}

impl CommandFlags {
    pub fn invocation(&self, command: Vec<OsString>) -> Invocation {
        Invocation {
            command,
            timeout: self.timeout,
            grace: self.grace,
            counts_denials: self.result.is_some(),
            ..Invocation::default()
        }
    }

    /// Writes the result whatever `run` comes to, and returns the status to exit with.
    pub fn report(&self, is_quiet: bool, run: impl FnOnce() -> Result<Report>) -> Result<u8> {
        let failed = || {
            format!(
                "--result {}",
                self.result.clone().unwrap_or_default().display()
            )
        };
        // First, so that no command runs whose result can't be written.
        let file = self.result.as_deref().map(ResultFile::open);
        let file = file.transpose().with_context(failed)?;
        let report = run().unwrap_or_else(|error| Report::new(Ending::of_error(&error)));
        match (
            report.ending.how,
            self.timeout.map(humantime::format_duration),
        ) {
            _ if is_quiet => {}
            (How::Timeout, Some(time)) if report.has_answered => {
                log::error(format_args!("timed out after {time} (--timeout)"))
            }
            (How::Timeout | How::Reclaimed, _) => report
                .ending
                .reason
                .iter()
                .for_each(|it| log::error(format_args!("timed out: {it}"))),
            _ => report.ending.reason.iter().for_each(log::error),
        }
        let write = |file: ResultFile| {
            file.write(&(text::printable_json(serde_json::to_string(&report)?) + "\n"))
        };
        file.map_or(Ok(()), write)
            .with_context(failed)
            .map(|()| report.ending.status())
    }
}

pub fn folder(text: &str) -> Result<ContainerPath> {
    ensure!(text.starts_with('/'), "it is not an absolute path");
    Ok(ContainerPath::new(text))
}

fn allowed(texts: &[String]) -> Result<Option<Vec<Rule>>> {
    match texts {
        [] => Ok(None),
        [only] if only == "none" => Ok(Some(Vec::new())),
        _ => egress::list(texts.iter().flat_map(|it| it.split(','))).map(Some),
    }
}

fn grace(text: &str) -> Result<Duration> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ if text == "0" => Ok(Duration::ZERO),
        _ => units::duration(text),
    }
}
