//! A native container's mount table.
//!
//! Each recorded mount is looked up as the workload would find it, through the links in its image.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use super::Check;
use base::error::Result;
use base::fd;
use bundle::{ContainerPath, DEFAULT_DEVICES, Spec};
use linux::enforce::mount_table::{self, Entry as MountInfo};
use linux::enforce::rootfs::Root;
use runtime::store::Record;

struct Table {
    root: Root,
    entries: Vec<MountInfo>,
}

pub fn check(record: &Record, init: Pid) -> Result<Check> {
    let spec = record.spec();
    let table = Table {
        root: Root::at(Path::new(&format!("/proc/{init}/root")))?,
        entries: mount_table::read(init)?,
    };
    let mut faults = table.missing(spec)?;
    // A privileged workload may mount what it likes.
    if record.decision().rules.is_some() {
        faults.extend(table.unrecorded(spec)?);
    }
    let recorded = format!(
        "{} mounts, {} masked paths, {} root",
        spec.mounts.len(),
        spec.linux.masked_paths.len(),
        if spec.root.readonly {
            "read-only"
        } else {
            "writable"
        }
    );
    Ok(Check::new("mounts", recorded, faults))
}

/// What is at a path.
enum Found<'a> {
    Nothing,
    /// A file or folder that is no mount point, and the mount that it is on.
    Inside(&'a MountInfo),
    Mount(&'a MountInfo),
}

impl Table {
    fn at(&self, path: &ContainerPath) -> Result<Found<'_>> {
        let Some(place) = self.root.find(path)? else {
            return Ok(Found::Nothing);
        };
        let entry = mount_table::holding(&self.entries, &place)?;
        let is_top = fd::is_mount(&place, "")?;
        Ok(entry.map_or(
            Found::Nothing,
            if is_top { Found::Mount } else { Found::Inside },
        ))
    }

    fn missing(&self, spec: &Spec) -> Result<Vec<String>> {
        let linux = &spec.linux;
        let is_masked = |path: &ContainerPath| {
            linux
                .masked_paths
                .iter()
                .any(|mask| path.is_within(mask.as_str()))
        };
        let mut faults = Vec::new();
        for (index, mount) in spec.mounts.iter().enumerate() {
            let path = &mount.destination;
            let is_covered = spec.mounts[index + 1..]
                .iter()
                .any(|later| path.is_within(later.destination.as_str()));
            match self.at(path)? {
                _ if is_covered || is_masked(path) => {}
                Found::Mount(top) => {
                    faults.extend(top.lost(mount));
                    if mount.is_read_only() {
                        faults.extend(self.writable_parts(top, mount.has_option("rro"), spec)?);
                    }
                }
                _ => faults.push(format!("{path} is not mounted")),
            }
        }
        let root = spec.root.readonly.then(|| ContainerPath::new("/"));
        for path in linux
            .readonly_paths
            .iter()
            .chain(&root)
            .filter(|path| !is_masked(path))
        {
            if let Found::Mount(entry) | Found::Inside(entry) = self.at(path)?
                && !entry.has("ro")
            {
                faults.push(format!("{path} is writable"));
            }
        }
        for path in &linux.masked_paths {
            if let Found::Inside(_) = self.at(path)? {
                faults.push(format!("{path} is not masked"));
            }
        }
        Ok(faults)
    }

    /// Of a mount that should be read-only, and with `is_deep` of all that came with it.
    fn writable_parts(&self, top: &MountInfo, is_deep: bool, spec: &Spec) -> Result<Vec<String>> {
        let mut own = self.points(
            spec.mounts
                .iter()
                .map(|mount| &mount.destination)
                .chain(&spec.linux.masked_paths),
        )?;
        own.retain(|point| !top.point.starts_with(point));
        let is_part = |entry: &&MountInfo| {
            let is_beneath = entry.point != top.point && entry.point.starts_with(&top.point);
            entry.id == top.id
                || is_deep && is_beneath && !own.iter().any(|point| entry.point.starts_with(point))
        };
        let writable = self
            .entries
            .iter()
            .filter(is_part)
            .filter(|entry| !entry.has("ro"));
        Ok(writable
            .map(|entry| format!("{} is writable", entry.point.display()))
            .collect())
    }

    /// Where each of these is mounted, or would be if nothing covered it.
    fn points<'a>(&self, paths: impl Iterator<Item = &'a ContainerPath>) -> Result<Vec<PathBuf>> {
        let point = |path: &ContainerPath| match self.at(path)? {
            Found::Mount(entry) => Ok(entry.point.clone()),
            _ => Ok(path.as_str().into()),
        };
        paths.map(point).collect()
    }

    fn unrecorded(&self, spec: &Spec) -> Result<Vec<String>> {
        let linux = &spec.linux;
        // In a user namespace, each device is a bind.
        let names = DEFAULT_DEVICES
            .iter()
            .map(|(name, ..)| *name)
            .chain(["/", "/dev/console"]);
        let implied: Vec<ContainerPath> = names.map(ContainerPath::new).collect();
        let destinations = spec.mounts.iter().map(|mount| &mount.destination);
        let devices = linux.devices.iter().map(|device| &device.path);
        let mut expected = self.points(
            destinations
                .chain(devices)
                .chain(&implied)
                .chain(&linux.masked_paths),
        )?;
        // These bring mounts of their own.
        let cgroups = spec
            .mounts
            .iter()
            .filter(|mount| mount.kind == "cgroup")
            .map(|mount| &mount.destination);
        let trees = self.points(cgroups.chain(&linux.readonly_paths))?;
        // So does a recursive bind: those that the host has beneath its source.
        let host = mount_table::read("self")?;
        let binds = spec.mounts.iter().filter(|mount| mount.has_option("rbind"));
        let binds = binds.map(|mount| (Path::new(&mount.source), &mount.destination));
        for (source, destination) in
            binds.chain([(spec.root.path.as_path(), &ContainerPath::new("/"))])
        {
            let top = self.points([destination].into_iter())?.remove(0);
            let beneath = host
                .iter()
                .filter_map(|entry| entry.point.strip_prefix(source).ok());
            expected.extend(
                beneath
                    .filter(|rest| !rest.as_os_str().is_empty())
                    .map(|rest| top.join(rest)),
            );
        }
        let mut faults = Vec::new();
        for entry in &self.entries {
            match expected.iter().position(|point| *point == entry.point) {
                Some(index) => drop(expected.swap_remove(index)),
                None if trees.iter().any(|tree| entry.point.starts_with(tree)) => {}
                None => faults.push(format!(
                    "{} has a mount that is not in the record",
                    entry.point.display()
                )),
            }
        }
        Ok(faults)
    }
}
