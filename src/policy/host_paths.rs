//! The paths on the host that a confined container may not be given.

use std::path::{Path, PathBuf};

use super::{Facts, HostFile};

/// Refused, along with every folder that holds one. What lies beneath is fine.
const SYSTEM_FOLDERS: [&str; 2] = ["/etc", "/run"];

/// Refused, along with everything above and beneath.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// Refused, along with every folder that holds one. A socket with one of these names is refused
/// wherever it is, and so is its folder.
const ENGINE_SOCKETS: [&str; 6] = [
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/containerd/containerd.sock.ttrpc",
    "/run/crio/crio.sock",
    "/run/podman/podman.sock",
    "/run/cri-dockerd.sock",
];

/// Refused, along with everything above and beneath, except what belongs to one container.
const ENGINE_FOLDERS: [&str; 7] = [
    "/var/lib/docker",
    "/var/lib/containerd",
    "/var/lib/kubelet",
    "/run/containerd",
    "/run/docker",
    "/run/k3s/containerd",
    "/var/lib/rancher/k3s/agent/containerd",
];

/// Inside an engine's folder, each entry of a folder with one of these names belongs to one
/// container, pod or volume.
const PER_CONTAINER: [&str; 9] = [
    "containers",
    "executor",
    "image-volumes",
    "overlay2",
    "overlayfs",
    "propagated-mount",
    "pods",
    "sandboxes",
    "volumes",
];

/// Every path that the checks compare against, besides Stockade's own files.
pub fn guarded_paths() -> impl Iterator<Item = &'static Path> {
    let folders = SYSTEM_FOLDERS.into_iter().chain(KERNEL_FOLDERS);
    let engines = ENGINE_SOCKETS.into_iter().chain(ENGINE_FOLDERS);
    folders.chain(engines).map(Path::new)
}

/// What a container would reach with `path` as its root. Engines keep roots in their own folders.
pub(super) fn root_exposes(path: &Path, facts: &Facts) -> Option<String> {
    names(path, facts).find_map(|name| guarded_within(name, facts).or_else(|| kernel_part(name)))
}

/// What a container would reach through a bind of `path`, if it is anything guarded.
pub(super) fn bind_exposes(path: &Path, facts: &Facts) -> Option<String> {
    let file = facts.files.get(path);
    if file.is_some_and(has_engine_socket) {
        return Some("an engine's socket".into());
    }
    root_exposes(path, facts)
        .or_else(|| names(path, facts).find_map(|name| private_part(name, facts)))
}

fn names<'a>(path: &'a Path, facts: &'a Facts) -> impl Iterator<Item = &'a Path> {
    let file = facts.files.get(path).into_iter();
    let aliases = file.flat_map(|it| &it.aliases).map(PathBuf::as_path);
    [facts.real(path)].into_iter().chain(aliases)
}

fn guarded_within(name: &Path, facts: &Facts) -> Option<String> {
    if name == Path::new("/") {
        return Some("the host's root".into());
    }
    let holds =
        |guarded: &&Path| guarded.starts_with(name) || facts.real(guarded).starts_with(name);
    if let Some(guarded) = guarded_paths().find(holds) {
        return Some(format!("the host's {}", guarded.display()));
    }
    let own = facts.own_files.iter().map(PathBuf::as_path).find(holds)?;
    Some(format!("Stockade's own {}", own.display()))
}

fn kernel_part(name: &Path) -> Option<String> {
    // What somebody keeps in a folder of their own in /dev/shm is ordinary data.
    if name.parent().is_some_and(|it| it.starts_with("/dev/shm")) {
        return None;
    }
    let folder = KERNEL_FOLDERS.iter().find(|it| name.starts_with(it))?;
    Some(format!("part of the host's {folder}"))
}

fn private_part(name: &Path, facts: &Facts) -> Option<String> {
    let holds = |own: &&PathBuf| name.starts_with(facts.real(own));
    if let Some(own) = facts.own_files.iter().find(holds) {
        return Some(format!("Stockade's own {}", own.display()));
    }
    ENGINE_FOLDERS.iter().find_map(|folder| {
        let engine = facts.real(Path::new(folder));
        let mut parents = name.strip_prefix(engine).ok()?.parent()?.iter();
        let per_container =
            parents.any(|parent| PER_CONTAINER.iter().any(|known| parent == *known));
        let in_bundle = facts.bundle.starts_with(engine) && name.starts_with(&facts.bundle);
        (!per_container && !in_bundle).then(|| format!("the engine's data in {folder}"))
    })
}

/// Whether an engine keeps it, in its usual place.
pub fn is_in_engines_folder(real: &Path) -> bool {
    let podmans = ["/var/lib/containers/storage", "/run/containers/storage"];
    let mut folders = ENGINE_FOLDERS.iter().chain(&podmans);
    folders.any(|it| real.starts_with(it))
}

/// The folders that hold every container's volumes, and the kernel's.
pub fn whole_node_folders() -> impl Iterator<Item = &'static Path> {
    let volumes = [
        "/var/lib/docker/plugins",
        "/var/lib/docker/volumes",
        "/var/lib/kubelet/plugins/kubernetes.io/csi",
        "/var/lib/kubelet/pods",
    ];
    let engines = volumes.into_iter().chain(ENGINE_FOLDERS);
    engines.chain(KERNEL_FOLDERS).map(Path::new)
}

pub fn engine_socket_names() -> impl Iterator<Item = &'static str> {
    ENGINE_SOCKETS.iter().filter_map(|it| it.rsplit('/').next())
}

fn has_engine_socket(file: &HostFile) -> bool {
    let is_named = |known| file.real.file_name().is_some_and(|name| name == known);
    file.holds_engine_socket || (file.is_socket && engine_socket_names().any(is_named))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exposes(path: &str) -> bool {
        let facts = Facts {
            own_files: vec!["/srv/state".into()],
            ..Facts::default()
        };
        bind_exposes(Path::new(path), &facts).is_some()
    }

    #[test]
    fn a_guarded_path_and_whatever_holds_it_are_refused() {
        for path in [
            "/",
            "/etc",
            "/run",
            "/var",
            "/var/lib",
            "/var/lib/docker",
            "/var/lib/docker/containers",
            "/var/lib/kubelet/pki/kubelet.key",
            "/run/containerd/s",
            "/proc/1",
            "/dev/shm",
            "/srv",
            "/srv/state/other",
        ] {
            assert!(exposes(path), "{path}");
        }
    }

    #[test]
    fn what_belongs_to_one_container_is_fine() {
        for path in [
            "/etc/ssl/certs",
            "/run/app",
            "/var/lib/docker/volumes/data/_data",
            "/srv/statement",
            "/var/lib/docker/containers/1/hosts",
            "/var/lib/kubelet/pods/1/etc-hosts",
            "/run/containerd/io.containerd.grpc.v1.cri/sandboxes/1/shm",
        ] {
            assert!(!exposes(path), "{path}");
        }
    }
}
