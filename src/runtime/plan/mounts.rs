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
    let pair = |(set, clear, _)| [set, clear];
    let mut names = Vec::from_iter(DIRECTIVES.map(String::from));
    let single = FILESYSTEM_FLAGS.into_iter().flat_map(pair);
    names.extend(single.filter(|it| !it.is_empty()).map(String::from));
    let flags = MOUNT_FLAGS.into_iter().flat_map(pair);
    for name in flags.chain(PROPAGATIONS.map(|(name, _)| name)) {
        names.extend([name.into(), format!("r{name}")]);
    }
    names.sort();
    names
}

pub(super) fn plan(spec: &Spec, strict: bool) -> Result<Rootfs> {
    let linux = &spec.linux;
    let asked = &linux.rootfs_propagation;
    let propagation = propagation(asked);
    ensure!(
        propagation.is_some() || asked.is_empty(),
        "linux.rootfsPropagation: {asked:?} is not supported"
    );
    let plan_mount = |entry: &bundle::Mount| {
        mount(entry, spec).with_context(|| format!("invalid mount at {}", entry.destination))
    };
    let is_dev = |it: &bundle::Mount| it.destination == *"/dev" && it.is_bind();
    let binds_dev = spec.mounts.iter().any(is_dev);
    Ok(Rootfs {
        path: spec.root.path.clone(),
        read_only: spec.root.readonly,
        propagation,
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
    for option in entry.options.iter().filter(|it| !it.is_empty()) {
        let option = option.as_str();
        let recursive_form = option.strip_prefix('r');
        let is_known = DIRECTIVES.contains(&option)
            || toggle(&mut flags, &MOUNT_FLAGS, option)
            || toggle(&mut flags, &FILESYSTEM_FLAGS, option)
            || recursive_form.is_some_and(|name| toggle(&mut recursive, &MOUNT_FLAGS, name));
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
        let label = match entry.kind.as_str() {
            "proc" | "sysfs" | "mqueue" | "cgroup2" => "",
            _ => &spec.linux.mount_label,
        };
        What::Filesystem {
            kind: entry.kind.clone(),
            source: entry.source.clone(),
            data: labels::in_options(&data.join(","), label),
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
    let Some(&(set, _, flag)) = table.iter().find(|it| option == it.0 || option == it.1) else {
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
        recursive: entry.has_option("ridmap"),
        is_optional: false,
    }))
}
