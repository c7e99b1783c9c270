//! All the files that containerd reads, and the cgroup driver that follows from them.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{SHIM, Version};
use crate::edit::values;
use base::error::{Context, Error, Result, bail};
use base::input::{self, MIB};
use base::log;
use linux::host;

/// In containerd's order: the main file, and then what each imports. A later value wins.
#[derive(Default)]
pub struct Node {
    files: Vec<(PathBuf, Table)>,
    /// The one that is being changed.
    own: PathBuf,
}

impl Node {
    /// With `text` as the file at `path`, which is the main one or a drop-in of the `config.toml` above its folder.
    pub fn around(path: &Path, text: &str) -> Result<Self> {
        let own = std::path::absolute(path)?;
        let mut node = Self {
            own: own.clone(),
            files: Vec::new(),
        };
        let main = own
            .parent()
            .and_then(Path::parent)
            .map(|it| it.join("config.toml"))
            .filter(|it| it.is_file());
        if let Some(main) = &main {
            node.load(main.clone(), text)?;
        }
        if node.paths().all(|it| it != own) {
            if let Some(main) =
                main.filter(|_| own.with_file_name("").extension() == Some("d".as_ref()))
            {
                log::warn(format_args!(
                    "no entry of imports in {} names {}, so containerd will not read it",
                    main.display(),
                    own.display()
                ));
            }
            node.files.clear();
            node.load(own, text)?;
        }
        Ok(node)
    }

    fn load(&mut self, main: PathBuf, own_text: &str) -> Result<()> {
        let mut pending = VecDeque::from([main]);
        while let Some(path) = pending.pop_front() {
            let is_read = |it: &Path| {
                it == path
                    || it
                        .canonicalize()
                        .is_ok_and(|it| path.canonicalize().is_ok_and(|real| real == it))
            };
            if self.paths().any(is_read) {
                continue;
            }
            let file = match path == self.own {
                true => values(own_text)?,
                false => input::read_regular(&path, 16 * MIB)
                    .and_then(|it| values(&it))
                    .with_context(|| format!("read {}", path.display()))?,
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
        if glob::Pattern::new(&text)
            .map_err(invalid)?
            .matches_path_with(&self.own, options)
        {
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

    fn sections(&self) -> impl Iterator<Item = &Value> {
        self.files
            .iter()
            .filter_map(|(_, file)| cri(file)?.get("containerd"))
    }

    pub(super) fn default_runtime(&self) -> &str {
        let names = self
            .sections()
            .filter_map(|it| it.get("default_runtime_name")?.as_str());
        names.last().unwrap_or("runc")
    }

    /// What containerd tells the kubelet: the choice of its default runtime, or if that has no options, of the
    /// first by name that has, or else whether systemd runs.
    pub fn uses_systemd(&self) -> bool {
        // The built-in runtime has options even if no file gives it any.
        let mut runtimes = BTreeMap::from([("runc", (SHIM, Some(false)))]);
        for (name, runtime) in self
            .sections()
            .filter_map(|it| it.get("runtimes")?.as_table())
            .flatten()
        {
            let (kind, systemd) = runtimes.entry(name).or_default();
            *kind = runtime
                .get("runtime_type")
                .and_then(Value::as_str)
                .unwrap_or(kind);
            if let Some(options) = runtime.get("options") {
                *systemd = options
                    .get("SystemdCgroup")
                    .and_then(Value::as_bool)
                    .or(*systemd)
                    .or(Some(false));
            }
        }
        let others = runtimes
            .keys()
            .copied()
            .filter(|name| !name.starts_with("stockade"));
        let choice = |name| {
            runtimes
                .get(name)
                .filter(|(kind, _)| [SHIM, ""].contains(kind))?
                .1
        };
        [self.default_runtime()]
            .into_iter()
            .chain(others)
            .find_map(choice)
            .unwrap_or_else(host::has_systemd)
    }

    /// containerd 2.1 takes the CRI's settings in one layout, and drops those in the other without an error.
    /// `own` is the version that the file being changed is to have them in.
    pub fn check_layouts(&self, own: Option<Version>) -> Result<()> {
        let with = |layout: Version| {
            let has = |file: &Table| {
                file.get("plugins")
                    .and_then(|it| it.get(layout.plugin())?.get("containerd"))
                    .is_some()
            };
            let will_have = |path: &Path| {
                path == self.own && own.is_some_and(|it| it.plugin() == layout.plugin())
            };
            self.files
                .iter()
                .find(|(path, file)| has(file) || will_have(path))
                .map(|(path, _)| path)
        };
        match (with(Version::Two), with(Version::Three)) {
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
        let mut others = self
            .files
            .iter()
            .filter(|(path, file)| *path != self.own && cri(file).is_some());
        if let Some((other, _)) = others.next().filter(|_| self.version() == Some(2)) {
            log::warn(format_args!(
                "{} has CRI settings too. containerd 1 keeps only those of the file that it reads last, so there put all in one",
                other.display()
            ));
        }
    }
}

fn cri(file: &Table) -> Option<&Value> {
    let plugins = file.get("plugins")?;
    [Version::Three, Version::Two]
        .iter()
        .find_map(|it| plugins.get(it.plugin()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "[plugins.'io.containerd.cri.v1.runtime'.containerd]";

    fn uses_systemd(settings: &str) -> bool {
        Node::around(
            Path::new("/absent"),
            &format!("version = 3\n{HEAD}\n{settings}"),
        )
        .unwrap()
        .uses_systemd()
    }

    #[test]
    fn a_default_runtime_with_no_options_leaves_the_driver_to_the_next_that_has_some() {
        let bare = format!("default_runtime_name = 'crun'\nruntimes.crun.runtime_type = '{SHIM}'");
        assert!(!uses_systemd(&bare));
        assert!(uses_systemd(&format!(
            "{bare}\nruntimes.runc.options.SystemdCgroup = true"
        )));
        assert!(uses_systemd(&format!(
            "{bare}\nruntimes.nvidia.options.SystemdCgroup = true"
        )));
        assert!(!uses_systemd(&format!(
            "{bare}\nruntimes.crun.options.BinaryName = 'crun'\nruntimes.runc.options.SystemdCgroup = true"
        )));
        assert!(!uses_systemd(
            "runtimes.stockade.options.SystemdCgroup = true"
        ));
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
        assert!(Node::around(&main, importing).unwrap().uses_systemd());
        assert!(!Node::around(&main, "version = 4").unwrap().uses_systemd());
        let new = Node::around(&drop_ins.join("stockade.toml"), "").unwrap();
        assert_eq!((new.uses_systemd(), new.version()), (true, Some(4)));

        let old = Node::around(&drop_ins.join("old.toml"), "").unwrap();
        assert!(old.check_layouts(Some(Version::Four)).is_ok());
        assert!(
            old.check_layouts(Some(Version::Two))
                .unwrap_err()
                .to_string()
                .contains("old.toml is for config version 2")
        );

        std::fs::write(drop_ins.join("4.toml"), "[").unwrap();
        let error = Node::around(&main, importing).err().unwrap().to_string();
        assert!(error.contains("4.toml"), "{error}");
    }
}
