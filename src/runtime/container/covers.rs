//! The files in a container's state folder that the policy has mounted in it.

use std::fs::File;
use std::path::Path;

use crate::store::{Folder, Record};
use base::error::{Context, Result};
use base::input;
use bundle::Mount;
use linux::enforce::labels;
use linux::enforce::passwd::Passwd;
use linux::enforce::rootfs::{Root, open_source};
use linux::network::dns;

/// Writes the files by which the policy has covered the image's.
pub(super) fn write(record: &Record, folder: &Folder) -> Result<()> {
    let (spec, decision) = (record.spec(), record.decision());
    if decision.egress.as_ref().is_some_and(|it| it.from_node) {
        let text = format!("nameserver {}\n", dns::RELAY.ip());
        folder.write("resolv.conf", text.as_bytes(), 0o644)?;
    }
    let copy = Path::new(&record.id).join("group");
    let is_copy =
        |it: &Mount| it.destination == *"/etc/group" && Path::new(&it.source).ends_with(&copy);
    let has_group = spec.mounts.iter().any(is_copy);
    let user = match &spec.process {
        Some(process) if decision.adds_passwd_entry || has_group => &process.user,
        _ => return Ok(()),
    };
    let root = open_source(None, &spec.root.path, true)
        .map(Root::from)
        .with_context(|| format!("open the root filesystem {}", spec.root.path.display()))?;
    if decision.adds_passwd_entry {
        let passwd = Passwd::read(&root)?.with_user(user.uid, user.gid, policy::HOME);
        folder.write("passwd", &passwd, 0o644)?;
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
    let own = std::fs::canonicalize(folder.path()).context("find the state folder")?;
    let sources = spec.mounts.iter().map(|it| Path::new(&it.source));
    for source in sources.filter(|it| it.starts_with(&own)) {
        let inside = source.is_dir().then(|| input::list(source)).transpose()?;
        for path in inside.iter().flatten().map(AsRef::as_ref).chain([source]) {
            let file = File::open(path).with_context(|| format!("open {}", path.display()))?;
            labels::relabel(file, label).with_context(|| path.display())?;
        }
    }
    Ok(())
}
