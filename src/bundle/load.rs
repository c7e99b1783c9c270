//! Loads a bundle, or the file that `exec` or `update` is given, within stated limits.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Process, Resources, Spec, json};
use crate::error::{Context, Result, ensure};
use crate::input::{self, MIB};

/// Engines send about 20 KiB, and the kernel takes at most 6 MiB of arguments and environment.
const SIZE_LIMIT: u64 = 8 * MIB;

/// For mounts, devices, rules, paths and hooks, whose cost grows faster than their text.
const COUNT_LIMIT: usize = 16_384;

pub struct Bundle {
    /// Absolute.
    pub path: PathBuf,
    pub spec: Spec,
}

impl Bundle {
    pub fn load(path: &Path) -> Result<Self> {
        let path = path
            .canonicalize()
            .with_context(|| format!("open the bundle {}", path.display()))?;
        let file = path.join("config.json");
        let text = input::read_path(&file, SIZE_LIMIT)?;
        let spec = Spec::parse(&text, &path).with_context(|| file.display())?;
        Ok(Self { path, spec })
    }
}

impl Spec {
    /// Relative host paths count from `bundle`.
    pub fn parse(text: &str, bundle: &Path) -> Result<Self> {
        let mut spec: Self = json::parse(text)?;
        spec.validate()?;
        spec.root.path = bundle.join(&spec.root.path);
        for mount in spec
            .mounts
            .iter_mut()
            .filter(|mount| mount.is_bind() && !mount.source.is_empty())
        {
            mount.source = bundle.join(&mount.source).to_string_lossy().into();
        }
        Ok(spec)
    }

    fn validate(&self) -> Result<()> {
        let version = &self.oci_version;
        let major = version.split('.').next().unwrap_or_default();
        ensure!(
            matches!(major, "" | "0" | "1"),
            "ociVersion: {version:?} is not supported, only version 1"
        );
        ensure!(
            !self.root.path.as_os_str().is_empty(),
            "root.path: root must be specified"
        );
        ensure!(
            self.process.is_some(),
            "process: process property must not be empty"
        );
        ensure!(
            !self.annotations.contains_key(""),
            "annotations: a key is empty"
        );
        let (linux, hooks) = (&self.linux, self.hooks.stages());
        let counts = [
            ("mounts", self.mounts.len()),
            ("annotations", self.annotations.len()),
            ("hooks", hooks.iter().map(|stage| stage.len()).sum()),
            ("linux.devices", linux.devices.len()),
            ("linux.resources.devices", linux.resources.devices.len()),
            ("linux.maskedPaths", linux.masked_paths.len()),
            ("linux.readonlyPaths", linux.readonly_paths.len()),
            ("linux.namespaces", linux.namespaces.len()),
        ];
        for (field, count) in counts {
            ensure!(
                count <= COUNT_LIMIT,
                "{field}: it has {count} entries, and the limit is {COUNT_LIMIT}"
            );
        }
        for (index, namespace) in linux.namespaces.iter().enumerate() {
            let kind = namespace.kind;
            let is_first = linux.namespaces[..index]
                .iter()
                .all(|earlier| earlier.kind != kind);
            ensure!(
                is_first,
                "linux.namespaces: malformed spec file: duplicated ns {kind}"
            );
        }
        for hook in hooks.into_iter().flatten() {
            ensure!(
                hook.path.is_absolute(),
                "hooks: the path {:?} is not absolute",
                hook.path
            );
            ensure!(
                hook.timeout.is_none_or(|seconds| seconds > 0),
                "hooks: a timeout must be above zero"
            );
        }
        Ok(())
    }
}

impl Process {
    pub fn load(path: &Path) -> Result<Self> {
        json::parse(&input::read_path(path, SIZE_LIMIT)?).with_context(|| path.display())
    }
}

impl Resources {
    pub fn read(source: impl Read) -> Result<Self> {
        json::parse(&input::read_text(source, SIZE_LIMIT)?)
    }
}
