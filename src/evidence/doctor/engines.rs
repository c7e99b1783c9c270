//! Whether each installed engine has handlers that lead to this binary.
//!
//! A handler with Stockade's name and another runtime behind it is the worst case: every container
//! starts, and none is confined.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Check, Health};
use base::error::{Context, Error, Result};
use base::input::{self, MIB};
use linux::host;
use policy::EGRESS_ANNOTATION;
use setup::{HANDLERS, containerd, docker};

struct Engine {
    name: &'static str,
    program: &'static str,
    /// Later files override earlier ones. `NAME.d` is a folder of them.
    files: &'static [&'static str],
    /// Whether the first of them names the others.
    imports: bool,
    runs_pods: bool,
    /// Where its table of runtimes may be, and a runtime's binary in that, as JSON pointers.
    runtimes: &'static [&'static str],
    binary: &'static str,
    /// The list of a pod's annotations that a runtime gets, if it does not get all.
    annotations: Option<&'static str>,
    fix: &'static str,
}

#[derive(Default)]
struct Handler {
    binary: Option<String>,
    /// Whether it is given the annotation for egress.
    forwards: bool,
}

const CONTAINERD: Engine = Engine {
    name: "containerd",
    program: "containerd",
    files: &[containerd::DEFAULT_FILE],
    imports: true,
    runs_pods: true,
    runtimes: &[
        "/plugins/io.containerd.grpc.v1.cri/containerd/runtimes",
        "/plugins/io.containerd.cri.v1.runtime/containerd/runtimes",
    ],
    binary: "/options/BinaryName",
    annotations: Some("/pod_annotations"),
    fix: "Run `stockade setup containerd --write`, and restart containerd.",
};

const ENGINES: [Engine; 5] = [
    Engine {
        name: "docker",
        program: "dockerd",
        files: &[docker::DEFAULT_FILE],
        imports: false,
        runs_pods: false,
        runtimes: &["/runtimes"],
        binary: "/path",
        annotations: None,
        fix: "Run `stockade setup docker --write`, and restart Docker.",
    },
    CONTAINERD,
    Engine {
        name: "k3s",
        program: "k3s",
        files: &["/var/lib/rancher/k3s/agent/etc/containerd/config.toml"],
        fix: "Add the handlers in a drop-in that its config.toml imports, or in its template. See containerd.md.",
        ..CONTAINERD
    },
    Engine {
        name: "cri-o",
        program: "crio",
        files: &["/etc/crio/crio.conf", "/etc/crio/crio.conf.d"],
        imports: false,
        runs_pods: true,
        runtimes: &["/crio/runtime/runtimes"],
        binary: "/runtime_path",
        annotations: None,
        fix: "Run `stockade setup crio --write`, and restart CRI-O.",
    },
    Engine {
        name: "podman",
        program: "podman",
        files: &[
            "/etc/containers/containers.conf",
            "/etc/containers/containers.conf.d",
        ],
        imports: false,
        runs_pods: false,
        runtimes: &["/engine/runtimes"],
        binary: "/0",
        annotations: None,
        fix: "Add it under [engine.runtimes] in /etc/containers/containers.conf, or pass --runtime.",
    },
];

pub fn checks(profiles: &[String]) -> Vec<Check> {
    let is_installed = |engine: &&Engine| {
        host::find_program(engine.program).is_some()
            || engine.files.iter().any(|it| Path::new(it).exists())
    };
    ENGINES
        .iter()
        .filter(is_installed)
        .map(|engine| engine.check(profiles))
        .collect()
}

impl Engine {
    fn check(&self, profiles: &[String]) -> Check {
        let handlers = match self.handlers() {
            Ok(handlers) => handlers,
            Err(error) => {
                return Check {
                    wired: self.runs_pods.then(Vec::new),
                    ..Check::failed(self.name, &error, "Correct that file, or run this as root.")
                };
            }
        };
        let faults = handlers.iter().filter_map(|(name, it)| {
            Some(format!(
                "handler {name} {}",
                fault(name, it.binary.as_deref(), profiles)?
            ))
        });
        let faults: Vec<String> = faults.collect();
        let names: Vec<&str> = handlers.keys().map(String::as_str).collect();
        let deaf = handlers
            .iter()
            .filter(|(_, it)| self.annotations.is_some() && !it.forwards);
        let deaf = Vec::from_iter(deaf.map(|(name, _)| name.as_str()));
        let missing = Vec::from_iter(
            setup::handler_names(profiles)
                .skip(HANDLERS.len())
                .filter(|it| !handlers.contains_key(it)),
        );
        let is_wired = |name: &&str| {
            !deaf.contains(name)
                && fault(name, handlers[*name].binary.as_deref(), profiles).is_none()
        };
        let wired = self.runs_pods.then(|| {
            names
                .iter()
                .copied()
                .filter(is_wired)
                .map(String::from)
                .collect()
        });
        let check = if !faults.is_empty() {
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
        } else if !deaf.is_empty() {
            let detail = format!(
                "{} would drop the annotation {EGRESS_ANNOTATION}, and its list with it",
                deaf.join(", ")
            );
            Check {
                result: Health::Failed,
                ..Check::warning(self.name, detail, self.fix)
            }
        } else if !missing.is_empty() {
            Check::warning(
                self.name,
                format_args!("has no handler {}", missing.join(", ")),
                self.fix,
            )
        } else {
            Check::ok(self.name, names.join(" "))
        };
        Check { wired, ..check }
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let found = Vec::from_iter(
            self.files
                .iter()
                .flat_map(|place| files_at(Path::new(place))),
        );
        let (Some(main), true) = (found.first(), self.imports) else {
            return Ok(found);
        };
        let node =
            input::read_path(main, MIB).and_then(|text| containerd::Node::around(main, &text));
        let node = node.with_context(|| format!("read {}", main.display()))?;
        node.check_layouts(None)?;
        Ok(node.paths().map(Into::into).collect())
    }

    /// Those that have Stockade's name or its binary.
    fn handlers(&self) -> Result<BTreeMap<String, Handler>> {
        let mut handlers = BTreeMap::new();
        for file in self.files()? {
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
                let known: &mut Handler = handlers.entry(name.clone()).or_default();
                known.binary = binary.or(known.binary.take());
                if let Some(patterns) = self
                    .annotations
                    .and_then(|it| runtime.pointer(it)?.as_array())
                {
                    let has_it = |it: &str| {
                        it.strip_suffix('*')
                            .map_or(it == EGRESS_ANNOTATION, |start| {
                                EGRESS_ANNOTATION.starts_with(start)
                            })
                    };
                    known.forwards = patterns.iter().filter_map(Value::as_str).any(has_it);
                }
            }
        }
        let is_ours = |text: &str| file_name(text).starts_with("stockade");
        handlers.retain(|name, it| is_ours(name) || it.binary.as_deref().is_some_and(is_ours));
        Ok(handlers)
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
fn fault(name: &str, binary: Option<&str>, profiles: &[String]) -> Option<String> {
    let Some(binary) = binary.filter(|binary| !binary.is_empty()) else {
        return Some("names no binary, so it may run runc".into());
    };
    let Some(path) = host::find_program(binary) else {
        return Some(format!("runs {binary}, which does not exist"));
    };
    if !is_own_binary(&path) {
        return Some(format!("runs {binary}, which is not this Stockade"));
    }
    let selected = file_name(binary);
    if selected.starts_with("stockade-") && setup::handler_names(profiles).all(|it| it != selected)
    {
        return Some(format!(
            "runs {binary}, and the policy has no profile of that name"
        ));
    }
    // The binary's name is what selects the tier.
    let promises_tier = name != "stockade" && setup::handler_names(profiles).any(|it| it == name);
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
