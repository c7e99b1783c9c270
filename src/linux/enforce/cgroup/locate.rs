//! Decides where a container's cgroup goes. Nothing is made here.
//!
//! The hierarchies are found from `/proc/self/cgroup` and the folders of `/sys/fs/cgroup`. The
//! mount table is never read: it grows with every container on the host.

use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD};

use super::systemd::Scope;
use super::{Cgroup, Hierarchy, MOUNT, files, owner};
use base::error::{Context, Error, Result, bail};

pub struct Placement<'a> {
    pub id: &'a str,
    /// `linux.cgroupsPath`, which may be empty.
    pub path: &'a str,
    pub systemd: bool,
    pub rootless: bool,
    /// Whether the container must not run without a cgroup that can limit it.
    pub required: bool,
}

impl Cgroup {
    pub fn locate(placement: &Placement) -> Result<Self> {
        let callers = callers_cgroups()?;
        let (hierarchies, scope) = if placement.systemd {
            in_scope(callers, placement.path, placement)?
        } else if Scope::is_named_by(placement.path) {
            // The kubelet speaks systemd, and the engine was not told. As a folder, it would be outside the pod's limits.
            let path = placement.path;
            in_scope(callers, path, placement)
                .with_context(|| format!("linux.cgroupsPath {path:?} names a systemd scope"))
                .map_err(Error::unenforceable)?
        } else if placement.rootless {
            delegated(callers, placement)?
        } else {
            (in_cgroupfs(&callers, placement)?, None)
        };
        if hierarchies.is_empty() && (placement.required || !placement.rootless) {
            let problem = format!("no cgroup hierarchy is mounted at {MOUNT}");
            return Err(Error::new(problem).unenforceable());
        }
        Ok(Self {
            hierarchies,
            mark: owner::new_mark(),
            rootless: placement.rootless,
            scope,
        })
    }
}

/// The caller's own folder in each mounted hierarchy.
fn callers_cgroups() -> Result<Vec<Hierarchy>> {
    let listing = files::read(Path::new("/proc/self"), "cgroup")?;
    let mounted = mounted_hierarchies()?;
    let folder = |(controllers, path)| {
        let hierarchy = mounted.iter().find(|it| it.is_listed_as(controllers))?;
        Some(Hierarchy::new(&hierarchy.name, hierarchy.root().join(path)))
    };
    let mut found = Vec::from_iter(files::memberships(&listing).filter_map(folder));
    // Without v2 the freezer is the primary hierarchy, because it is what makes a list of processes stable.
    found.sort_by_key(|it| (!it.v2, !it.is_v1_of("freezer")));
    Ok(found)
}

fn mounted_hierarchies() -> Result<Vec<Hierarchy>> {
    let mount = files::open_folder(Path::new(MOUNT))?;
    let filesystem = rustix::fs::fstatfs(&mount).context("examine /sys/fs/cgroup")?;
    if filesystem.f_type == libc::CGROUP2_SUPER_MAGIC {
        return Ok(vec![Hierarchy::new("", "")]);
    }
    let mut hierarchies = Vec::new();
    for entry in rustix::fs::Dir::new(mount)? {
        let entry = entry.context("list /sys/fs/cgroup")?;
        if entry.file_type().is_dir() {
            hierarchies.push(Hierarchy::new(&entry.file_name().to_string_lossy(), ""));
        }
    }
    Ok(hierarchies)
}

fn in_cgroupfs(callers: &[Hierarchy], placement: &Placement) -> Result<Vec<Hierarchy>> {
    let given = match placement.path {
        "" => placement.id,
        path => path,
    };
    let beneath = files::beneath(given).context("linux.cgroupsPath")?;
    if beneath.as_os_str().is_empty() {
        bail!("linux.cgroupsPath {given:?} names no cgroup of the container's own");
    }
    let place = |caller: &Hierarchy| {
        let root = caller.root();
        let base = if given.starts_with('/') {
            &root
        } else if caller.path.iter().any(|part| part == "..") {
            bail!("the caller is outside its cgroup namespace: make linux.cgroupsPath absolute");
        } else if caller.name.is_empty() && caller.path != root {
            // On v2 a cgroup that holds a process can't give controllers to its children.
            caller.path.parent().unwrap_or(&root)
        } else {
            &caller.path
        };
        Ok(Hierarchy::new(&caller.name, base.join(&beneath)))
    };
    callers.iter().map(place).collect()
}

type Located = (Vec<Hierarchy>, Option<Scope>);

fn in_scope(mut hierarchies: Vec<Hierarchy>, path: &str, placement: &Placement) -> Result<Located> {
    // Root of the whole machine has no manager of its own, whatever `--rootless` says.
    let user = placement.rootless && !is_machine_root();
    if user && hierarchies.iter().any(|it| !it.name.is_empty()) {
        bail!("systemd delegates cgroups to users only on cgroup v2, and this host has v1");
    }
    let (scope, folder) = Scope::locate(path, placement.id, user)?;
    for hierarchy in &mut hierarchies {
        hierarchy.path = hierarchy.root().join(&folder);
    }
    Ok((hierarchies, Some(scope)))
}

fn is_machine_root() -> bool {
    let whole_range = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root()
        && files::try_read(Path::new("/proc/self"), "uid_map").is_ok_and(whole_range)
}

/// Finds what an ordinary user may use: cgroups that were handed to them, or a scope of their own.
fn delegated(callers: Vec<Hierarchy>, placement: &Placement) -> Result<Located> {
    let wanted = in_cgroupfs(&callers, placement)?;
    let usable: Vec<_> = (wanted.iter().zip(&callers))
        .filter(|(wanted, caller)| may_enter(wanted, caller))
        .map(|(wanted, _)| wanted.clone())
        .collect();
    if !placement.required {
        // A path that was asked for is tried, so that the kernel's refusal is reported.
        let insist = usable.is_empty() && !placement.path.is_empty();
        return Ok((if insist { wanted } else { usable }, None));
    }
    // A slice is systemd's to manage, even where the user can write: it may withdraw controllers.
    let in_slice = |it: &Hierarchy| existing(&it.path).extension() == Some("slice".as_ref());
    let can_limit = |controller| usable.iter().any(|it| offers(it, controller));
    let is_in_systemds_tree =
        placement.path.is_empty() && usable.iter().any(|it| it.v2 && in_slice(it));
    if can_limit("pids") && can_limit("memory") && !is_in_systemds_tree {
        return Ok((usable, None));
    }
    in_scope(callers, "", placement)
        .context("no cgroup is delegated to this user")
        .map_err(Error::unenforceable)
}

/// The folder itself, or its nearest ancestor that exists.
fn existing(folder: &Path) -> &Path {
    folder.ancestors().find(|it| it.exists()).unwrap_or(folder)
}

fn may_enter(wanted: &Hierarchy, caller: &Hierarchy) -> bool {
    let writable =
        |path: &Path| rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok();
    // On v2, moving a process needs the right to write in the common ancestor of both cgroups.
    let mut ancestors = wanted.path.ancestors();
    let common = ancestors.find(|it| caller.path.starts_with(it));
    writable(existing(&wanted.path))
        && (!wanted.v2 || common.is_some_and(|it| writable(&it.join("cgroup.procs"))))
}

fn offers(hierarchy: &Hierarchy, controller: &str) -> bool {
    hierarchy.is_v1_of(controller)
        || files::try_read(existing(&hierarchy.path), "cgroup.controllers")
            .is_ok_and(|names| files::lists(&names, controller))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(name: &str, callers: &str, path: &str) -> Result<std::path::PathBuf> {
        let caller = Hierarchy::new(name, Path::new(MOUNT).join(name).join(callers));
        let placement = Placement {
            id: "box",
            path,
            systemd: false,
            rootless: false,
            required: false,
        };
        let placed = in_cgroupfs(&[caller], &placement)?.remove(0).path;
        Ok(placed.strip_prefix(MOUNT).unwrap().to_owned())
    }

    #[test]
    fn a_relative_path_is_beneath_the_caller_on_v1_and_beside_it_on_v2() {
        for (name, callers, path, expected) in [
            ("pids", "a/b", "", "pids/a/b/box"),
            ("pids", "a/b", "/x//y/.", "pids/x/y"),
            ("", "a/b", "x", "a/x"),
            ("", "", "", "box"),
        ] {
            assert_eq!(place(name, callers, path).unwrap(), Path::new(expected));
        }
    }

    #[test]
    fn a_path_cannot_leave_its_tree_or_name_the_root() {
        for path in ["..", "/a/../../b", "/", ".", "a\0b", "a\nb"] {
            assert!(place("", "a/b", path).is_err(), "{path:?}");
        }
        assert!(place("pids", "../other", "x").is_err());
    }
}
