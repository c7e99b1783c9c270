//! Intel RDT: puts a container in a class of service of the resctrl filesystem.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use base::error::{Context, Result, bail, ensure, unless};
use bundle::IntelRdt;

const MOUNT: &str = "/sys/fs/resctrl";

/// Only a description, which is stored before anything is made.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub class: PathBuf,
    /// A class that the bundle names is shared with others, and outlives the container.
    pub shared: bool,
    pub monitor: Option<PathBuf>,
}

impl Group {
    pub fn locate(id: &str, rdt: &IntelRdt) -> Result<Self> {
        let group = Self::beneath(Path::new(MOUNT), id, rdt)?;
        ensure!(
            rustix::fs::statfs(MOUNT).is_ok_and(|it| it.f_type == libc::RDTGROUP_SUPER_MAGIC),
            "intelRdt is specified in config, but Intel RDT is not enabled: resctrl is not mounted at {MOUNT}"
        );
        Ok(group)
    }

    fn beneath(mount: &Path, id: &str, rdt: &IntelRdt) -> Result<Self> {
        let class = match rdt.clos_id.as_str() {
            "" => mount.join(id),
            "/" => mount.to_owned(),
            name => {
                let plain = !matches!(name, "." | "..") && !name.contains(['/', '\0', '\n']);
                ensure!(plain, "invalid intelRdt.closID {name:?}");
                mount.join(name)
            }
        };
        let monitor = class.join("mon_groups").join(id);
        Ok(Self {
            monitor: rdt.enable_monitoring.then_some(monitor),
            shared: !rdt.clos_id.is_empty(),
            class,
        })
    }

    pub fn create(&self, rdt: &IntelRdt) -> Result<()> {
        let class = self.class.display();
        let wanted = schemata(rdt);
        if self.shared && self.class.exists() {
            // Others are using the class, so it has to be what the bundle expects already.
            let current = fs::read_to_string(self.class.join("schemata"))
                .with_context(|| format!("read the schemata of {class}"))?;
            let current = allocations(&current);
            ensure!(
                allocations(&wanted).iter().all(|it| current.contains(it)),
                "the class {class} exists with other schemata than intelRdt gives"
            );
        } else {
            if self.shared && wanted.is_empty() {
                bail!("the class {class} must exist, since intelRdt gives no schemata for it");
            }
            fs::create_dir(&self.class).with_context(|| format!("make the class {class}"))?;
            self.update(rdt)?;
        }
        self.monitor.iter().try_for_each(|monitor| {
            fs::create_dir(monitor).with_context(|| format!("make {}", monitor.display()))
        })
    }

    /// Writes the schemata. Resources and domains that they don't name keep their values.
    pub fn update(&self, rdt: &IntelRdt) -> Result<()> {
        match schemata(rdt).as_str() {
            "" => Ok(()),
            lines => write(&self.class.join("schemata"), lines),
        }
    }

    /// `pid` has one thread, and all that it starts inherit its groups.
    pub fn join(&self, pid: Pid) -> Result<()> {
        let mut folders = [&self.class].into_iter().chain(&self.monitor);
        folders.try_for_each(|folder| write(&folder.join("tasks"), &pid.to_string()))
    }

    pub fn remove(&self) -> Result<()> {
        let own_class = Some(&self.class).filter(|_| !self.shared);
        for folder in self.monitor.iter().chain(own_class) {
            unless(&[libc::ENOENT], fs::remove_dir(folder))
                .with_context(|| format!("remove {}", folder.display()))?;
        }
        Ok(())
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    let file = fs::OpenOptions::new().write(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("write {text:?} to {}", path.display()))
}

/// The lines to write, in the spec's order. `memBwSchema` replaces `l3CacheSchema`'s `MB:` line.
fn schemata(rdt: &IntelRdt) -> String {
    let cache = rdt.l3_cache_schema.lines();
    let cache = cache.filter(|line| rdt.mem_bw_schema.is_empty() || !line.starts_with("MB:"));
    let further = rdt.schemata.iter().map(String::as_str);
    let lines = cache.chain(rdt.mem_bw_schema.lines()).chain(further);
    let lines = lines.filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// Each resource, domain and value, without the padding that the kernel adds.
fn allocations(schemata: &str) -> Vec<(&str, &str, String)> {
    let mut all = Vec::new();
    for (resource, domains) in schemata.lines().filter_map(|line| line.split_once(':')) {
        for (domain, value) in domains.split(';').filter_map(|it| it.split_once('=')) {
            let digits = value.trim().trim_start_matches("0x");
            let value = digits.trim_start_matches('0');
            all.push((resource.trim(), domain.trim(), value.to_lowercase()));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rdt(class: &str, cache: &str) -> IntelRdt {
        IntelRdt {
            clos_id: class.into(),
            l3_cache_schema: cache.into(),
            ..IntelRdt::default()
        }
    }

    #[test]
    fn a_class_name_cannot_leave_the_filesystem() {
        for name in ["..", "../x", "a/b", "."] {
            let group = Group::beneath(Path::new(MOUNT), "id", &rdt(name, ""));
            assert!(group.is_err(), "{name}");
        }
    }

    #[test]
    fn a_shared_class_is_compared_and_never_changed_or_removed() {
        let mount = tempfile::tempdir().unwrap();
        let file = mount.path().join("gold/schemata");
        fs::create_dir(mount.path().join("gold")).unwrap();
        fs::write(&file, "  L3:0=00ff;1=ffff\n").unwrap();
        let group = Group::beneath(mount.path(), "id", &rdt("gold", "")).unwrap();
        group.create(&rdt("gold", "L3:0=FF")).unwrap();
        group.create(&rdt("gold", "L3:0=f0")).unwrap_err();
        group.remove().unwrap();
        assert_eq!(fs::read_to_string(file).unwrap(), "  L3:0=00ff;1=ffff\n");
    }
}
