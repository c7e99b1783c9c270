//! Finds out where each bind's source really comes from.

use std::path::{Path, PathBuf};

use super::facts;
use base::error::{Context, Result};
use base::input::{self, MIB};
use bundle::Spec;
use linux::enforce::mount_table;
use linux::enforce::rootfs::open_source;
use policy::{Facts, Origin, Owner, Rules};

/// Adds to `facts` what the policy needs to tell an engine's volume and an owned folder from any other.
pub(super) fn trace(facts: &mut Facts, spec: &Spec, tables: &[&Rules]) -> Result<()> {
    let peers = Vec::from_iter(facts.joins.namespaces.values().filter_map(|it| match it {
        Owner::Container(peer) => Some(peer),
        _ => None,
    }));
    facts.own_ids.extend(peers.iter().map(|it| it.id.clone()));
    let is_shared = peers.iter().any(|it| it.lease.is_some());
    let may_lease = is_shared || tables.iter().any(|it| it.has_private_ids());
    let binds = spec
        .mounts
        .iter()
        .filter(|it| it.is_bind() && (may_lease || facts.pod.is_some() && it.is_read_only()));
    let sources = Vec::from_iter(
        binds
            .flat_map(|it| facts.files.get(Path::new(&it.source)))
            .map(|it| it.real.clone()),
    );
    if sources.is_empty() || facts.is_rootless {
        return Ok(());
    }
    facts.docker_data = docker_data();
    let owned = tables
        .iter()
        .flat_map(|it| &it.owned_host_paths)
        .flat_map(|it| facts.files.get(it));
    let owned = Vec::from_iter(owned.map(|it| it.real.clone()));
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
            is_stacked: ["overlay", "fuse"]
                .iter()
                .any(|it| mount.kind.starts_with(it)),
        };
        for folder in origin
            .names
            .iter()
            .flat_map(|(name, _)| name.ancestors())
            .filter(|it| owned.iter().any(|top| it.starts_with(top)))
        {
            if !facts.files.contains_key(folder) {
                facts
                    .files
                    .extend(facts::file(folder)?.map(|file| (folder.into(), file)));
            }
        }
        facts.origins.insert(source, origin);
    }
    Ok(())
}

fn docker_data() -> Option<PathBuf> {
    let settings: serde_json::Value = input::read_path("/etc/docker/daemon.json".as_ref(), MIB)
        .ok()?
        .parse()
        .ok()?;
    Path::new(settings["data-root"].as_str()?)
        .canonicalize()
        .ok()
}
