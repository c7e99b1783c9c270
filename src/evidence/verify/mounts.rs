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

struct Table<'a> {
    spec: &'a Spec,
    root: Root,
    entries: Vec<MountInfo>,
}

pub fn check(record: &Record, init: Pid) -> Result<Check> {
    let spec = record.spec();
    let table = Table {
        spec,
        root: Root::at(Path::new(&format!("/proc/{init}/root")))?,
        entries: mount_table::read(init)?,
    };
    let mut faults = table.missing()?;
    // A privileged workload may mount what it likes.
    if record.decision().rules.is_some() {
        faults.extend(table.unrecorded()?);
    }
    let (mounts, masks) = (spec.mounts.len(), spec.linux.masked_paths.len());
    let access = match spec.root.readonly {
        true => "read-only",
        false => "writable",
    };
    let recorded = format!("{mounts} mounts, {masks} masked paths, {access} root");
    Ok(Check::new("mounts", recorded, faults))
}

/// What is at a path.
enum Found<'a> {
    Nothing,
    /// A file or folder that is no mount point, and the mount that it is on.
    Inside(&'a MountInfo),
    Mount(&'a MountInfo),
}

impl Table<'_> {
    fn at(&self, path: &ContainerPath) -> Result<Found<'_>> {
        let Some(place) = self.root.find(path)? else {
            return Ok(Found::Nothing);
        };
        let entry = mount_table::holding(&self.entries, &place)?;
        let is_top = fd::is_mount(&place, "")?;
        let found = if is_top { Found::Mount } else { Found::Inside };
        Ok(entry.map_or(Found::Nothing, found))
    }

    /// Where `path` is mounted, or would be if nothing covered it.
    fn point(&self, path: &ContainerPath) -> Result<PathBuf> {
        Ok(match self.at(path)? {
            Found::Mount(entry) => entry.point.clone(),
            _ => path.as_str().into(),
        })
    }

    fn points<'a>(&self, paths: impl Iterator<Item = &'a ContainerPath>) -> Result<Vec<PathBuf>> {
        paths.map(|path| self.point(path)).collect()
    }

    /// The points of the recorded mounts and masks.
    fn recorded_points(&self) -> Result<Vec<PathBuf>> {
        let destinations = self.spec.mounts.iter().map(|mount| &mount.destination);
        self.points(destinations.chain(&self.spec.linux.masked_paths))
    }

    /// The mounts and restrictions that the record has, and the kernel lacks.
    fn missing(&self) -> Result<Vec<String>> {
        let Spec { mounts, linux, .. } = self.spec;
        let masks = &linux.masked_paths;
        let is_masked = |path: &ContainerPath| masks.iter().any(|it| path.is_within(it.as_str()));
        let mut faults = Vec::new();
        for (index, mount) in mounts.iter().enumerate() {
            let path = &mount.destination;
            let mut later = mounts[index + 1..].iter();
            let is_covered = later.any(|it| path.is_within(it.destination.as_str()));
            match self.at(path)? {
                _ if is_covered || is_masked(path) => {}
                Found::Mount(top) => {
                    faults.extend(top.lost(mount));
                    if mount.is_read_only() {
                        faults.extend(self.writable_parts(top, mount.has_option("rro"))?);
                    }
                }
                _ => faults.push(format!("{path} is not mounted")),
            }
        }
        let root = self.spec.root.readonly.then(|| ContainerPath::new("/"));
        let read_only = linux.readonly_paths.iter().chain(&root);
        for path in read_only.filter(|path| !is_masked(path)) {
            if let Found::Mount(entry) | Found::Inside(entry) = self.at(path)?
                && !entry.has("ro")
            {
                faults.push(format!("{path} is writable"));
            }
        }
        for path in masks {
            if let Found::Inside(_) = self.at(path)? {
                faults.push(format!("{path} is not masked"));
            }
        }
        Ok(faults)
    }

    /// The faults of a mount that should be read-only, and with `is_deep` those of the mounts that came with it.
    fn writable_parts(&self, top: &MountInfo, is_deep: bool) -> Result<Vec<String>> {
        let mut others = self.recorded_points()?;
        others.retain(|point| !top.point.starts_with(point));
        let is_part = |entry: &&MountInfo| {
            let is_beneath = entry.point != top.point && entry.point.starts_with(&top.point);
            let is_in_another = || others.iter().any(|point| entry.point.starts_with(point));
            entry.id == top.id || is_deep && is_beneath && !is_in_another()
        };
        let writable = self.entries.iter().filter(|entry| !entry.has("ro"));
        let fault = |entry: &MountInfo| format!("{} is writable", entry.point.display());
        Ok(writable.filter(is_part).map(fault).collect())
    }

    /// The mounts that the kernel has, and the record lacks.
    fn unrecorded(&self) -> Result<Vec<String>> {
        let Spec { mounts, linux, .. } = self.spec;
        let mut expected = self.recorded_points()?;
        // In a user namespace, each device is a bind.
        expected.extend(self.points(linux.devices.iter().map(|device| &device.path))?);
        let defaults = DEFAULT_DEVICES.iter().map(|(name, ..)| *name);
        for name in defaults.chain(["/", "/dev/console"]) {
            expected.push(self.point(&ContainerPath::new(name))?);
        }
        // The cgroup mounts and the read-only paths bring mounts of their own.
        let cgroups = mounts.iter().filter(|mount| mount.kind == "cgroup");
        let cgroups = cgroups.map(|mount| &mount.destination);
        let trees = self.points(cgroups.chain(&linux.readonly_paths))?;
        // A recursive bind brings the mounts that the host has beneath its source.
        let host = mount_table::read("self")?;
        let binds = mounts.iter().filter(|mount| mount.has_option("rbind"));
        let binds = binds.map(|mount| (Path::new(&mount.source), &mount.destination));
        let root = (self.spec.root.path.as_path(), &ContainerPath::new("/"));
        for (source, destination) in binds.chain([root]) {
            let top = self.point(destination)?;
            let others = host.iter().filter(|entry| entry.point != source);
            let beneath = others.flat_map(|entry| entry.point.strip_prefix(source));
            expected.extend(beneath.map(|rest| top.join(rest)));
        }
        let mut faults = Vec::new();
        for MountInfo { point, .. } in &self.entries {
            if let Some(index) = expected.iter().position(|it| it == point) {
                expected.swap_remove(index);
            } else if !trees.iter().any(|tree| point.starts_with(tree)) {
                let point = point.display();
                faults.push(format!("{point} has a mount that is not in the record"));
            }
        }
        Ok(faults)
    }
}
