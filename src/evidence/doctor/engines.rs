//! Whether each installed engine has handlers that lead to this binary.
//!
//! A handler with Stockade's name and another runtime behind it is the worst case: every container
//! starts, and none is confined.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Check, Health};
use crate::error::{Context, Error, Result};
use crate::host;
use crate::input::{self, MIB};
use crate::setup::{HANDLERS, containerd, docker};

struct Engine {
    name: &'static str,
    program: &'static str,
    /// Later files override earlier ones. `NAME.d` is a folder of them.
    files: &'static [&'static str],
    /// Where its table of runtimes may be, and a runtime's binary in that, as JSON pointers.
    runtimes: &'static [&'static str],
    binary: &'static str,
    fix: &'static str,
}

const ENGINES: [Engine; 4] = [
    Engine {
        name: "docker",
        program: "dockerd",
        files: &[docker::DEFAULT_FILE],
        runtimes: &["/runtimes"],
        binary: "/path",
        fix: "Run `stockade setup docker --write`, and restart Docker.",
    },
    Engine {
        name: "containerd",
        program: "containerd",
        files: &[containerd::DEFAULT_FILE, "/etc/containerd/conf.d"],
        runtimes: &[
            "/plugins/io.containerd.grpc.v1.cri/containerd/runtimes",
            "/plugins/io.containerd.cri.v1.runtime/containerd/runtimes",
        ],
        binary: "/options/BinaryName",
        fix: "Run `stockade setup containerd --write`, and restart containerd.",
    },
    Engine {
        name: "cri-o",
        program: "crio",
        files: &["/etc/crio/crio.conf", "/etc/crio/crio.conf.d"],
        runtimes: &["/crio/runtime/runtimes"],
        binary: "/runtime_path",
        fix: "Set runtime_path under [crio.runtime.runtimes.stockade] in /etc/crio/crio.conf.d.",
    },
    Engine {
        name: "podman",
        program: "podman",
        files: &[
            "/etc/containers/containers.conf",
            "/etc/containers/containers.conf.d",
        ],
        runtimes: &["/engine/runtimes"],
        binary: "/0",
        fix: "Add it under [engine.runtimes] in /etc/containers/containers.conf, or pass --runtime.",
    },
];

pub fn checks() -> Vec<Check> {
    let is_installed = |engine: &&Engine| {
        host::find_program(engine.program).is_some() || Path::new(engine.files[0]).exists()
    };
    ENGINES
        .iter()
        .filter(is_installed)
        .map(Engine::check)
        .collect()
}

impl Engine {
    fn check(&self) -> Check {
        let handlers = match self.handlers() {
            Ok(handlers) => handlers,
            Err(error) => {
                return Check::failed(self.name, &error, "Correct that file, or run this as root.");
            }
        };
        let faults = handlers.iter().filter_map(|(name, binary)| {
            Some(format!(
                "handler {name} {}",
                fault(name, binary.as_deref())?
            ))
        });
        let faults: Vec<String> = faults.collect();
        let names: Vec<&str> = handlers.iter().map(|(name, _)| name.as_str()).collect();
        if !faults.is_empty() {
            Check {
                result: Health::Failed,
                ..Check::warning(self.name, faults.join("; "), self.fix)
            }
        } else if names.is_empty() {
            Check::warning(
                self.name,
                "installed, and has no handler for Stockade",
                self.fix,
            )
        } else {
            Check::ok(self.name, names.join(" "))
        }
    }

    /// Those that have Stockade's name or its binary, each with its binary.
    fn handlers(&self) -> Result<Vec<(String, Option<String>)>> {
        let mut handlers = std::collections::BTreeMap::new();
        for file in self
            .files
            .iter()
            .flat_map(|place| files_at(Path::new(place)))
        {
            let settings = read(&file).with_context(|| format!("read {}", file.display()))?;
            let tables = self
                .runtimes
                .iter()
                .filter_map(|pointer| settings.pointer(pointer)?.as_object());
            for (name, runtime) in tables.flatten() {
                let binary = runtime
                    .pointer(self.binary)
                    .and_then(Value::as_str)
                    .map(String::from);
                let known: &mut Option<String> = handlers.entry(name.clone()).or_default();
                *known = binary.or(known.take());
            }
        }
        let is_ours = |text: &str| file_name(text).starts_with("stockade");
        handlers.retain(|name, binary| is_ours(name) || binary.as_deref().is_some_and(is_ours));
        Ok(handlers.into_iter().collect())
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn files_at(place: &Path) -> Vec<PathBuf> {
    let mut files = input::list(place).unwrap_or_else(|_| vec![place.into()]);
    files.retain(|file| file.is_file());
    files.sort();
    files
}

fn read(file: &Path) -> Result<Value> {
    let text = input::read_path(file, MIB)?;
    match file
        .extension()
        .is_some_and(|extension| extension == "json")
    {
        true if text.trim().is_empty() => Ok(Value::Null),
        true => Ok(text.parse()?),
        false => toml::from_str(&text).map_err(|error| Error::new(error.message())),
    }
}

/// Completes the sentence "handler NAME ...".
fn fault(name: &str, binary: Option<&str>) -> Option<String> {
    let Some(binary) = binary.filter(|binary| !binary.is_empty()) else {
        return Some("names no binary, so it may run runc".into());
    };
    let Some(path) = host::find_program(binary) else {
        return Some(format!("runs {binary}, which does not exist"));
    };
    if !is_own_binary(&path) {
        return Some(format!("runs {binary}, which is not this Stockade"));
    }
    // The binary's name is what selects the tier.
    let promises_tier = name != "stockade" && HANDLERS.contains(&name);
    (promises_tier && file_name(binary) != name)
        .then(|| format!("runs {binary}, whose name does not select that tier"))
}

fn is_own_binary(path: &Path) -> bool {
    let same = || -> Result<bool> {
        let (own, other) = (host::own_binary()?, path.canonicalize()?);
        Ok(own == other
            || own.metadata()?.len() == other.metadata()?.len()
                && fs::read(own)? == fs::read(other)?)
    };
    same().unwrap_or(false)
}
