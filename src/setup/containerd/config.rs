//! All the files that containerd reads, and the cgroup driver that follows from them.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{SHIM, Version};
use crate::edit::{read_values, values};
use base::error::{Error, Result, bail};
use base::log;
use linux::host;

/// In containerd's order: the main file, and then what each imports. A later value wins.
#[derive(Default)]
pub struct Config {
    files: Vec<(PathBuf, Table)>,
    /// The file that is being changed.
    own: PathBuf,
}

impl Config {
    /// With `text` as the file at `path`, which is the main one or a drop-in of the `config.toml` above its folder.
    pub fn around(path: &Path, text: &str) -> Result<Self> {
        let own = std::path::absolute(path)?;
        let mut config = Self {
            own: own.clone(),
            files: Vec::new(),
        };
        let above = own.ancestors().nth(2).map(|it| it.join("config.toml"));
        let main = above.filter(|it| it.is_file());
        if let Some(main) = &main {
            config.load(main.clone(), text)?;
        }
        if config.paths().all(|it| it != own) {
            let is_drop_in = own.with_file_name("").extension() == Some("d".as_ref());
            if let Some(main) = main.filter(|_| is_drop_in) {
                log::warn(format_args!(
                    "no entry of imports in {} names {}, so containerd will not read it",
                    main.display(),
                    own.display()
                ));
            }
            config.files.clear();
            config.load(own, text)?;
        }
        Ok(config)
    }

    fn load(&mut self, main: PathBuf, own_text: &str) -> Result<()> {
        let mut pending = VecDeque::from([main]);
        while let Some(path) = pending.pop_front() {
            let real = path.canonicalize().ok();
            let is_same =
                |it: &Path| it == path || real.is_some() && it.canonicalize().ok() == real;
            if self.paths().any(is_same) {
                continue;
            }
            let file = match path == self.own {
                true => values(own_text)?,
                false => read_values(&path)?,
            };
            let imports = file.get("imports").and_then(Value::as_array);
            for import in imports.into_iter().flatten().filter_map(Value::as_str) {
                pending.extend(self.expand(&path.with_file_name("").join(import))?);
            }
            self.files.push((path, file));
        }
        Ok(())
    }

    /// The file that is being changed may not exist yet.
    fn expand(&self, import: &Path) -> Result<Vec<PathBuf>> {
        let text = import.to_string_lossy();
        if !text.contains('*') {
            return Ok(vec![import.into()]);
        }
        let invalid = |error| Error::new(format!("imports has {text:?}: {error}"));
        let mut paths = Vec::from_iter(glob::glob(&text).map_err(invalid)?.flatten());
        let options = glob::MatchOptions {
            require_literal_separator: true,
            ..glob::MatchOptions::new()
        };
        let pattern = glob::Pattern::new(&text).map_err(invalid)?;
        if pattern.matches_path_with(&self.own, options) {
            paths.push(self.own.clone());
        }
        paths.sort();
        Ok(paths)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    pub(super) fn version(&self) -> Option<i64> {
        self.files.first()?.1.get("version")?.as_integer()
    }

    /// The value that each file gives to `key` in the CRI's table `containerd`.
    fn settings(&self, key: &str) -> impl Iterator<Item = &Value> {
        let tables = self.files.iter().filter_map(|(_, file)| cri(file));
        tables.filter_map(move |cri| cri.get("containerd")?.get(key))
    }

    pub(super) fn default_runtime(&self) -> &str {
        let names = self.settings("default_runtime_name");
        names.filter_map(Value::as_str).last().unwrap_or("runc")
    }

    /// Whether containerd tells the kubelet to use systemd's cgroups. Its default runtime decides. If that has no
    /// options, the first runtime by name that has some decides. If none has, it depends on whether systemd runs.
    pub fn uses_systemd(&self) -> bool {
        // The built-in runtime has options even if no file gives it any.
        let mut runtimes = BTreeMap::from([("runc", (SHIM, Some(false)))]);
        let tables = self.settings("runtimes").filter_map(Value::as_table);
        for (name, runtime) in tables.flatten() {
            let (kind, systemd) = runtimes.entry(name).or_default();
            let named = runtime.get("runtime_type").and_then(Value::as_str);
            *kind = named.unwrap_or(kind);
            if let Some(options) = runtime.get("options") {
                let chosen = options.get("SystemdCgroup").and_then(Value::as_bool);
                *systemd = chosen.or(*systemd).or(Some(false));
            }
        }
        let choice = |name: &str| match runtimes.get(name)? {
            (SHIM | "", systemd) => *systemd,
            _ => None,
        };
        let mut others = runtimes.keys().filter(|name| !name.starts_with("stockade"));
        choice(self.default_runtime())
            .or_else(|| others.find_map(|name| choice(name)))
            .unwrap_or_else(host::has_systemd)
    }

    /// containerd 2.1 takes the CRI's settings in one layout, and drops those in the other without an error.
    /// `own` is the version that the file being changed is to have them in.
    pub fn check_layouts(&self, own: Option<Version>) -> Result<()> {
        let first_with = |layout: Version| {
            let will_have = own.is_some_and(|it| it.plugin() == layout.plugin());
            self.files.iter().find_map(|(path, file)| {
                let has = plugin(file, layout).is_some_and(|it| it.get("containerd").is_some());
                (has || will_have && *path == self.own).then_some(path)
            })
        };
        match (first_with(Version::Two), first_with(Version::Three)) {
            (Some(old), Some(new)) if old != new => bail!(
                "{} is for config version 2 and {} for a later one, and containerd would drop the runtimes of one. Give them one version",
                old.display(),
                new.display()
            ),
            _ => Ok(()),
        }
    }

    /// Only a node whose main file is of version 2 can be running containerd 1.
    pub(super) fn warn_of_drop_ins(&self) {
        let mut others = self.files.iter().filter(|(path, _)| *path != self.own);
        let with_cri = others.find(|(_, file)| cri(file).is_some());
        if let (Some((other, _)), Some(2)) = (with_cri, self.version()) {
            log::warn(format_args!(
                "{} has CRI settings too. containerd 1 keeps only those of the file that it reads last, so there put all in one",
                other.display()
            ));
        }
    }
}

fn plugin(file: &Table, layout: Version) -> Option<&Value> {
    file.get("plugins")?.get(layout.plugin())
}

fn cri(file: &Table) -> Option<&Value> {
    plugin(file, Version::Three).or(plugin(file, Version::Two))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "[plugins.'io.containerd.cri.v1.runtime'.containerd]";

    fn uses_systemd(settings: &[&str]) -> bool {
        let text = format!("version = 3\n{HEAD}\n{}", settings.join("\n"));
        let config = Config::around(Path::new("/absent"), &text);
        config.unwrap().uses_systemd()
    }

    #[test]
    fn a_default_runtime_with_no_options_leaves_the_driver_to_the_next_that_has_some() {
        let bare = format!("default_runtime_name = 'crun'\nruntimes.crun.runtime_type = '{SHIM}'");
        let systemd_in = |name| format!("runtimes.{name}.options.SystemdCgroup = true");
        let options = "runtimes.crun.options.BinaryName = 'crun'";
        assert!(!uses_systemd(&[&bare]));
        assert!(uses_systemd(&[&bare, &systemd_in("runc")]));
        assert!(uses_systemd(&[&bare, &systemd_in("nvidia")]));
        assert!(!uses_systemd(&[&bare, options, &systemd_in("runc")]));
        assert!(!uses_systemd(&[&systemd_in("stockade")]));
    }

    #[test]
    fn a_drop_in_counts_if_it_is_imported_and_the_last_one_wins() {
        let folder = tempfile::tempdir().unwrap();
        let main = folder.path().join("config.toml");
        let drop_ins = folder.path().join("conf.d");
        let importing = "version = 4\nimports = ['conf.d/*.toml', 'conf.d/../config.toml']";
        std::fs::create_dir(&drop_ins).unwrap();
        std::fs::write(&main, importing).unwrap();
        for (name, value) in [("1.toml", false), ("2.toml", true), ("3.toml.bak", false)] {
            let text =
                format!("version = 3\n{HEAD}\nruntimes.runc.options.SystemdCgroup = {value}");
            std::fs::write(drop_ins.join(name), text).unwrap();
        }
        assert!(Config::around(&main, importing).unwrap().uses_systemd());
        assert!(!Config::around(&main, "version = 4").unwrap().uses_systemd());
        let new = Config::around(&drop_ins.join("stockade.toml"), "").unwrap();
        assert_eq!((new.uses_systemd(), new.version()), (true, Some(4)));

        let old = Config::around(&drop_ins.join("old.toml"), "").unwrap();
        assert!(old.check_layouts(Some(Version::Four)).is_ok());
        let error = old.check_layouts(Some(Version::Two)).unwrap_err();
        let cause = "old.toml is for config version 2";
        assert!(error.to_string().contains(cause));

        std::fs::write(drop_ins.join("4.toml"), "[").unwrap();
        let error = Config::around(&main, importing).err().unwrap().to_string();
        assert!(error.contains("4.toml"), "{error}");
    }
}
