//! The root filesystem, with each mount's options sorted into flags, propagation and data.

use libc::{
    MS_DIRSYNC, MS_I_VERSION, MS_LAZYTIME, MS_MANDLOCK, MS_NOATIME, MS_NODEV, MS_NODIRATIME,
    MS_NOEXEC, MS_NOSUID, MS_NOSYMFOLLOW, MS_PRIVATE, MS_RDONLY, MS_RELATIME, MS_REMOUNT,
    MS_SHARED, MS_SILENT, MS_SLAVE, MS_STRICTATIME, MS_SYNCHRONOUS, MS_UNBINDABLE,
};

use super::devices;
use base::error::{Context, Result, ensure};
use bundle::{NamespaceKind, Spec};
use linux::enforce::labels;
use linux::enforce::namespaces::IdMaps;
use linux::enforce::rootfs::{Flags, IdMap, Mount, Propagation, Rootfs, What};

/// The option that sets a flag, the one that clears it, and the flag. Each of these also has a
/// recursive form, with an `r` in front.
const MOUNT_FLAGS: [(&str, &str, u64); 9] = [
    ("ro", "rw", MS_RDONLY),
    ("nosuid", "suid", MS_NOSUID),
    ("nodev", "dev", MS_NODEV),
    ("noexec", "exec", MS_NOEXEC),
    ("nosymfollow", "symfollow", MS_NOSYMFOLLOW),
    ("noatime", "atime", MS_NOATIME),
    ("nodiratime", "diratime", MS_NODIRATIME),
    ("relatime", "norelatime", MS_RELATIME),
    ("strictatime", "nostrictatime", MS_STRICTATIME),
];

/// Flags of the filesystem rather than of one mount of it.
const FILESYSTEM_FLAGS: [(&str, &str, u64); 7] = [
    ("sync", "async", MS_SYNCHRONOUS),
    ("mand", "nomand", MS_MANDLOCK),
    ("lazytime", "nolazytime", MS_LAZYTIME),
    ("iversion", "noiversion", MS_I_VERSION),
    ("silent", "loud", MS_SILENT),
    ("dirsync", "", MS_DIRSYNC),
    ("remount", "", MS_REMOUNT),
];

const PROPAGATIONS: [(&str, u64); 4] = [
    ("private", MS_PRIVATE),
    ("slave", MS_SLAVE),
    ("shared", MS_SHARED),
    ("unbindable", MS_UNBINDABLE),
];

/// Options that say what to do rather than how to mount.
const DIRECTIVES: [&str; 6] = ["bind", "rbind", "idmap", "ridmap", "tmpcopyup", "defaults"];

/// Every option that is understood here. Any other is passed to the filesystem.
pub fn option_names() -> Vec<String> {
    let pairs = |table: &'static [(&str, &str, u64)]| {
        table.iter().flat_map(|&(set, clear, _)| [set, clear])
    };
    let doubled = pairs(&MOUNT_FLAGS).chain(PROPAGATIONS.map(|(name, _)| name));
    let single = pairs(&FILESYSTEM_FLAGS)
        .chain(DIRECTIVES)
        .filter(|name| !name.is_empty());
    let mut names: Vec<String> = doubled
        .flat_map(|name| [name.into(), format!("r{name}")])
        .chain(single.map(Into::into))
        .collect();
    names.sort();
    names
}

pub(super) fn plan(spec: &Spec, strict: bool) -> Result<Rootfs> {
    let linux = &spec.linux;
    let asked = Some(linux.rootfs_propagation.as_str()).filter(|name| !name.is_empty());
    let invalid = |name| format!("linux.rootfsPropagation: {name:?} is not supported");
    let plan_mount = |entry: &bundle::Mount| {
        mount(entry, spec).with_context(|| format!("invalid mount at {}", entry.destination))
    };
    let binds_dev = spec
        .mounts
        .iter()
        .any(|entry| entry.destination == *"/dev" && entry.is_bind());
    Ok(Rootfs {
        path: spec.root.path.clone(),
        read_only: spec.root.readonly,
        propagation: asked
            .map(|name| propagation(name).with_context(|| invalid(name)))
            .transpose()?,
        mounts: spec.mounts.iter().map(plan_mount).collect::<Result<_>>()?,
        devices: (!binds_dev).then(|| devices::nodes(spec)).transpose()?,
        read_only_paths: linux.readonly_paths.clone(),
        masked_paths: linux.masked_paths.clone(),
        label: linux.mount_label.clone(),
        strict,
    })
}

fn mount(entry: &bundle::Mount, spec: &Spec) -> Result<Mount> {
    let (mut flags, mut recursive) = (Flags::default(), Flags::default());
    let (mut propagations, mut data) = (Vec::new(), Vec::new());
    for option in entry
        .options
        .iter()
        .map(String::as_str)
        .filter(|option| !option.is_empty())
    {
        let is_known = DIRECTIVES.contains(&option)
            || toggle(&mut flags, &MOUNT_FLAGS, option)
            || toggle(&mut flags, &FILESYSTEM_FLAGS, option)
            || option
                .strip_prefix('r')
                .is_some_and(|name| toggle(&mut recursive, &MOUNT_FLAGS, name));
        match propagation(option) {
            Some(propagation) => propagations.push(propagation),
            None if is_known => {}
            None => data.push(option),
        }
    }
    let idmap = idmap(entry, spec)?;
    let what = if entry.is_bind() {
        ensure!(
            !entry.source.is_empty() || flags.set & MS_REMOUNT != 0,
            "a bind needs a source"
        );
        What::Bind {
            source: entry.source.clone().into(),
            recursive: entry.has_option("rbind"),
            idmap,
        }
    } else if entry.kind == "cgroup" {
        What::Cgroups {
            in_namespace: spec.namespace(NamespaceKind::Cgroup).is_some(),
        }
    } else {
        ensure!(!entry.kind.is_empty(), "it has no type, and is not a bind");
        let takes_label = !matches!(entry.kind.as_str(), "proc" | "sysfs" | "mqueue" | "cgroup2");
        let data = labels::in_options(
            &data.join(","),
            if takes_label {
                &spec.linux.mount_label
            } else {
                ""
            },
        );
        let (kind, source) = (entry.kind.clone(), entry.source.clone());
        What::Filesystem {
            kind,
            source,
            data,
            copy_up: entry.has_option("tmpcopyup"),
        }
    };
    Ok(Mount {
        destination: entry.destination.clone(),
        what,
        flags,
        recursive: recursive.to_attributes(),
        propagation: propagations,
    })
}

/// Applies `option` if the table has it.
fn toggle(flags: &mut Flags, table: &[(&str, &str, u64)], option: &str) -> bool {
    let found = table
        .iter()
        .find(|(set, clear, _)| option == *set || option == *clear);
    let Some(&(set, _, flag)) = found else {
        return false;
    };
    let (on, off) = match option == set {
        true => (&mut flags.set, &mut flags.clear),
        false => (&mut flags.clear, &mut flags.set),
    };
    *on |= flag;
    *off &= !flag;
    true
}

fn propagation(option: &str) -> Option<Propagation> {
    let name = option.strip_prefix('r').unwrap_or(option);
    let &(_, kind) = PROPAGATIONS.iter().find(|(known, _)| *known == name)?;
    Some(Propagation {
        kind,
        recursive: name != option,
    })
}

fn idmap(entry: &bundle::Mount, spec: &Spec) -> Result<Option<IdMap>> {
    let ids = IdMaps {
        uids: entry.uid_mappings.clone(),
        gids: entry.gid_mappings.clone(),
    };
    let has_own = ids != IdMaps::default();
    let recursive = entry.has_option("ridmap");
    if !entry.is_idmapped() {
        return Ok(None);
    }
    ensure!(
        entry.is_bind(),
        "id-mapped mounts are only supported for bind-mounts"
    );
    ensure!(
        ids.uids.is_empty() == ids.gids.is_empty(),
        "id-mapped mounts must have both uid and gid mappings"
    );
    ensure!(
        has_own || spec.namespace(NamespaceKind::User).is_some(),
        "an id-mapped mount needs mappings of its own, or a user namespace"
    );
    Ok(Some(IdMap {
        ids: has_own.then_some(ids),
        recursive,
        is_optional: false,
    }))
}
