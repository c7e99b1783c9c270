//! Finds out where each bind's source really comes from.

use std::path::Path;

use super::facts;
use crate::store::roots;
use base::error::{Context, Result};
use bundle::{Mount, Spec};
use linux::enforce::mount_table;
use linux::enforce::rootfs::open_source;
use policy::{Facts, Origin, Rules};

/// Adds to `facts` what the policy needs to tell an engine's volume and an owned folder from any other.
pub(super) fn trace(facts: &mut Facts, spec: &Spec, tables: &[&Rules]) -> Result<()> {
    let is_shared = facts.joins.containers().any(|(_, it)| it.lease.is_some());
    let may_lease = is_shared || tables.iter().any(|it| it.has_private_ids());
    let matters =
        |it: &&Mount| it.is_bind() && (may_lease || facts.pod.is_some() && it.is_read_only());
    let real = |path: &Path| Some(facts.files.get(path)?.real.clone());
    let binds = spec.mounts.iter().filter(matters);
    let sources = Vec::from_iter(binds.filter_map(|it| real(it.source.as_ref())));
    if sources.is_empty() || facts.is_rootless {
        return Ok(());
    }
    let listed = tables.iter().flat_map(|it| &it.owned_host_paths);
    let owned = Vec::from_iter(listed.filter_map(|it| real(it)));
    let docker_data = roots::path_in(roots::DOCKERS_SETTINGS.as_ref(), "data-root");
    facts.docker_data = docker_data.and_then(|it| it.canonicalize().ok());
    let table = mount_table::read("self")?;
    for source in sources {
        let file = open_source(None, &source, true)
            .with_context(|| format!("open {}", source.display()))?;
        let Some(mount) = mount_table::holding(&table, file)? else {
            continue;
        };
        let same = table.iter().filter(|it| it.device == mount.device);
        let origin = Origin {
            names: mount.views(&table, &source),
            filesystem: same.map(|it| it.point.clone()).collect(),
            is_stacked: mount.kind.starts_with("overlay") || mount.kind.starts_with("fuse"),
        };
        for folder in origin.names.iter().flat_map(|(name, _)| name.ancestors()) {
            if owned.iter().any(|top| folder.starts_with(top))
                && !facts.files.contains_key(folder)
                && let Some(file) = facts::file(folder)?
            {
                facts.files.insert(folder.into(), file);
            }
        }
        facts.origins.insert(source, origin);
    }
    Ok(())
}
