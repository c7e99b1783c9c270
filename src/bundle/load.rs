//! Loads a bundle, or the file that `exec` or `update` is given, within stated limits.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{ContainerPath, Hook, Namespace, Process, Resources, Spec, json};
use base::error::{Context, Result, bail, ensure};
use base::fd;
use base::input::{self, MIB};

/// Engines send about 20 KiB, and the kernel takes at most 6 MiB of arguments and environment.
const SIZE_LIMIT: u64 = 8 * MIB;

/// For mounts, devices, paths and hooks, whose cost grows faster than their text.
const COUNT_LIMIT: usize = 16_384;

/// For the lists in `linux.resources`, where each entry is compared with every other.
const RULE_LIMIT: usize = 4096;

pub struct Bundle {
    /// Absolute.
    pub path: PathBuf,
    pub spec: Spec,
}

impl Bundle {
    pub fn load(path: &Path) -> Result<Self> {
        let path = fd::real_path(path, fd::Links::Roots)
            .with_context(|| format!("open the bundle {}", path.display()))?;
        let file = path.join("config.json");
        let text = input::read_regular(&file, SIZE_LIMIT)?;
        let spec = Spec::parse(&text, &path).with_context(|| file.display())?;
        Ok(Self { path, spec })
    }
}

impl Spec {
    /// Relative host paths count from `bundle`.
    pub fn parse(text: &str, bundle: &Path) -> Result<Self> {
        let mut spec: Self = json::parse(text)?;
        spec.validate()?;
        // Before 1.3, 0 meant no limit. The first process runs under any, and systemd takes no 0.
        let after_major = spec.oci_version.strip_prefix("1.");
        let minor = after_major.and_then(|it| it.split('.').next()?.parse().ok());
        if minor >= Some(3_u32) && spec.linux.resources.pids.limit == Some(0) {
            spec.linux.resources.pids.limit = Some(1);
        }
        spec.root.path = bundle.join(&spec.root.path);
        let root = ContainerPath::new(&spec.root.path.to_string_lossy());
        for mount in &mut spec.mounts {
            if mount.is_bind() && !mount.source.is_empty() {
                mount.source = bundle.join(&mount.source).to_string_lossy().into();
            }
            // runc also takes a destination by its path on the host.
            if mount.destination.is_within(root.as_str()) {
                let inside = &mount.destination.as_str()[root.as_str().len()..];
                mount.destination = ContainerPath::new(inside);
            }
        }
        Ok(spec)
    }

    fn validate(&self) -> Result<()> {
        let version = &self.oci_version;
        let major = version.split('.').next().unwrap_or_default();
        if !matches!(major, "" | "0" | "1") {
            bail!("ociVersion: {version:?} is not supported, only version 1");
        }
        let has_root = !self.root.path.as_os_str().is_empty();
        ensure!(has_root, "root.path: root must be specified");
        let has_process = self.process.is_some();
        ensure!(has_process, "process: process property must not be empty");
        let has_empty_key = self.annotations.contains_key("");
        ensure!(!has_empty_key, "annotations: a key is empty");
        let (linux, hooks) = (&self.linux, self.hooks.stages());
        let counts = [
            ("mounts", self.mounts.len()),
            ("annotations", self.annotations.len()),
            ("hooks", hooks.iter().map(|stage| stage.len()).sum()),
            ("linux.devices", linux.devices.len()),
            ("linux.maskedPaths", linux.masked_paths.len()),
            ("linux.readonlyPaths", linux.readonly_paths.len()),
            ("linux.namespaces", linux.namespaces.len()),
        ];
        check_counts(&counts, COUNT_LIMIT)?;
        linux.resources.validate()?;
        for (index, Namespace { kind, .. }) in linux.namespaces.iter().enumerate() {
            if linux.namespaces[..index].iter().any(|it| it.kind == *kind) {
                bail!("linux.namespaces: malformed spec file: duplicated ns {kind}");
            }
        }
        for Hook { path, timeout, .. } in hooks.into_iter().flatten() {
            let is_absolute = path.is_absolute();
            ensure!(is_absolute, "hooks: the path {path:?} is not absolute");
            let is_positive = timeout.is_none_or(|seconds| seconds > 0);
            ensure!(is_positive, "hooks: a timeout must be above zero");
        }
        Ok(())
    }
}

impl Process {
    pub fn load(path: &Path) -> Result<Self> {
        let file = fd::open_input(path, fd::Links::Roots)
            .with_context(|| format!("open {}", path.display()))?;
        let text = input::read_text(file, SIZE_LIMIT)
            .with_context(|| format!("read {}", path.display()))?;
        Self::parse(&text).with_context(|| path.display())
    }

    pub fn parse(text: &str) -> Result<Self> {
        json::parse(text)
    }
}

impl Resources {
    pub fn read(source: impl Read) -> Result<Self> {
        let resources: Self = json::parse(&input::read_text(source, SIZE_LIMIT)?)?;
        resources.validate().map(|()| resources)
    }

    fn validate(&self) -> Result<()> {
        let throttled: usize = self.block_io.throttles().map(Vec::len).iter().sum();
        let block_devices = self.block_io.weight_device.len() + throttled;
        let priorities = self.network.priorities.len();
        let counts = [
            ("linux.resources.devices", self.devices.len()),
            ("linux.resources.blockIO", block_devices),
            ("linux.resources.hugepageLimits", self.hugepage_limits.len()),
            ("linux.resources.network.priorities", priorities),
        ];
        check_counts(&counts, RULE_LIMIT)
    }
}

fn check_counts(counts: &[(&str, usize)], limit: usize) -> Result<()> {
    match counts.iter().find(|(_, count)| *count > limit) {
        Some((field, count)) => bail!("{field}: it has {count} entries, and the limit is {limit}"),
        None => Ok(()),
    }
}
