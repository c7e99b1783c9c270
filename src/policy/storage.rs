//! Whose a bind's source is: an engine's, one of `owned_host_paths`, or anybody else's.

use std::path::{Path, PathBuf};

use super::{FIRST_RESERVED_ID, Facts, Rules};
use bundle::lease;

const DOCKER: &str = "/var/lib/docker";

/// For a container in no pod: each engine's folder, and what in it the engine makes for a container. `OWN` is the
/// container's id, or that of one that it joins.
#[rustfmt::skip]
const OF_CONTAINERS: [(&str, &[&str]); 3] = [
    (DOCKER, &["volumes/*/_data", "containers/OWN/hosts|hostname|resolv.conf|mounts"]),
    ("/var/lib/containers/storage", &["volumes/*/_data", PODMANS]),
    ("/run/containers/storage", &[PODMANS]),
];
const PODMANS: &str =
    "overlay-containers/OWN/userdata/hosts|hostname|resolv.conf|shm|run|secrets|.containerenv";

/// The same for a container in a pod. `POD` is that pod's uid.
#[rustfmt::skip]
const OF_PODS: [(&str, &[&str]); 6] = [
    ("/var/lib/kubelet", &["pods/POD/volumes|containers|etc-hosts"]),
    ("/var/lib/containerd", CONTAINERDS_DATA),
    ("/run/containerd", CONTAINERDS_STATE),
    ("/var/lib/rancher/k3s/agent/containerd", CONTAINERDS_DATA),
    ("/run/k3s/containerd", CONTAINERDS_STATE),
    ("/run/containers/storage", &[PODMANS]),
];
const CONTAINERDS_DATA: &[&str] = &[
    "io.containerd.grpc.v1.cri/sandboxes/OWN/hostname|resolv.conf",
    "io.containerd.grpc.v1.cri/containers/OWN/volumes",
];
const CONTAINERDS_STATE: &[&str] = &["io.containerd.grpc.v1.cri/sandboxes/OWN/shm"];

/// Whether the engine made it for containers. A host's folder that is merely mounted there is not such.
pub(super) fn is_engines(source: &Path, facts: &Facts) -> bool {
    let engines = match facts.pod {
        Some(_) => &OF_PODS[..],
        None => &OF_CONTAINERS,
    };
    let folders = Vec::from_iter(engines.iter().map(|&(folder, _)| match &facts.docker_data {
        Some(data) if folder == DOCKER => data,
        _ => facts.real(Path::new(folder)),
    }));
    let Some(origin) = facts.origins.get(source) else {
        return false;
    };
    let is_in_engines = |point: &PathBuf| folders.iter().any(|it| point.starts_with(it));
    let is_exclusive = !origin.is_stacked && origin.filesystem.iter().all(is_in_engines);
    let fits = |folder: &Path, pattern: &str| {
        let is_fixed = |part: &&str| !matches!(*part, "*" | "POD" | "OWN");
        let shared = folder.join(PathBuf::from_iter(pattern.split('/').take_while(is_fixed)));
        origin.names.iter().any(|(name, point)| {
            let rest = name.strip_prefix(folder);
            (is_exclusive || shared.starts_with(point))
                && rest.is_ok_and(|rest| begins_with(rest, pattern, facts))
        })
    };
    let mut places = folders.iter().zip(engines);
    places.any(|(folder, (_, patterns))| patterns.iter().any(|it| fits(folder, it)))
}

/// Whether it is what the kubelet writes for a container of this pod to read.
pub(super) fn is_projected(source: &Path, facts: &Facts) -> bool {
    let is_of_kind = |(name, _): &(PathBuf, PathBuf)| {
        let folder = name.iter().skip_while(|it| *it != "volumes").nth(1);
        let kind = folder.and_then(|it| it.to_str()?.strip_prefix("kubernetes.io~"));
        kind.is_some_and(|it| ["configmap", "downward-api", "projected", "secret"].contains(&it))
    };
    is_engines(source, facts) && facts.origins[source].names.iter().any(is_of_kind)
}

fn begins_with(path: &Path, pattern: &str, facts: &Facts) -> bool {
    let mut names = path.iter();
    pattern.split('/').all(|part| {
        names.next().is_some_and(|name| match part {
            "*" => true,
            "OWN" => facts.own_ids.iter().any(|it| it.as_str() == name),
            "POD" => facts.pod.as_deref() == name.to_str(),
            _ => part.split('|').any(|it| it == name),
        })
    })
}

/// The folder's owner, if it is in `owned_host_paths`. A container may have given it to a user of its own,
/// and then it is the owner of the nearest folder above, or else the reserved ids of `actor`.
pub(super) fn owner(
    source: &Path,
    rules: &Rules,
    facts: &Facts,
    actor: (u32, u32),
) -> Option<(u32, u32)> {
    let is_listed = |path: &&Path| facts.is_within(path, &rules.owned_host_paths);
    let names = facts.origins.get(source)?.names.iter();
    let name = names.map(|(name, _)| name.as_path()).find(is_listed)?;
    let folders = name.ancestors().take_while(is_listed);
    let owners = folders.filter_map(|it| Some(facts.files.get(it)?.owner));
    let (uids, gids) = owners.unzip();
    let nearest = |ids: Vec<u32>, actor: u32| {
        let is_hosts = |id: &u32| !lease::is_within(FIRST_RESERVED_ID, *id);
        let of_host = ids.into_iter().find(is_hosts);
        of_host.unwrap_or(FIRST_RESERVED_ID + actor)
    };
    Some((nearest(uids, actor.0), nearest(gids, actor.1)))
}

#[test]
fn a_volume_is_judged_by_where_it_really_comes_from() {
    let judge = |pod: Option<&str>, names: &[(&str, &str)], filesystem: &[&str]| {
        let owned = names.iter().map(|(name, at)| (name.into(), at.into()));
        let origin = super::facts::Origin {
            names: owned.collect(),
            filesystem: Vec::from_iter(filesystem.iter().map(Into::into)),
            is_stacked: filesystem.is_empty(),
        };
        let facts = Facts {
            pod: pod.map(Into::into),
            origins: [(names[0].0.into(), origin)].into(),
            own_ids: vec!["own".into()],
            ..Facts::default()
        };
        is_engines(names[0].0.as_ref(), &facts)
    };
    let volume = "/var/lib/docker/volumes/a/_data";
    assert!(judge(None, &[(volume, "/")], &["/"]));
    let on_own_disk = [(volume, DOCKER), ("/disk/volumes/a/_data", "/disk")];
    assert!(judge(None, &on_own_disk, &["/disk", DOCKER]));
    let from_a_home = [(volume, volume), ("/home/a", "/")];
    assert!(!judge(None, &from_a_home, &["/", volume]));
    assert!(!judge(Some("1"), &[(volume, "/")], &["/"]));
    // An overlay may show any folders.
    assert!(!judge(None, &[(volume, volume)], &[]));
    let file = |name: &str| {
        let path = format!("{DOCKER}/containers/{name}");
        judge(None, &[(&path, "/")], &["/"])
    };
    assert!(file("own/hosts") && !file("other/hosts") && !file("own/config.v2.json"));

    let own = "/var/lib/kubelet/pods/1/volumes/kind/a";
    let part = "/var/lib/kubelet/pods/1/volume-subpaths/a/main/0";
    assert!(judge(Some("1"), &[(own, own)], &[own]) && !judge(Some("2"), &[(own, own)], &[own]));
    assert!(judge(Some("1"), &[(part, part), (own, "/")], &["/", part]));
    let from_the_host = [(part, part), ("/srv/a", "/")];
    assert!(!judge(Some("1"), &from_the_host, &["/", part]));
}
