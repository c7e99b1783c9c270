//! The files in a container's state folder that the policy has mounted in it.

use std::fs::File;
use std::path::Path;

use crate::store::{Folder, Record};
use base::error::{Context, Result};
use base::input;
use linux::enforce::labels;
use linux::enforce::passwd::Passwd;
use linux::enforce::rootfs::{Root, open_source};
use linux::network::dns;

/// Writes the files by which the policy has covered the image's.
pub(super) fn write(record: &Record, folder: &Folder) -> Result<()> {
    if record
        .decision()
        .egress
        .as_ref()
        .is_some_and(|it| it.from_node)
    {
        folder.write(
            "resolv.conf",
            format!("nameserver {}\n", dns::RELAY.ip()).as_bytes(),
            0o644,
        )?;
    }
    let (spec, is_named) = (record.spec(), record.decision().adds_passwd_entry);
    let has_group = spec.mounts.iter().any(|it| {
        it.destination == *"/etc/group"
            && Path::new(&it.source).ends_with(Path::new(&record.id).join("group"))
    });
    let Some(user) = spec
        .process
        .as_ref()
        .map(|it| &it.user)
        .filter(|_| is_named || has_group)
    else {
        return Ok(());
    };
    let root = open_source(None, &spec.root.path, true)
        .map(Root::from)
        .with_context(|| format!("open the root filesystem {}", spec.root.path.display()))?;
    if is_named {
        folder.write(
            "passwd",
            &Passwd::read(&root)?.with_user(user.uid, user.gid, policy::HOME),
            0o644,
        )?;
    }
    if has_group {
        folder.write("group", &Passwd::groups_with(&root, user.gid), 0o644)?;
    }
    Ok(())
}

/// On an enforcing node the workload may read only what has its label. Call it once all of them are there.
pub(super) fn label(record: &Record, folder: &Folder) -> Result<()> {
    let (spec, label) = (record.spec(), &record.spec().linux.mount_label);
    if label.is_empty() {
        return Ok(());
    }
    let own = folder
        .path()
        .canonicalize()
        .context("find the state folder")?;
    let sources = spec
        .mounts
        .iter()
        .map(|it| Path::new(&it.source))
        .filter(|it| it.starts_with(&own));
    for source in sources {
        let inside = if source.is_dir() {
            input::list(source)?
        } else {
            Vec::new()
        };
        for path in inside.iter().map(AsRef::as_ref).chain([source]) {
            let file = File::open(path).with_context(|| format!("open {}", path.display()))?;
            labels::relabel(file, label).with_context(|| path.display())?;
        }
    }
    Ok(())
}
