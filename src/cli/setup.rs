//! `stockade setup`: print an engine's configuration, or merge it into the engine's file.

use std::path::{Path, PathBuf};

use super::{Global, output};
use base::error::{Context, Result, ensure};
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
    let runtime = global.usual_runtime()?;
    let policy = match args.engine {
        Engine::Policy => Policy::default(),
        _ => runtime.policy()?,
    };
    let usual = match args.engine {
        Engine::Docker => Path::new(docker::DEFAULT_FILE),
        Engine::Containerd => Path::new(containerd::DEFAULT_FILE),
        Engine::Crio => Path::new(crio::DEFAULT_FILE),
        Engine::Kubernetes => Path::new(kubernetes::DEFAULT_FILE),
        Engine::Policy => runtime.policy_path(),
    };
    let path = args.config.as_deref().unwrap_or(usual);
    let merge = |text: &str| merge(&args, &policy, path, text);
    let text = match args.write {
        true => report(args.engine, path, &file::update(path, merge)?),
        false => merge("")?,
    };
    output::whole(text.as_bytes()).map(|()| 0)
}

/// Merges Stockade's part into `text`. Only `--write` looks at the file at `path` and at those around it.
fn merge(args: &Args, policy: &Policy, path: &Path, text: &str) -> Result<String> {
    let profiles = &Vec::from_iter(policy.profiles.keys().cloned());
    match args.engine {
        Engine::Policy => {
            ensure!(
                text == STARTER_POLICY || path.symlink_metadata().is_err() || !args.write,
                "there is a policy already, and it is left as it is. Without --write, the starter is printed"
            );
            Ok(STARTER_POLICY.into())
        }
        Engine::Docker => docker::merge(text, &bin_dir(args, profiles)?, profiles),
        Engine::Containerd => {
            let folder = bin_dir(args, profiles)?;
            let config = args.write.then(|| containerd::Config::around(path, text));
            let config = config.transpose()?.unwrap_or_default();
            containerd::merge(text, &folder, profiles, args.config_version, &config)
        }
        Engine::Crio => {
            let monitor = args.write.then(|| crio::monitor(path));
            let monitor = monitor.transpose()?.flatten();
            let folder = bin_dir(args, profiles)?;
            crio::merge(text, &folder, profiles, monitor.as_deref())
        }
        Engine::Kubernetes => kubernetes::merge(text, policy),
    }
}

/// The folder that holds the handlers. `cargo install` makes no symlinks, and an engine would notice only at its
/// first container, so this warns of a missing one. No installer knows the profiles, so `--write` makes their links.
fn bin_dir(args: &Args, profiles: &[String]) -> Result<PathBuf> {
    let folder = match &args.bin_dir {
        Some(folder) => std::path::absolute(folder).context("resolve --bin-dir")?,
        None => host::own_binary()?.with_file_name(""),
    };
    for name in handler_names(profiles).filter(|name| !folder.join(name).exists()) {
        let path = folder.join(&name);
        let shown = path.display();
        if name == "stockade" {
            log::warn(format!("{shown} does not exist. Install Stockade there"));
            break;
        } else if args.write && !HANDLERS.contains(&name.as_str()) {
            std::os::unix::fs::symlink("stockade", &path)
                .with_context(|| format!("make the link {shown}"))?;
        } else {
            let fix = format!("Run: ln -s stockade {shown}");
            log::warn(format!("{shown} does not exist. {fix}"));
        }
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
