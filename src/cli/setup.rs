//! `stockade setup`: print an engine's configuration, or merge it into the engine's file.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result, ensure};
use crate::setup::file::{self, Written};
use crate::setup::{HANDLERS, containerd, docker, kubernetes};
use crate::{host, log};

#[derive(clap::Args)]
pub struct Args {
    /// The engine to connect to Stockade
    engine: Engine,
    /// Merge into the engine's file, with a backup, instead of printing
    #[arg(long)]
    write: bool,
    /// The file to merge into [default: /etc/docker/daemon.json, /etc/containerd/config.toml or
    /// /etc/stockade/kubernetes.yaml]
    #[arg(long, value_name = "FILE", requires = "write")]
    config: Option<PathBuf>,
    /// The layout of containerd's file [default: the file's own, or else 2]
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
    /// The RuntimeClasses and the admission policy, for kubectl apply
    Kubernetes,
}

pub fn run(args: Args) -> Result<u8> {
    ensure!(
        args.config_version.is_none() || args.engine == Engine::Containerd,
        "--config-version is only for containerd"
    );
    let merge = |text: &str| match args.engine {
        Engine::Docker => docker::merge(text, &bin_dir(&args)?),
        Engine::Containerd => containerd::merge(text, &bin_dir(&args)?, args.config_version),
        Engine::Kubernetes => kubernetes::merge(text),
    };
    let text = if args.write {
        let path = args.config.as_deref().unwrap_or(args.engine.file());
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
fn bin_dir(args: &Args) -> Result<PathBuf> {
    let folder = match &args.bin_dir {
        Some(folder) => std::path::absolute(folder).context("resolve --bin-dir")?,
        None => host::own_binary()?.with_file_name(""),
    };
    for path in HANDLERS.map(|name| folder.join(name)) {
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
        log::warn(format_args!(
            "{shown} does not exist. Run: ln -s stockade {shown}"
        ));
    }
    Ok(folder)
}

fn report(engine: Engine, path: &Path, outcome: &Written) -> String {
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
        Engine::Containerd => "systemctl restart containerd".to_owned(),
        Engine::Kubernetes => format!("kubectl apply -f {path}"),
    };
    format!("{done}\nTo apply it, run: {apply}\n")
}

impl Engine {
    fn file(self) -> &'static Path {
        Path::new(match self {
            Self::Docker => docker::DEFAULT_FILE,
            Self::Containerd => containerd::DEFAULT_FILE,
            Self::Kubernetes => kubernetes::DEFAULT_FILE,
        })
    }
}
