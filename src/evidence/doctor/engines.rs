//! Whether each installed engine has handlers that lead to this binary.
//!
//! A handler with Stockade's name and another runtime behind it is the worst case: every container
//! starts, and none is confined.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Check;
use base::error::{Context, Error, Result};
use base::input::{self, MIB};
use linux::host;
use policy::EGRESS_ANNOTATION;
use setup::containerd::{self, Config};
use setup::{HANDLERS, docker};

struct Engine {
    name: &'static str,
    program: &'static str,
    /// Later files override earlier ones. `NAME.d` is a folder of them.
    files: &'static [&'static str],
    /// If so, the first file imports the others, and a runtime gets only the annotations of a pod that it lists.
    is_containerd: bool,
    runs_pods: bool,
    /// Where its table of runtimes may be, and a runtime's binary in that, as JSON pointers.
    runtimes: &'static [&'static str],
    binary: &'static str,
    fix: &'static str,
}

#[derive(Default)]
struct Handler {
    binary: Option<String>,
    gets_egress_annotation: bool,
}

const CONTAINERD: Engine = Engine {
    name: "containerd",
    program: "containerd",
    files: &[containerd::DEFAULT_FILE],
    is_containerd: true,
    runs_pods: true,
    runtimes: &[
        "/plugins/io.containerd.grpc.v1.cri/containerd/runtimes",
        "/plugins/io.containerd.cri.v1.runtime/containerd/runtimes",
    ],
    binary: "/options/BinaryName",
    fix: "Run `stockade setup containerd --write`, and restart containerd.",
};

const ENGINES: [Engine; 5] = [
    Engine {
        name: "docker",
        program: "dockerd",
        files: &[docker::DEFAULT_FILE],
        is_containerd: false,
        runs_pods: false,
        runtimes: &["/runtimes"],
        binary: "/path",
        fix: "Run `stockade setup docker --write`, and restart Docker.",
    },
    CONTAINERD,
    Engine {
        name: "k3s",
        program: "k3s",
        files: &["/var/lib/rancher/k3s/agent/etc/containerd/config.toml"],
        fix: "Add the handlers in a drop-in that its config.toml imports, or in its template. See docs/guides/containerd.md.",
        ..CONTAINERD
    },
    Engine {
        name: "cri-o",
        program: "crio",
        files: &["/etc/crio/crio.conf", "/etc/crio/crio.conf.d"],
        is_containerd: false,
        runs_pods: true,
        runtimes: &["/crio/runtime/runtimes"],
        binary: "/runtime_path",
        fix: "Run `stockade setup crio --write`, and restart CRI-O.",
    },
    Engine {
        name: "podman",
        program: "podman",
        files: &[
            "/etc/containers/containers.conf",
            "/etc/containers/containers.conf.d",
        ],
        is_containerd: false,
        runs_pods: false,
        runtimes: &["/engine/runtimes"],
        binary: "/0",
        fix: "Add it under [engine.runtimes] in /etc/containers/containers.conf, or pass --runtime.",
    },
];

/// `expected` has the name of each handler that the policy calls for.
pub fn checks(expected: &[String]) -> impl Iterator<Item = Check> {
    let is_installed = |engine: &&Engine| {
        host::find_program(engine.program).is_some()
            || engine.files.iter().any(|it| Path::new(it).exists())
    };
    ENGINES.iter().filter(is_installed).map(|engine| {
        let mut sound = Vec::new();
        let mut check = engine.check(expected, &mut sound).unwrap_or_else(|error| {
            let fix = "Correct that file, or run this as root.";
            Check::of_error(engine.name, &error, fix)
        });
        check.sound_handlers = engine.runs_pods.then_some(sound);
        check
    })
}

impl Engine {
    /// Adds the name of each handler that is configured correctly to `sound`.
    fn check(&self, expected: &[String], sound: &mut Vec<String>) -> Result<Check> {
        let handlers = self.handlers()?;
        let (mut faults, mut dropping) = (Vec::new(), Vec::new());
        for (name, handler) in &handlers {
            if let Some(fault) = fault(name, handler.binary.as_deref(), expected) {
                faults.push(format!("handler {name} {fault}"));
            } else if self.is_containerd && !handler.gets_egress_annotation {
                dropping.push(name.as_str());
            } else {
                sound.push(name.clone());
            }
        }
        let mut missing = expected[HANDLERS.len()..].to_vec();
        missing.retain(|name| !handlers.contains_key(name));
        Ok(if !faults.is_empty() {
            Check::failed(self.name, faults.join("; "), self.fix)
        } else if handlers.is_empty() {
            let detail = "installed, and has no handler for Stockade";
            Check::warning(self.name, detail, self.fix)
        } else if !dropping.is_empty() {
            let detail = format!(
                "{} would drop the annotation {EGRESS_ANNOTATION}, and its list with it",
                dropping.join(", ")
            );
            Check::failed(self.name, detail, self.fix)
        } else if !missing.is_empty() {
            let detail = format!("has no handler {}", missing.join(", "));
            Check::warning(self.name, detail, self.fix)
        } else {
            Check::ok(self.name, sound.join(" "))
        })
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let found = Vec::from_iter(self.files.iter().flat_map(setup::files_at));
        let (Some(main), true) = (found.first(), self.is_containerd) else {
            return Ok(found);
        };
        let config = input::read_path(main, MIB).and_then(|text| Config::around(main, &text));
        let config = config.with_context(|| format!("read {}", main.display()))?;
        config.check_layouts(None)?;
        Ok(config.paths().map(Into::into).collect())
    }

    /// The engine's runtimes that have Stockade's name or its binary.
    fn handlers(&self) -> Result<BTreeMap<String, Handler>> {
        let mut handlers = BTreeMap::<String, Handler>::new();
        for file in self.files()? {
            let settings = read(&file).with_context(|| format!("read {}", file.display()))?;
            let table_at = |pointer: &&str| settings.pointer(pointer)?.as_object();
            for (name, runtime) in self.runtimes.iter().filter_map(table_at).flatten() {
                let handler = handlers.entry(name.clone()).or_default();
                if let Some(binary) = runtime.pointer(self.binary).and_then(Value::as_str) {
                    handler.binary = Some(binary.into());
                }
                if let Some(Value::Array(patterns)) = runtime.get("pod_annotations") {
                    handler.gets_egress_annotation = patterns.iter().any(matches_egress_annotation);
                }
            }
        }
        let is_ours = |text: &str| file_name(text).starts_with("stockade");
        handlers.retain(|name, it| is_ours(name) || it.binary.as_deref().is_some_and(is_ours));
        Ok(handlers)
    }
}

fn matches_egress_annotation(pattern: &Value) -> bool {
    let start = pattern.as_str().and_then(|it| it.strip_suffix('*'));
    pattern == EGRESS_ANNOTATION || start.is_some_and(|it| EGRESS_ANNOTATION.starts_with(it))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn read(file: &Path) -> Result<Value> {
    let text = input::read_path(file, MIB)?;
    match file.extension() == Some("json".as_ref()) {
        true if text.trim().is_empty() => Ok(Value::Null),
        true => Ok(text.parse()?),
        false => toml::from_str(&text).map_err(|error| Error::new(error.message())),
    }
}

/// Completes the sentence "handler NAME ...".
fn fault(name: &str, binary: Option<&str>, expected: &[String]) -> Option<String> {
    let Some(binary) = binary.filter(|binary| !binary.is_empty()) else {
        return Some("names no binary, so it may run runc".into());
    };
    let Some(path) = host::find_program(binary) else {
        return Some(format!("runs {binary}, which does not exist"));
    };
    // The binary's name is what selects the tier.
    let selected = file_name(binary);
    let is_expected = |name: &str| expected.iter().any(|it| it == name);
    let problem = if !is_own_binary(&path).unwrap_or(false) {
        "which is not this Stockade"
    } else if selected.starts_with("stockade-") && !is_expected(selected) {
        "and the policy has no profile of that name"
    } else if name != "stockade" && is_expected(name) && selected != name {
        "whose name does not select that tier"
    } else {
        return None;
    };
    Some(format!("runs {binary}, {problem}"))
}

fn is_own_binary(path: &Path) -> Result<bool> {
    let (own, other) = (host::own_binary()?, path.canonicalize()?);
    Ok(own == other
        || own.metadata()?.len() == other.metadata()?.len() && fs::read(own)? == fs::read(other)?)
}
