//! The transient scope unit that holds a container when systemd manages the cgroups.
//!
//! systemd makes the cgroup and is told its limits, since it writes what it knows again at every
//! reload. The limits are still written directly as well, because it ignores a write that fails.

mod annotations;
mod bus;
mod properties;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use zbus::zvariant::Value;

use self::bus::{Bus, MANAGER};
use super::devices::DevicePolicy;
use super::settings::Setting;
use super::{Cgroup, files};
use base::error::{Context, Result, bail};
use base::log;

type Property = (String, Value<'static>);

/// The annotation's words for a unit that systemd forgets once it has ended, even in failure.
const SELF_REMOVAL: (&str, &str) = ("CollectMode", "'inactive-or-failed'");

#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub unit: String,
    pub slice: String,
    /// Whether the manager is the user's own.
    pub user: bool,
    /// Further properties of the unit, as the bundle's annotations spell them.
    pub annotated: BTreeMap<String, String>,
}

impl Cgroup {
    /// Takes the unit's further properties from the `org.systemd.property.*` annotations.
    pub fn annotate(&mut self, annotations: &BTreeMap<String, String>) -> Result<()> {
        let Some(scope) = &mut self.scope else {
            return Ok(());
        };
        for (key, text) in annotations {
            if let Some(name) = key.strip_prefix("org.systemd.property.") {
                annotations::parse(name, text)?;
                scope.annotated.insert(name.into(), text.clone());
            }
        }
        Ok(())
    }

    /// For a container that is deleted as soon as it ends, so that no engine will ask its unit how it did.
    pub fn keep_no_failed_unit(&mut self) {
        if let Some(scope) = &mut self.scope {
            let (name, value) = SELF_REMOVAL;
            scope.annotated.entry(name.into()).or_insert(value.into());
        }
    }
}

impl Scope {
    pub fn is_named_by(path: &str) -> bool {
        matches!(path.split(':').collect::<Vec<_>>()[..], [slice, _, _] if !path.contains('/') && (slice.is_empty() || slice.ends_with(".slice")))
    }

    /// Reads `slice:prefix:name`. Also returns the scope's folder beneath a hierarchy's root.
    pub fn locate(path: &str, id: &str, user: bool) -> Result<(Self, PathBuf)> {
        let (slice, prefix, name) = match path.split(':').collect::<Vec<_>>()[..] {
            [""] => ("", "stockade", id),
            [slice, prefix, name] => (slice, prefix, name),
            _ => bail!(
                "expected cgroupsPath to be of format \"slice:prefix:name\" for systemd cgroups, got {path:?} instead"
            ),
        };
        if name.ends_with(".slice") {
            bail!("cgroupsPath {path:?} names a slice, and a container needs a scope");
        }
        let scope = Self {
            // `+` is the one character of a container's id that a unit's name can't have.
            unit: format!("{prefix}-{name}.scope").replace('+', "\\x2b"),
            slice: match slice {
                "" if user => "user.slice".into(),
                "" => "system.slice".into(),
                slice => slice.into(),
            },
            user,
            annotated: BTreeMap::new(),
        };
        let valid = |it: u8| it.is_ascii_alphanumeric() || b"_.-\\".contains(&it);
        let names = [&scope.unit, &scope.slice];
        if let Some(name) = names.iter().find(|name| !name.bytes().all(valid)) {
            bail!("{name:?} is not a valid name for a systemd unit");
        }
        let beneath_manager = slice_folder(&scope.slice)?.join(folder_name(&scope.unit));
        Ok((scope, managers_folder(user)?.join(beneath_manager)))
    }

    /// Whether systemd will remove the unit and its cgroup by itself, once that has become empty.
    pub fn removes_itself(&self) -> bool {
        let (name, value) = SELF_REMOVAL;
        self.annotated.get(name).is_some_and(|it| it == value)
    }

    /// Returns once `pid` is in the scope. `is_left_over` tells whether a unit of its name is an ended container's.
    pub fn start(
        &self,
        pid: Pid,
        settings: &[Setting],
        devices: &DevicePolicy,
        v2: bool,
        is_left_over: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        let mut properties = properties::of_scope(&self.slice, pid, v2);
        properties.extend(self.limits(settings)?);
        if !self.user {
            properties.extend(properties::of_devices(devices, v2)?);
        }
        for (name, text) in &self.annotated {
            properties.push(annotations::parse(name, text)?);
        }
        self.with_bus("start", |bus| {
            let no_other_units: &[(&str, &[Property])] = &[];
            let arguments = (&self.unit, "replace", &properties, no_other_units);
            let mut reply = bus.call(MANAGER, "StartTransientUnit", &arguments)?;
            let since = Instant::now();
            // A failed unit keeps its name, and one that has just emptied has not yet given it up.
            files::eventually(|| {
                if reply.is_error("UnitExists") {
                    // With no inotify watch to spare, systemd never hears that a cgroup has emptied.
                    if since.elapsed() > Duration::from_secs(1) && is_left_over()? {
                        self.end(bus)?;
                    } else {
                        self.reset_failure(bus)?;
                    }
                    reply = bus.call(MANAGER, "StartTransientUnit", &arguments)?;
                }
                Ok(!reply.is_error("UnitExists"))
            })?;
            bus.finish_job(reply)
        })
    }

    pub fn set(&self, settings: &[Setting]) -> Result<()> {
        let arguments = (&self.unit, true, self.limits(settings)?);
        let set = |bus: &mut Bus| bus.call(MANAGER, "SetUnitProperties", &arguments);
        self.with_bus("update", |bus| set(bus)?.check())
    }

    /// Before version 252 systemd rejects the weight that means idle. Nor does it touch that file at a reload.
    fn limits(&self, settings: &[Setting]) -> Result<Vec<Property>> {
        let mut limits = properties::of_limits(settings)?;
        if limits.iter().any(properties::is_idle) {
            let version = Bus::connect(self.user)?.manager_property("Version");
            let version = version.context("ask systemd for its version")?;
            let mut runs_of_digits = version.split(|c: char| !c.is_ascii_digit());
            let number = runs_of_digits.find_map(|it| it.parse::<u32>().ok());
            limits.retain(|it| !properties::is_idle(it) || number >= Some(252));
        }
        Ok(limits)
    }

    /// Moves `pid` into `folder`, which is the scope's or one beneath it.
    pub fn attach(&self, pid: Pid, folder: &Path) -> Result<()> {
        let top = folder_name(&self.unit);
        let beneath = folder.iter().skip_while(|part| **part != *top).skip(1);
        let beneath = Path::new("/").join(beneath.collect::<PathBuf>());
        let pids = vec![pid.as_raw().unsigned_abs()];
        let arguments = (&self.unit, &*beneath.to_string_lossy(), pids);
        let attach = |bus: &mut Bus| bus.call(MANAGER, "AttachProcessesToUnit", &arguments);
        self.with_bus("add a process to", |bus| attach(bus)?.check())
    }

    pub fn stop(&self) -> Result<()> {
        self.with_bus("stop", |bus| self.end(bus))
    }

    fn end(&self, bus: &mut Bus) -> Result<()> {
        let reply = bus.call(MANAGER, "StopUnit", &(&self.unit, "replace"))?;
        if !reply.is_error("NoSuchUnit") {
            bus.finish_job(reply)?;
            self.reset_failure(bus)?;
        }
        Ok(())
    }

    /// Removes the unit if it ended in failure, as after an OOM kill. A running one is untouched.
    pub fn forget_failure(&self) {
        // A user's manager ends with their last session, and takes its units with it.
        let reset = self.with_bus("reset", |bus| self.reset_failure(bus));
        reset.unwrap_or_else(log::warn);
    }

    fn reset_failure(&self, bus: &mut Bus) -> Result<()> {
        let reply = bus.call(MANAGER, "ResetFailedUnit", &(&self.unit,))?;
        if reply.is_error("NoSuchUnit") {
            return Ok(());
        }
        reply.check()
    }

    fn with_bus(&self, verb: &str, talk: impl FnOnce(&mut Bus) -> Result<()>) -> Result<()> {
        Bus::connect(self.user)
            .and_then(|mut bus| talk(&mut bus))
            .with_context(|| format!("{verb} the systemd unit {}", self.unit))
    }
}

/// The top of the tree that a manager has, beneath a hierarchy's root.
fn managers_folder(user: bool) -> Result<PathBuf> {
    // A connection costs systemd about as much as a call, so the usual case avoids one: if pid 1 is in
    // /init.scope, the manager's tree is the whole hierarchy.
    let is_at_root = |listing: String| listing == "0::/init.scope";
    if !user && files::try_read(Path::new("/proc/1"), "cgroup").is_ok_and(is_at_root) {
        return Ok(PathBuf::new());
    }
    let folder = Bus::connect(user)?.manager_property("ControlGroup");
    files::beneath(&folder.context("ask systemd for its cgroup")?)
}

/// A slice's name spells its ancestry: `a-b.slice` is `a.slice/a-b.slice`.
fn slice_folder(slice: &str) -> Result<PathBuf> {
    let stem = match slice.strip_suffix(".slice") {
        Some("-") => return Ok(PathBuf::new()),
        Some(stem) if !stem.split('-').any(str::is_empty) => stem,
        _ => bail!("invalid slice name {slice:?}"),
    };
    let ancestors = stem.match_indices('-').map(|(end, _)| &stem[..end]);
    let folder = |stem| folder_name(&format!("{stem}.slice"));
    Ok(ancestors.chain([stem]).map(folder).collect())
}

/// systemd escapes a name that could be taken for one of the kernel's files.
fn folder_name(unit: &str) -> String {
    const CONTROLLERS: [&str; 8] = [
        "cpu", "cpuacct", "cpuset", "io", "blkio", "memory", "devices", "pids",
    ];
    let stem = unit.rsplit_once('.').map_or(unit, |(stem, _)| stem);
    let escaped =
        unit.starts_with(['_', '.']) || unit.starts_with("cgroup.") || CONTROLLERS.contains(&stem);
    format!("{}{unit}", if escaped { "_" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slices_name_gives_its_folder() {
        for (slice, folder) in [
            ("-.slice", ""),
            ("a-b-c.slice", "a.slice/a-b.slice/a-b-c.slice"),
            ("cpu-x.slice", "_cpu.slice/cpu-x.slice"),
        ] {
            assert_eq!(slice_folder(slice).unwrap(), Path::new(folder));
        }
    }

    #[test]
    fn a_path_that_names_no_scope_is_an_error() {
        let bad_forms = ["/a/b", "a:b", ":p:../n", ":p:n.slice"];
        let bad_slices = ["a--b.slice:p:n", "a:p:n", "../a.slice:p:n"];
        for path in bad_forms.into_iter().chain(bad_slices) {
            let error = Scope::locate(path, "id", false).unwrap_err().to_string();
            assert!(!error.contains("connect"), "{path}: {error}");
        }
    }
}
