//! `stockade setup`: print an engine's configuration, or merge it into the engine's file.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Global, global::Selection};
use base::error::{Context, Result, bail, ensure};
use base::log;
use linux::host;
use policy::Policy;
use setup::file::{self, Written};
use setup::{HANDLERS, STARTER_POLICY, containerd, crio, docker, handler_names, kubernetes};

#[derive(clap::Args)]
pub struct Args {
    /// The engine to connect to Stockade, or `policy`
    engine: Engine,
    /// Merge into the engine's file, with a backup, instead of printing
    #[arg(long)]
    write: bool,
    /// The file to merge into [default: /etc/docker/daemon.json, /etc/containerd/config.toml,
    /// /etc/crio/crio.conf.d/90-stockade.conf or /etc/stockade/kubernetes.yaml]
    #[arg(long, value_name = "FILE", requires = "write")]
    config: Option<PathBuf>,
    /// The layout of containerd's file [default: with --write the file's own, or else 2]
    #[arg(long, value_name = "VERSION")]
    config_version: Option<containerd::Version>,
    /// The folder in which the engine will find Stockade [default: the one it runs from]
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Engine {
    /// A runtime for each handler, in daemon.json
    Docker,
    /// A CRI runtime for each handler, in config.toml
    Containerd,
    /// A runtime for each handler, in a drop-in of CRI-O's
    Crio,
    /// The RuntimeClasses and the admission policy, for kubectl apply
    Kubernetes,
    /// A policy to start from, with two profiles
    Policy,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    ensure!(
        args.config_version.is_none() || args.engine == Engine::Containerd,
        "--config-version is only for containerd"
    );
    let runtime = global.runtime(&Selection::default())?;
    let policy = if args.engine == Engine::Policy {
        Policy::default()
    } else {
        runtime.policy()?
    };
    let profiles = &Vec::from_iter(policy.profiles.keys().cloned());
    let path = args
        .config
        .as_deref()
        .or(args.engine.file())
        .unwrap_or(runtime.policy_path());
    let merge = |text: &str| match args.engine {
        Engine::Policy
            if text == STARTER_POLICY || path.symlink_metadata().is_err() || !args.write =>
        {
            Ok(STARTER_POLICY.into())
        }
        Engine::Policy => bail!(
            "there is a policy already, and it is left as it is. Without --write, the starter is printed"
        ),
        Engine::Docker => docker::merge(text, &bin_dir(&args, profiles)?, profiles),
        Engine::Containerd => containerd::merge(
            text,
            &bin_dir(&args, profiles)?,
            profiles,
            args.config_version,
            &if args.write {
                containerd::Node::around(path, text)?
            } else {
                containerd::Node::default()
            },
        ),
        Engine::Crio => {
            let monitor = if args.write {
                crio::monitor(path)?
            } else {
                None
            };
            crio::merge(
                text,
                &bin_dir(&args, profiles)?,
                profiles,
                monitor.as_deref(),
            )
        }
        Engine::Kubernetes => kubernetes::merge(text, &policy),
    };
    let text = if args.write {
        report(args.engine, path, &file::update(path, merge)?)
    } else {
        merge("")?
    };
    std::io::stdout()
        .write_all(text.as_bytes())
        .context("write to standard output")?;
    Ok(0)
}

/// `cargo install` makes no symlinks, and an engine would notice only at the first container.
/// Nothing else knows of the profiles, so `--write` makes theirs.
fn bin_dir(args: &Args, profiles: &[String]) -> Result<PathBuf> {
    let folder = match &args.bin_dir {
        Some(folder) => std::path::absolute(folder).context("resolve --bin-dir")?,
        None => host::own_binary()?.with_file_name(""),
    };
    for (index, path) in handler_names(profiles)
        .map(|name| folder.join(name))
        .enumerate()
    {
        if path.exists() {
            continue;
        }
        let shown = path.display();
        if path.ends_with("stockade") {
            log::warn(format_args!(
                "{shown} does not exist. Install Stockade there"
            ));
            break;
        }
        if args.write && index >= HANDLERS.len() {
            std::os::unix::fs::symlink("stockade", &path)
                .with_context(|| format!("make the link {shown}"))?;
            continue;
        }
        log::warn(format_args!(
            "{shown} does not exist. Run: ln -s stockade {shown}"
        ));
    }
    Ok(folder)
}

fn report(engine: Engine, path: &Path, outcome: &Written) -> String {
    let is_k3s = path.starts_with("/var/lib/rancher/k3s");
    let path = path.display();
    let done = match outcome {
        Written::Unchanged => return format!("{path} is up to date.\n"),
        Written::Created => format!("Created {path}."),
        Written::Replaced { backup } => {
            format!("Updated {path}. The old file is {}.", backup.display())
        }
    };
    let apply = match engine {
        Engine::Docker => "systemctl reload docker".to_owned(),
        Engine::Containerd if is_k3s => "systemctl restart k3s, or k3s-agent".to_owned(),
        Engine::Containerd => "systemctl restart containerd".to_owned(),
        Engine::Crio => "systemctl restart crio".to_owned(),
        Engine::Kubernetes => format!("kubectl apply -f {path}"),
        Engine::Policy => "stockade setup docker --write, or the same for your engine".to_owned(),
    };
    format!("{done}\nTo apply it, run: {apply}\n")
}

impl Engine {
    /// The policy's is wherever `--policy` says.
    fn file(self) -> Option<&'static Path> {
        Some(Path::new(match self {
            Self::Policy => return None,
            Self::Docker => docker::DEFAULT_FILE,
            Self::Containerd => containerd::DEFAULT_FILE,
            Self::Crio => crio::DEFAULT_FILE,
            Self::Kubernetes => kubernetes::DEFAULT_FILE,
        }))
    }
}
